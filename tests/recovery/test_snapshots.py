"""Faults in the snapshots' own path, with real processes."""

import pytest

from tests.clusters import eventually, first_on_path
from tests.recovery.runs import END, node_of

pytestmark = pytest.mark.slow

# Snapshots are then taken, and copied, only at an attempt's first step and at each save.
RARELY = "recovery.snapshot_budget=1e-9", "recovery.max_node_failures=9"

HALF_A_TRANSFER = """
import os, pathlib, socket, time

sendfile = socket.socket.sendfile

def send_half(peer, file, offset, size):
    if (flag := pathlib.Path(os.environ["FLAG"])).exists():
        sendfile(peer, file, offset, size // 2)
        flag.rename(flag.with_suffix(".hit"))
        time.sleep(600)
    return sendfile(peer, file, offset, size)

socket.socket.sendfile = send_half
"""


def restores(run):
    return [(event["source"], event["step"]) for event in run.events("restored")[1:]]


def test_flipped_bits_are_neither_restored_nor_saved(new_run, reference):
    run = new_run(
        [END, 11, None, "await_copy!"],
        [END, 13, 1, "flip_own_and_die"],
        [END, 22, 0, "await_storage"],
        [END, 23, 0, "flip_all"],
        [END, 24, 1, "flip_all_and_die"],
        ["on_save_checkpoint", 30, 0, "flip_newest"],
    )
    run.start(*RARELY).finish().assert_identical(reference)
    assert restores(run)[:2] == [("snapshot", 10), ("checkpoint", 20)]
    assert "step 10 is corrupt in this host's memory. Using that in the memory of" in run.output
    assert "changed in this host's memory while it was saved" in run.output
    run.assert_identical(reference, step=30)


def test_a_node_lost_in_the_middle_of_a_transfer(new_run, nodes, reference, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(HALF_A_TRANSFER)
    nodes.kill_node(nodes.nodes[0])
    sender = nodes.add_node(env={**first_on_path(site), "FLAG": str(flag := tmp_path / "flag")})
    run = new_run([END, 2, None, "await_copy!"], [END, 4, 0, "wait"], [END, 5, 0, "dawdle"])
    run.start("recovery.snapshot_budget=1", "checkpoint.save_iter=null").fired(1)
    flag.touch()
    run.release(1)
    eventually(flag.with_suffix(".hit").exists)
    nodes.kill_node(sender)
    nodes.add_node(cpus=2)
    run.finish().assert_identical(reference)
    assert [source for source, _ in restores(run)] == ["neighbour"]


@pytest.mark.long
def test_survivors_give_up_their_state_under_data_parallelism(new_run, nodes):
    plain = "model_parallel.fsdp=1", "recovery.max_node_failures=9"
    calm = new_run().start(*plain, "recovery.overlap_snapshots=true").finish()
    run = new_run(
        ["on_training_step_batch_end", 7, 0, "die_once_computed"],
        ["on_before_dataloading", 18, 1, "die"],
        [END, 27, 0, "wait"],
    ).start(*plain, "recovery.keep_previous_state=true", "recovery.snapshot_budget=1e-9")
    nodes.kill_node(node_of(nodes, run.fired(2)))
    nodes.add_node(cpus=2)
    run.finish().assert_identical(calm)
    assert [step for _, step in restores(run)] == [6, 18, 27]
