"""What a launch does with the run that it finds: refused, finished, or with checkpoints gone."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import raytrain as rt
from raytrain.errors import RunFailed
from raytrain.protocol.messages import StepsDone
from raytrain.records.recorder import Recorder
from raytrain.run.lease import Lease
from raytrain.run.resume import check_launch
from raytrain.run.status import read_status
from raytrain.session.launch_files import LaunchFiles
from raytrain.session.session import Session
from raytrain.storage.location import Location
from tests.checkpoint.helpers import contents, flip_bit
from tests.session.stand_in import in_bucket, job, seen_by_a_reader, weight


def refuse(step):
    raise rt.ConfigError("The data is missing.")


def test_a_refused_first_launch_leaves_no_folder(run_job, tmp_path):
    with pytest.raises(rt.ConfigError, match="is missing"):
        run_job(job(tmp_path, 2), at=refuse)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("is_first", [True, False])
def test_a_refused_launch_takes_back_only_its_own_files(run_job, tmp_path, is_first):
    run = tmp_path / "p/g/run"
    if not is_first:
        run_job(job(tmp_path, 2))
    places = ("", "best/", "job_runs/", "logs/", "executables/", "records/", "tensorboard/")
    mine = [run / f"{place}mine" for place in places]
    before = {name: digest for name, digest in contents(tmp_path).items() if digest}

    def at(step):
        for file in mine:
            file.parent.mkdir(exist_ok=True)
            file.write_text("mine")
        refuse(step)

    with pytest.raises(rt.ConfigError, match="is missing"):
        run_job(job(tmp_path, 4, "checkpoint.keep_last=1"), at=at)
    after = {name: digest for name, digest in contents(tmp_path).items() if digest}
    assert all(after.pop(str(file)) for file in mine) and after == before


def test_a_users_files_under_raytrains_names_are_kept_with_a_warning(run_job, tmp_path, capsys):
    run, names = tmp_path / "p/g/run", ("config.json", "journal.json", "checkpoints/2/mine")
    for name in names:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text('{"mine": 1}')
    for steps in (2, 4):
        run_job(job(tmp_path, steps))
    kept = [*run.glob("*.json.kept-*"), run / "checkpoints/2.damaged/mine"]
    assert [file.read_text() for file in kept] == ['{"mine": 1}'] * 3
    output = capsys.readouterr().out
    assert all(name in output for name in (kept[0].name, kept[1].name, "2.damaged"))


@pytest.mark.parametrize("steps", [4, 2])
def test_a_finished_run_is_left_as_it_is(run_job, tmp_path, steps, capsys):
    first = run_job(job(tmp_path, 4))
    before = contents(tmp_path)
    changed = job(tmp_path, steps, "trainer.compute_dtype=bfloat16", "trainer.seed=1")
    assert run_job(changed, at=refuse, allow_changes=True) == first
    assert contents(tmp_path) == before
    output = capsys.readouterr().out
    assert "already finished" in output and output.count("Finished at step") == 1


def test_a_suspended_launch_is_named_with_the_way_to_end_it(tmp_path):
    hold = (
        "import os, signal, sys\n"
        "from raytrain.run.lease import Lease\n"
        "from raytrain.storage.location import Location\n"
        "Lease(Location(sys.argv[1])).acquire()\n"
        "os.kill(os.getpid(), signal.SIGSTOP)"
    )
    lease = Lease(Location(tmp_path))
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path]) as holder:
        try:
            os.waitpid(holder.pid, os.WUNTRACED)
            with pytest.raises(rt.ConfigError, match=f"kill -KILL {holder.pid}"):
                lease.acquire()
        finally:
            holder.kill()
    lease.acquire()
    assert lease.number == 2
    lease.release()


def test_a_launch_that_only_completes_a_run_does_not_claim_its_settings(run_job, tmp_path):
    def fail(step):
        if step == 3:
            raise RunFailed("ended")

    with pytest.raises(RunFailed):
        run_job(job(tmp_path, 4), at=fail)
    seen = seen_by_a_reader(run_job(job(tmp_path, 2, "trainer.compute_dtype=bfloat16")).run_dir)
    assert seen["status"]["state"] == "finished"
    assert json.loads(seen["config"])["trainer"]["compute_dtype"] != "bfloat16"


@pytest.mark.parametrize("harm", ["deleted", "bit flipped"])
def test_a_finished_run_that_lost_its_last_step_trains_it_again(run_job, tmp_path, harm, capsys):
    last = Path(run_job(job(tmp_path, 4)).checkpoint)
    shutil.rmtree(last) if harm == "deleted" else flip_bit(next(last.glob("*/ocdbt_data/*")))
    assert weight(run_job(job(tmp_path, 4), 0.5).checkpoint) == 4.5
    output = capsys.readouterr().out
    assert "Restored step 2" in output
    assert ("step 4 is gone" if harm == "deleted" else "is damaged") in output


def test_a_run_whose_checkpoints_are_gone_is_refused_and_the_advice_works(run_job, tmp_path):
    run = Path(run_job(job(tmp_path, 4)).run_dir)
    (run / "checkpoints").rename(tmp_path / "moved")
    other = run_job(job(tmp_path, 2, "job.name=other")).run_dir
    before = contents(tmp_path)
    for options, overrides in [
        ({}, ()),
        ({"resume": other}, ()),
        ({}, [f"checkpoint.load_path={other}"]),
    ]:
        with pytest.raises(rt.ConfigError, match=f"step 4 in {run}/checkpoints.*start afresh"):
            run_job(job(tmp_path, 6, *overrides), **options)
    assert contents(tmp_path) == before
    assert run_job(job(tmp_path, 6), resume=tmp_path / "moved").step == 6
    assert len(seen_by_a_reader(run)["history"]) == 6
    shutil.rmtree(run)
    assert run_job(job(tmp_path, 2)).step == 2


def test_a_run_of_the_first_release_is_not_started_over_either(tmp_path):
    run = shutil.copytree(
        Path(__file__).parents[1] / "fixtures/two-hosts/run", tmp_path / "p/g/run"
    )
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(rt.ConfigError, match="saved checkpoints up to step 4"):
        check_launch(job(tmp_path, 6), None, True)


@pytest.mark.slow
def test_a_forgotten_bucket_is_named(run_job, bucket, tmp_path):
    run = run_job(job(tmp_path, 2, *in_bucket(bucket))).run_dir
    with pytest.raises(
        rt.ConfigError, match=f"in {bucket}/p/g/run/checkpoints.*save_to_object_store"
    ):
        run_job(job(tmp_path, 4))
    assert read_status(run)["checkpoints"] == [2]


@pytest.mark.slow
def test_a_run_that_moved_to_a_bucket_is_read_there(run_job, bucket, tmp_path):
    run_job(job(tmp_path, 2))
    assert weight(run_job(job(tmp_path, 4, *in_bucket(bucket))).run_dir) == 4


def test_a_recovery_does_not_start_over_either(run_job, tmp_path):
    run = run_job(job(tmp_path, 2)).run_dir
    session = Session(config := job(tmp_path, 4))
    with (
        pytest.raises(RunFailed, match="finds none"),
        session.open(lambda: check_launch(config, None, False), None),
    ):
        session.progress.restored(2, "checkpoint", 1)
        session.progress.take(StepsDone([(3, 1.0, 0)]), 0, 0.0)
        shutil.rmtree(f"{run}/checkpoints")
        session.progress.restored(0, "fresh", 1)
    assert len(seen_by_a_reader(run)["history"]) == 2


@pytest.mark.parametrize("how", ["resume", "load_training_state", "only_load_scheduler_state"])
def test_a_new_run_with_no_step_left_to_train_is_refused(run_job, tmp_path, how):
    base = run_job(job(tmp_path, 4, "job.name=base")).run_dir
    loading = () if how == "resume" else (f"checkpoint.load_path={base}", f"checkpoint.{how}=true")
    with pytest.raises(rt.ConfigError, match=r"nothing to train.*set it to 6"):
        run_job(job(tmp_path, 2, *loading), resume=base if how == "resume" else None)


@pytest.mark.slow
@pytest.mark.parametrize(("given", "stored"), [("//runs/", "/runs"), ("/a//b", "/a//b")])
def test_doubled_slashes_in_a_bucket(run_job, bucket, given, stored):
    """Release 0.1.0 hung on the first, and stored runs under the second."""
    config = job(bucket + given, 2, *in_bucket(f"{bucket}{given}/saved"))
    assert run_job(config).run_dir == f"{bucket}{stored}/p/g/run"
    as_typed = f"{bucket}{given.rstrip('/')}/p/g/run"
    assert read_status(as_typed)["checkpoints"] == [2] and weight(as_typed) == 2


def test_a_journal_older_than_the_last_launch_does_not_date_its_loss(run_job, tmp_path):
    """Two drivers die, and the second before it has written a journal."""
    config = job(tmp_path, 6)
    run_job(job(tmp_path, 4))
    run, now = Location(config.job.run_dir), time.time()
    for launched in (now - 200, now - 100):
        recorder = Recorder(run)
        recorder.event("launch", time=launched)
        recorder.close()
    digest = LaunchFiles(config, None)._digest
    (run / "journal.json").write_json({"config": digest, "step": 1, "time": now - 190, "steps": {}})
    run_job(config)
    last = read_status(run)["incidents"][-1]
    assert (last["kind"], last["step"]) == ("driver_lost", 4) and last["seconds_lost"] < 100


def test_warnings_are_still_shown_after_launches(tmp_path):
    code = f"""
import raytrain as rt
from loguru import logger
from raytrain.driver import launch
from tests.session.stand_in import Training, job

launch.train_here = Training(at=lambda step: logger.warning("During"))
for steps in (2, 4):
    rt.launch(job({str(tmp_path)!r}, steps), local=True)
    logger.warning("After")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout.count("During"), done.stderr.count("During")) == (4, 0)
    assert done.stderr.count("- After") == 2
