"""A user's own loop on two real hosts, with a stream and with state on each rank."""

import json
import re
from pathlib import Path

import pytest

from raytrain.drill.runner import CLOSE, DIVERGED, IDENTICAL, SKIPPED
from tests.recovery.runs import END, Run, node_of
from tests.recovery.test_launch import SPIRALS, command

pytestmark = pytest.mark.slow


@pytest.fixture
def own_run(nodes, tmp_path):
    runs = []

    def make(*cues, **options):
        folder = tmp_path / f"run {len(runs)}"
        runs.append(Run(folder, *cues, address=nodes.address, job="own_job.py", **options))
        return runs[-1]

    yield make
    for run in runs:
        run.close()


@pytest.mark.long
def test_it_has_the_same_bits_after_a_killed_worker_loader_node_and_driver(own_run, nodes):
    reference = own_run().start("recovery.standbys=false").finish()
    run = own_run(
        [END, 4, 0, "await_snapshot"],
        [END, 6, 1, "die"],
        [END, 26, 1, "wait"],
        [END, 34, 0, "await_storage"],
        [END, 34, 0, "wait"],
        like=reference,
    )
    (run.folder / "crash").touch()
    often = "recovery.snapshot_budget=1"  # So that the killed driver's hosts have steps to rescue.
    run.start("dataloader_train.processes=1", "recovery.standbys=false", often)
    nodes.kill_node(node_of(nodes, run.fired(2)))
    nodes.add_node(cpus=2)
    run.fired(4)
    sources = [event["source"] for event in run.events("restored")]
    run.close()
    run.start("recovery.standbys=false").finish()

    run.assert_identical(reference, items=["model"], parts=["data", "tracked", "loop", "callbacks"])
    assert sources[:2] == ["fresh", "snapshot"]
    crash, loader, node = run.incidents("kind", "rank", "cause")[:3]
    assert (crash[:2], loader[:2], node[:2]) == (("crash", 1), ("error", 1), ("node_lost", 1))
    assert "SIGSEGV while reading example 30 of shard 3 of the source" in loader[2]
    assert False not in {verified for (verified,) in run.incidents("verified")}


def test_a_slow_body_is_blamed_and_a_rank_that_leaves_alone_is_an_error_and_no_hang(own_run):
    watched = (f"trainer.straggler_detection.{each}" for each in ("enabled=true", "report_freq=6"))
    settings = "loop.slow_rank=1", "loop.leaves_at=25", "checkpoint.save_iter=none", *watched
    run = own_run().start(*settings, "recovery.standbys=false").finish(2)
    blamed = {(event["rank"], event["section"]) for event in run.events("straggler")}
    assert {rank for rank, section in blamed if section == "loop"} == {1}
    assert re.search(r"own_job.py, line \d+: Rank 0 ended its loop after step 25, and", run.output)
    assert not run.status["checkpoints"]


def test_ranks_that_pass_unlike_values_from_their_hosts_are_refused(own_run):
    run = own_run().start("loop.joins=false", "recovery.standbys=false").finish(2)
    assert re.search(
        r"own_job.py, line \d+: The argument \[3\] has one value on rank 0", run.output
    )


@pytest.mark.external
def test_the_drill_catches_host_state_that_is_not_tracked(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPT", "[]")
    monkeypatch.setenv("CUES", str(tmp_path))
    job = Path(__file__).with_name("own_job.py")
    done = command("drill", job, "loop.tracks=false", "--steps=20", "--only=worker", "--json")
    assert done.returncode == 1, done.stderr
    (row,) = json.loads(done.stdout)["faults"]
    assert (row["verdict"], row["differs"]) == (DIVERGED, "state")
    assert "neither run.commit nor run.track" in row["explanation"]


@pytest.mark.endurance
@pytest.mark.parametrize(
    ("job", "resize"), [("gan", CLOSE), ("cartpole", SKIPPED), ("equinox_stream", CLOSE)]
)
def test_the_examples_come_through_every_fault(job, resize):
    done = command("drill", SPIRALS.with_stem(job), "--steps=20", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = {row["fault"]: row for row in json.loads(done.stdout)["faults"]}
    same = dict.fromkeys(["worker", "freeze", "node", "drain", "driver"], IDENTICAL)
    assert {fault: row["verdict"] for fault, row in rows.items()} == {**same, "resize": resize}
    assert resize != SKIPPED or "tracked on each rank" in rows["resize"]["explanation"]
