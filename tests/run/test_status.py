import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from raytrain.cli.main import build_app
from raytrain.errors import ConfigError, RaytrainError
from raytrain.records import goodput
from raytrain.records.history import summary_file
from raytrain.records.summary import Summary
from raytrain.run.comparison import list_runs
from raytrain.run.lease import Lease
from raytrain.run.mailbox import answer_request, pending_requests, send_request
from raytrain.run.status import read_status
from raytrain.storage.location import Location
from raytrain.views.console import Console
from tests.records.stories import NASTY, record, recovered_run, timings


@pytest.fixture
def run(tmp_path):
    return Location(tmp_path / "project" / "group" / "name")


@pytest.fixture
def lease(run):
    lease = Lease(run)
    lease.acquire()
    yield lease
    lease.release()


def command(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).stdout


def test_time_is_split_as_it_was_spent(run):
    recovered_run(run)
    status = read_status(run)
    assert status["seconds"] == pytest.approx(
        {
            "startup": 1 + 3,
            "waiting": 10,
            "compiling": 6,
            "training": 100,
            "data": 1,
            "saving": 1,
            "validation": 4,
            "recovery": 4 + 2,
            "redone": 10,
            "other": 1,
        }
    )
    assert status["wall_seconds"] == 143 and status["goodput"] == pytest.approx(100 / 143)
    assert status["steps_per_second"] == 50 / 54
    (incident,) = status["incidents"]
    assert (incident["rank"], incident["steps_redone"], incident["time"]) == (1, 10, 1e9 + 85)


def test_a_killed_driver_is_dead_and_its_time_still_counts(run):
    start = [(0, "launch", {"max_iter": 30}), (0, "attempt", {}), timings(20, 20, step=20)]
    record(run, *start)
    stored = summary_file(run).read_json()
    stored["launches"][0]["end"] = 1e9 + 21  # Its last heartbeat.
    summary_file(run).write_json(stored)
    assert read_status(run)["state"] == "dead"

    record(
        run,
        (1000, "launch", {"max_iter": 30}),
        (1000, "incident", {"id": "a", "kind": "driver_lost", "step": 20}),
        (1003, "attempt", {}),
        (1003, "restored", {"step": 15, "source": "checkpoint"}),
        timings(1018, 30, step=15),
        (1018, "end", {"state": "finished", "step": 30}),
    )
    status = read_status(run)
    assert status["wall_seconds"] == 1018 == pytest.approx(sum(status["seconds"].values()))
    assert (status["seconds"]["training"], status["seconds"]["redone"]) == (30, 5)
    assert status["seconds"]["recovery"] == 1000 - 21
    (lost,) = status["incidents"]
    assert (lost["kind"], lost["steps_redone"], lost["seconds_lost"]) == ("driver_lost", 5, 987)


def test_drivers_that_die_in_a_row_do_not_count_the_same_time_twice():
    summary = Summary()
    for time in (0, 10, 30):
        summary.apply({"event": "launch", "time": time})
    summary.apply({"event": "restored", "time": 35, "step": 0})
    assert [incident["seconds_lost"] for incident in summary.incidents] == [10, 25]


KINDS = ["launch", "waiting", "attempt", "restored", "timings", "timings", "incident", "end"]


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(KINDS), st.floats(-1, 9), st.integers(0, 9))))
def test_the_parts_sum_to_the_whole_in_any_order_of_events(events):
    summary, now = Summary(), 0.0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(goodput, "MAX_SPANS", 4)
        for kind, delay, step in [("launch", 0, 0), *events]:
            now += delay
            fields = {"step": step, "state": "failed", "seconds": {"step": step, "data": 1}}
            summary.apply({"event": kind, "time": now, **fields})
        summary.settle()
    parts = summary.ledger.totals().values()
    whole = sum(launch.end - launch.start for launch in summary.launches)
    assert sum(parts) == pytest.approx(whole, abs=1e-9) and min(parts) >= 0
    assert len(summary.ledger.spans) <= 4


def test_status_reads_neither_history_nor_events(run, monkeypatch):
    recovered_run(run)
    read, files = Location.read_bytes, []
    monkeypatch.setattr(Location, "read_bytes", lambda f: files.append(f.name) or read(f))
    read_status(run)
    assert set(files) <= {"summary.json", "config.json"}


def test_checkpoints_are_read_from_storage(run):
    recovered_run(run)
    (run / "checkpoints" / "80" / "commit_success.txt").write_bytes(b"")
    (run / "checkpoints" / "90" / "half").write_bytes(b"")
    assert json.loads(command("status", run, "--json"))["checkpoints"] == [80]


def test_recorded_text_stays_text_in_the_terminal(run):
    recovered_run(run, cause=NASTY, metric="[red]m")
    page = command("status", run, "--watch")
    assert "worker died at step 60, rank 1 on 10.0.0.2" in page and "10 steps redone" in page
    assert NASTY.replace("\x1b", "\\x1b") in page and "[red]m 0.9" in page and "\x1b" not in page


def test_runs_are_listed_from_any_level(run, tmp_path):
    recovered_run(run)
    summary_file(run.parent / "[newer]").write_json({"format": 9})
    (run.parent / "notes.txt").write_bytes(b"")
    found = [(entry["name"], entry["state"]) for entry in list_runs(str(tmp_path))]
    assert found == [("project/group/name", "finished"), ("project/group/[newer]", "unreadable")]
    assert "[newer]" in command("runs", run.parent)
    with pytest.raises(ConfigError, match="does not exist"):
        list_runs(run / "nowhere")


@pytest.mark.parametrize("name", ["status", "metrics", "report", "save", "profile", "stop"])
def test_a_folder_that_is_no_run_is_refused(tmp_path, name):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "missing", tmp_path / "file"):
        with pytest.raises(ConfigError, match="not a run folder"):
            command(name, path)


@pytest.mark.slow
def test_reading_a_run_imports_neither_jax_nor_ray(run, tmp_path):
    recovered_run(run)
    script = f"""
import sys
from raytrain.cli.main import build_app
for arguments in (["status", "{run}"], ["runs", "{tmp_path}"], ["metrics", "{run}"]):
    build_app()(arguments, standalone_mode=False)
assert not {{"jax", "ray", "numpy"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and '{"step": 100' in done.stdout, done.stderr


def next_request(run):
    while not (requests := pending_requests(run)):
        pass
    return requests[0]


def test_a_request_gets_its_answer_and_leaves_nothing(run, lease):
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(send_request, run, "profile", 60, steps=4)
        request = next_request(run)
        assert (request["kind"], request["steps"]) == ("profile", 4)
        answer_request(run, request["id"], False, "no room")
        with pytest.raises(RaytrainError, match="no room"):
            asked.result()
    assert (run / "requests").list() == []


def test_a_request_does_not_outlive_its_launch(run, lease):
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(send_request, run, "stop", 60)
        file = run / "requests" / next_request(run)["id"]
        content = file.read_bytes()
        lease.release()
        with pytest.raises(RaytrainError, match="lost its driver"):
            asked.result()
    with pytest.raises(ConfigError, match="not running"):
        send_request(run, "stop", 60)
    file.write_bytes(content)  # As if the asker had been killed too.
    lease.acquire()
    assert pending_requests(run) == []


class Terminal(io.StringIO):
    def isatty(self):
        return True


def draw(stream):
    console = Console(stream)
    progress = {"step": 20, "max_iter": 100, "loss": 1.5, "steps_per_second": 4.0}
    console.show("progress", {**progress, "step": 19, "line": False})
    console.show("progress", {**progress, "line": True})
    console.show("incident", {"id": 1, "kind": "error", "rank": 1, "cause": NASTY})
    console.close()
    return stream.getvalue()


def test_a_job_log_gets_plain_lines():
    lines = draw(io.StringIO()).splitlines()
    assert lines[0] == "step 20/100  loss 1.5  4 steps/s  ETA 20.0 s"
    assert len(lines) == 2 and "\x1b" not in lines[1]


def test_a_terminal_gets_a_bar_and_its_cursor_back(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    screen = draw(Terminal())
    assert "━" in screen and "ETA 20.0 s" in screen and "[bold]</script>" in screen
    assert screen.endswith("\x1b[?25h")
