"""Commands from a machine whose clock differs from the driver's."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from raytrain.errors import ConfigError
from raytrain.records.recorder import Recorder
from raytrain.run import lease
from raytrain.run.comparison import list_runs
from raytrain.run.lease import Lease
from raytrain.run.mailbox import answer_request, send_request
from raytrain.run.status import read_status
from raytrain.storage.location import Location
from tests.clusters import eventually


@pytest.fixture(params=[60, -60])
def driver(request, tmp_path, monkeypatch):
    """The lease of a running run. Every thread but its heartbeat sees a shifted clock."""

    def now():
        return time.time() + request.param * (threading.current_thread().name != "lease")

    run = Location(tmp_path)
    recorder, held = Recorder(run), Lease(run)
    recorder.event("launch")
    recorder.close()
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    held.acquire()
    monkeypatch.setattr(lease, "runs_here", lambda holder: None)
    clock = SimpleNamespace(time=now, sleep=time.sleep, monotonic=time.monotonic)
    monkeypatch.setattr(lease, "time", clock)
    yield held
    held.release()


def test_a_live_run_can_be_seen_and_stopped(driver, tmp_path):
    run = Location(tmp_path)
    assert read_status(run)["state"] == list_runs(run)[0]["state"] == "running"
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(send_request, run, "stop", 60)
        (name,) = eventually((run / "requests").list)
        answer_request(run, name, True, "Saved and stopped.")
        driver.release()
        assert stopping.result() == "Saved and stopped."


def test_a_dead_run_is_seen_to_be_dead(driver, tmp_path, monkeypatch):
    with driver._renewing:
        driver.let_expire()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    assert read_status(str(tmp_path))["state"] == "dead"
    with pytest.raises(ConfigError, match="not running"):
        send_request(Location(tmp_path), "stop", 60)
