"""Real processes and nodes die. Every run that finishes equals the undisturbed one, bit for bit."""

import json
import math

import pytest

from tests.clusters import eventually, with_busy_chips
from tests.recovery.runs import END, is_gone, node_of

pytestmark = pytest.mark.slow


def test_the_reference_skips_its_nan_batches_and_counts_each_hook_once(reference):
    history = reference.history
    assert [record["step"] for record in history] == list(range(1, 41))
    assert history[-1]["total"] == sum(range(41))
    bad = [record["step"] for record in history if math.isnan(record["loss"])]
    assert len(bad) >= 3
    assert [event["step"] for event in reference.events("skipped")] == bad
    assert math.isfinite(history[-1]["val/loss"])
    assert reference.status["incidents"] == []
    assert reference.status["checkpoints"] == [10, 20, 30, 40]


def test_workers_killed_at_every_awkward_moment(new_run, reference):
    run = new_run(
        [END, 2, 0, "edit_job"],
        [END, 4, 0, "dawdle"],
        [END, 8, 1, "die"],
        ["on_load_checkpoint", None, 0, "then_die"],  # During the recovery from the one before.
        ["on_validation_step_end", 15, 0, "die"],
        ["on_save_checkpoint_end", 20, 1, "die"],
        [END, 22, 1, "die_in_snapshot"],
        [END, 35, 1, "use_ray_as_a_fork"],
    )
    run.start("recovery.snapshot_budget=1", "recovery.max_node_failures=10").finish()
    run.assert_identical(reference)
    assert run.incidents("kind", "rank") == [("crash", rank) for rank in (1, 0, 0, 1, 1)]
    assert run.incidents("step", "phase")[0] == (8, "callback")
    assert run.events("restored")[1]["source"] == "snapshot"
    assert {verified for (verified,) in run.incidents("verified")} - {None} == {True}
    assert all(seconds > 0 for (seconds,) in run.incidents("seconds_lost"))
    assert "Gloo" not in run.output


@pytest.mark.long
def test_the_watchdog_tells_stuck_ranks_from_busy_ones(new_run, reference):
    run = new_run(
        [END, 3, 1, "hold_gil"],
        [END, 5, 1, "await_snapshot"],
        [END, 7, 1, "freeze"],
        ["on_load_checkpoint_start", None, 1, "then_block_restore"],
        [END, 25, 1, "block_data"],
    )
    limits = ["freeze_timeout=4", "deadlines.step=5", "deadlines.restore=15", "max_node_failures=9"]
    run.start(*(f"recovery.{limit}" for limit in limits)).finish()
    run.assert_identical(reference)
    assert run.incidents("kind", "rank", "phase") == [
        ("freeze", 1, "callback"),
        ("stall", 1, "restore"),
        ("stall", 1, "data"),
    ]
    assert all("blocked_forever" in stacks for (stacks,) in run.incidents("detail")[1:])


def test_a_lost_node_is_restored_from_its_neighbour_and_two_from_storage(new_run, nodes, reference):
    run = new_run(
        [END, 12, 0, "await_storage"],
        [END, 11, None, "await_copy!"],
        [END, 18, 1, "wait"],
        [END, 28, 0, "wait"],
    ).start("recovery.spare_hosts=1")
    nodes.kill_node(node_of(nodes, run.fired(2)))
    nodes.add_node(cpus=2)
    run.fired(3)
    for node in nodes.nodes:
        node.kill(wait=False)  # All at once, or the last would rescue the state.
    for node in list(nodes.nodes):
        nodes.kill_node(node)
    nodes.add_nodes([{"cpus": 2}] * 2)
    run.finish().assert_identical(reference)
    assert [e["source"] for e in run.events("restored")] == ["fresh", "neighbour", "checkpoint"]
    assert {kind for (kind,) in run.incidents("kind")} == {"node_lost"}
    assert run.incidents("verified")[-1] == (True,)


def test_a_node_that_keeps_failing_is_excluded(new_run, nodes, reference):
    nodes.kill_node(nodes.nodes[0])
    bad = nodes.add_node(env={"BAD_NODE": "1"})
    run = new_run(["on_optimizer_init_start", None, None, "die_on_bad_node!"])
    run.start("recovery.max_node_failures=2").fired(0)
    nodes.add_node(cpus=2)
    run.finish().assert_identical(reference)
    nodes.kill_node(bad)
    assert run.incidents("kind") == [("crash",), ("crash",)]
    assert "Excluding the node" in run.output


def test_a_node_whose_devices_do_not_start_is_excluded(new_run, nodes, reference, tmp_path):
    nodes.kill_node(nodes.nodes[0])
    bad = nodes.add_node(env=with_busy_chips(tmp_path / "busy"))
    run = new_run().start("recovery.max_node_failures=1")
    run.finish().assert_identical(reference)
    nodes.kill_node(bad)
    ((kind, cause),) = run.incidents("kind", "cause")
    assert kind == "device_start" and "Device or resource busy" in cause
    assert "Excluding the node" in run.output


def test_a_killed_driver_leaves_no_worker_and_its_relaunch_resumes(new_run, reference):
    run = new_run([END, 12, 0, "await_storage"], [END, 17, 1, "wait"])
    worker = run.start("recovery.snapshot_memory=100").fired(1)
    eventually(lambda: journaled_step(run) > 12)  # The driver hears of the last few steps late.
    run.close()
    redone = journaled_step(run) - 10
    assert "goes on with checkpoints alone" in run.output
    eventually(lambda: is_gone(worker))
    assert run.status["state"] != "running"
    run.start("recovery.snapshot_memory=100").finish().assert_identical(reference)
    assert run.incidents("kind", "steps_redone", "verified") == [("driver_lost", redone, True)]


def journaled_step(run):
    file = run.dir / "journal.json"
    return json.loads(file.read_text())["step"] if file.exists() else 0


def test_the_same_error_twice_ends_the_run_with_one_traceback(new_run):
    run = new_run([END, 2, 0, "run_out_of_memory"], [END, 3, 1, "fail!"]).start().finish(status=1)
    assert run.incidents("kind", "rank", "step") == [
        ("device_out_of_memory", 0, 2),
        ("error", 1, 3),
        ("error", 1, 3),
    ]
    assert run.output.count('raise ArithmeticError("a bug') == 1
    assert "[rank 1] Traceback" in run.output
    assert "same error came twice" in run.output
    assert run.status["state"] == "failed"
    assert 3 in run.status["checkpoints"]


@pytest.mark.external
def test_an_error_on_one_rank_leaves_its_step_saved(new_run, reference):
    cues = [END, 12, 0, "await_storage"], ["on_validation_step_start", 15, 1, "refuse!"]
    run = new_run(*cues).start().finish(status=2)
    assert run.status["checkpoints"] == [10, 15]
    run.env["SCRIPT"] = json.dumps([["on_validation_end", 40, 1, "fail!"]])
    assert run.start("--allow-changes").finish(status=1).status["checkpoints"][-1] == 40
    run.env["SCRIPT"] = "[]"
    run.start("--allow-changes").finish().assert_identical(reference)


def test_an_error_in_set_up_is_shown_and_not_the_wait_that_it_causes(new_run):
    run = new_run(["on_optimizer_init_start", None, 1, "fail!"])
    run.start("recovery.max_errors=0").finish(status=1)
    assert run.incidents("kind", "rank") == [("error", 1)]
    assert run.output.count("Traceback") == 1
    assert "[rank 1] Traceback" in run.output
