"""What waits for storage that is down, what does not, and what the user is told meanwhile."""

import contextlib
import threading

import numpy as np
import pytest

import raytrain as rt
from raytrain.distributed.deadline import Deadline
from raytrain.errors import LeaseLost, RunFailed, StorageError, StorageTimeout, StorageUnavailable
from raytrain.protocol.messages import StepsDone
from raytrain.records.history import read_events
from raytrain.run import lease
from raytrain.run.lease import Lease
from raytrain.run.resume import Resumption
from raytrain.run.status import read_status
from raytrain.session.session import Session
from raytrain.storage import outages
from raytrain.storage.fence import Fence
from raytrain.storage.location import Location
from tests.checkpoint.helpers import make_config
from tests.clusters import eventually
from tests.outages import Launch
from tests.run.test_status import command


@pytest.fixture
def file(tmp_path):
    (tmp_path / "file").write_text("old")
    return Location(tmp_path / "file")


def test_outside_a_launch_only_the_quick_tries_are_made(disk, file):
    with Launch():
        pass
    disk.failing = file.url
    with pytest.raises(StorageUnavailable, match=r"Cannot read .*Input/output error"):
        file.read_bytes()
    assert disk.failures == 5


def test_a_data_read_waits_and_says_why(disk, launch, pool, tmp_path):
    np.save(tmp_path / "shard.npy", np.arange(8))
    source = rt.TokenSource(tmp_path, length=4)
    disk.failing = "shard"
    reading = pool.submit(source.read_batch, np.array([1]))
    assert launch.has_waited(0.1, reading)
    disk.failing = None
    assert reading.result()["tokens"].tolist() == [[4, 5, 6, 7]]
    eventually(lambda: launch.reasons[-1] is None)
    assert f"Cannot read {tmp_path}/shard.npy: Input/output error." in launch.reasons


def test_a_silent_request_counts_as_a_wait_until_it_counts_as_hung(launch, pool, monkeypatch):
    answer = threading.Event()
    request = pool.submit(outages.retry, answer.wait, "read ftp://me:hunter2@host/file")
    assert eventually(lambda: launch.reasons)[0].endswith("a request to read ftp://***@host/file")
    monkeypatch.setattr(outages, "LAST_TRY_SECONDS", -launch.timeout)
    eventually(lambda: launch.reasons[-1] is None)
    answer.set()
    assert request.result()


def test_past_the_timeout_the_error_names_the_setting_and_the_cause(disk, file):
    disk.failing = file.url
    message = r"recovery.storage_timeout \(0.1 s\). Cannot read .*Input/output"
    with Launch(0.1), pytest.raises(StorageTimeout, match=message):
        file.read_bytes()


def test_faults_that_will_not_pass_are_not_waited_for(launch, file):
    with pytest.raises(StorageError, match=r"^Cannot write"):
        (file / "below").write_bytes(b"")


def test_the_end_of_a_launch_ends_its_waits(disk, pool, file):
    disk.failing = file.url
    with Launch() as launch:
        reading = pool.submit(file.read_bytes)
        assert launch.has_waited(0, reading)
    with pytest.raises(StorageUnavailable):
        reading.result()
    assert launch.reasons[-1] is None


def test_a_deadline_stands_still_during_a_wait(disk, launch, pool, file):
    disk.failing = file.url
    assert launch.has_waited(0, pool.submit(file.read_bytes))
    reading = pool.submit(Deadline(1, "Reading").run, file.read_bytes)
    assert launch.has_waited(1.2, reading)
    disk.failing = None
    assert reading.result() == b"old"
    with pytest.raises(StorageError, match="did not finish"):
        Deadline(0.01, "Hanging").run(lambda: threading.Event().wait(60))


def test_a_launch_that_was_replaced_during_a_wait_writes_nothing_more(disk, launch, pool, file):
    replaced = threading.Event()

    def confirm():
        if replaced.is_set():
            raise LeaseLost("Another launch has taken over")

    with Fence([file.parent.url], confirm):
        disk.failing = file.url
        writing = pool.submit(file.write_bytes, b"new")
        assert launch.has_waited(0, writing)
        replaced.set()
        with pytest.raises(LeaseLost):
            writing.result()
        disk.failing = None
        with pytest.raises(LeaseLost):
            file.delete()
    assert file.read_bytes() == b"old"


# The driver


@contextlib.contextmanager
def training(root, *overrides):
    """A session that has got as far as step 7."""
    session = Session(make_config(root).override(*overrides))
    with session.open(Resumption, None):
        session.progress.restored(0, "fresh", 1)
        session.progress.take(StepsDone([(7, 1.0, 0)]), 0, 0.0)
        session.flush()
        yield session


def test_the_driver_waits_for_its_run_folder_and_status_says_so(
    disk, pool, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    # `status` is a process of its own in real life, and waits for nothing.
    with training(tmp_path) as session, outages.without_waiting():
        run = session.run
        disk.failing = run.url
        flushing = pool.submit(session.flush)
        status = eventually(lambda: status_in_outage(run))
        assert (status["state"], status["step"], status["waiting_for"]) == ("running", 7, "storage")
        page = command("status", run)
        assert "Waiting      for storage: " in page and "Checkpoint   unknown" in page
        with monkeypatch.context() as elsewhere:
            # Not by way of RAYTRAIN_CACHE, which the driver's threads in this process would follow.
            elsewhere.setattr("raytrain.run.status.read_local_status", lambda run: None)
            with pytest.raises(StorageUnavailable, match="If the run is live, it waits"):
                read_status(run)
        session.check_lease()
        assert not flushing.done()
        disk.failing = None
        flushing.result()
        eventually(lambda: not session.reporter.storage_waits)
    assert (read_status(run)["state"], read_status(run)["waiting"]) == ("stopped", None)
    assert "storage_wait" in [event["event"] for event in read_events(run)]
    output = capsys.readouterr().out
    assert "Waiting for storage: " in output and "No longer waiting for storage." in output


def status_in_outage(run):
    with contextlib.suppress(StorageUnavailable):
        status = read_status(run)
        return "Input/output error" in status["waiting"] and status


def test_a_rank_s_wait_shows_in_the_run_folder(tmp_path):
    with training(tmp_path) as session:
        for rank, reason in [(1, "Cannot read a."), (2, "Cannot read b."), (1, None)]:
            session.reporter.storage_wait(rank, reason)
        session.flush()
        assert read_status(session.run)["waiting"] == "Rank 2: Cannot read b."
        session.reporter.storage_wait(2, None)
        session.flush()
        assert read_status(session.run)["waiting_for"] is None


def test_a_launch_that_fails_in_an_outage_does_not_wait_to_say_so(disk, tmp_path):
    with (
        pytest.raises(RunFailed, match="the cause"),
        training(tmp_path, "recovery.storage_timeout=1e6") as session,
    ):
        disk.failing = session.run.url
        raise RunFailed("the cause")


def test_a_wait_that_timed_out_is_not_said_to_be_over(tmp_path, capsys):
    with pytest.raises(RunFailed), training(tmp_path) as session:
        session.reporter.storage_wait(0, "Cannot read a.")
        session.reporter.storage_wait(0, None)
        raise RunFailed("Storage did not come back")
    output = capsys.readouterr().out
    assert "Waiting for storage" in output and "No longer" not in output


def test_a_crash_log_outlives_a_failed_write(disk, tmp_path):
    with training(tmp_path, "recovery.storage_timeout=0") as session:
        disk.failing = "rank-1.log"
        session.logs.add(1, "last words")
        eventually(lambda: disk.failures >= 5)
        disk.failing = None
    (log,) = tmp_path.rglob("rank-1.log")
    assert log.read_text().endswith("Z last words\n")


# The lease


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """A lease that is renewed only by `confirm`, and that others take to be on another machine."""
    monkeypatch.setattr(lease, "runs_here", lambda holder: None)
    monkeypatch.setattr(Lease, "_beat", lambda self: None)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    holder = Lease(Location(tmp_path))
    holder.acquire()
    holder._confirmed -= lease.EXPIRY_SECONDS  # It has been cut off for that long.
    return holder


def test_the_lease_outlasts_an_outage(disk, launch, pool, holder):
    disk.failing = "lease"
    confirming = pool.submit(holder.confirm)
    assert launch.has_waited(0.1, confirming)
    disk.failing = None
    assert confirming.result()


def test_a_renewal_that_was_held_up_does_not_vouch_for_a_lost_lease(holder, tmp_path, monkeypatch):
    write, successor = Location.write_bytes, Lease(Location(tmp_path))

    def held_up(file, value):
        with monkeypatch.context() as patch:
            patch.setattr(lease, "EXPIRY_SECONDS", 0.02)
            successor.acquire()
        write(file, value)

    monkeypatch.setattr(Location, "write_bytes", held_up)
    assert not holder.confirm() and successor.held


def test_a_successor_gives_way_to_a_holder_that_has_just_come_back(holder, tmp_path, monkeypatch):
    create, renewed = Location.create, []
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.02)
    monkeypatch.setattr(holder, "_is_stale", lambda within=0: False)

    def overtaken(file, data):
        if renewed:  # It has watched the holder a second time, which is all that it should do.
            raise StorageError("watched again")
        renewed.append(holder._renew())
        return create(file, data)

    monkeypatch.setattr(Location, "create", overtaken)
    with pytest.raises(rt.ConfigError, match="watched again"):
        Lease(Location(tmp_path)).acquire()
    assert holder.held and Location(tmp_path / "lease").list() == ["1.json"]
