"""However a launch ends, the next goes on from its newest snapshot, and reaches the same bits."""

import json
import signal

import psutil
import pytest

from raytrain.host import rescuer
from tests.clusters import eventually, first_on_path
from tests.recovery.runs import END, is_gone

pytestmark = pytest.mark.slow

# Snapshots are of an attempt's first step, and of every fourth after it.
SETTLED = "checkpoint.save_iter=null", "recovery.snapshot_budget=1e-9"
EVERY_FOURTH = ["on_train_start", None, None, "snapshot_every_fourth!"]

STUCK_RESCUER = """
import os, sys, time

if "raytrain.host.rescuer" in sys.orig_argv:
    link = os.link
    os.link = lambda old, new: time.sleep(600) if new.endswith("label.json") else link(old, new)
"""


def restores(run):
    return [(event["source"], event["step"]) for event in run.events("restored")]


def rescuers(node):
    below = psutil.Process(node.pid).children(recursive=True)
    return [each for each in below if not is_gone(each) and rescuer.MODULE in each.cmdline()]


@pytest.mark.long
def test_a_killed_driver_a_spent_budget_and_an_error_lose_no_snapshot(new_run, nodes, reference):
    cues = [END, 7, 0, "wait"], [END, 16, 1, "die"], ["on_before_dataloading", 28, 1, "fail"]
    run = new_run(*cues, EVERY_FOURTH)
    arguments = (*SETTLED, "recovery.max_failures=0", "recovery.max_errors=0")
    worker = run.start(*arguments).fired(0)
    eventually(lambda: run.events("snapshots"))
    writers = [each for node in nodes.nodes for each in rescuers(node)]
    run.close()
    run.start(*arguments).finish(status=1)
    assert is_gone(worker) and len(writers) == 2 and all(map(is_gone, writers))
    assert "Rescued the snapshot of step 14" in run.output
    run.start(*arguments).finish(status=1)
    assert "ArithmeticError" in run.output
    run.start(*arguments).finish().assert_identical(reference)
    assert restores(run) == [("fresh", 0), ("rescue", 5), ("rescue", 14), ("rescue", 27)]
    assert not (run.dir / "rescue").exists()


@pytest.mark.long
def test_a_notice_too_short_to_reach_a_step(new_run, nodes, reference):
    run = new_run([END, 7, 0, "wait"], EVERY_FOURTH).start(*SETTLED, "recovery.max_failures=0")
    run.fired(0)
    eventually(lambda: run.events("snapshots"))
    leaving = list(nodes.nodes)
    for node in leaving:
        nodes.drain_node(node, 12)
    eventually(lambda: run.events("rescue") or run.process.poll() is not None)
    for node in leaving:
        nodes.kill_node(node)
    nodes.add_nodes([{"cpus": 2}] * 2)
    run.finish().assert_identical(reference)
    assert restores(run) == [("fresh", 0), ("rescue", 5)]
    assert run.incidents("kind") == [("preemption",)]


@pytest.mark.external
def test_a_launch_whose_head_dies_says_so_and_the_next_goes_on(new_run, nodes, reference):
    run = new_run([END, 7, 0, "wait"], EVERY_FOURTH, address=None)
    run.start(*SETTLED).fired(0)
    family = psutil.Process(run.process.pid).children(recursive=True)
    next(each for each in family if each.name() == "gcs_server").kill()
    run.finish(status=1)
    assert "error: Ray's head at 127.0.0.1" in run.output
    eventually(lambda: all(map(is_gone, family)))
    run.address = nodes.address
    run.start(*SETTLED).finish().assert_identical(reference)
    assert restores(run) == [("fresh", 0), ("rescue", 5)]


@pytest.mark.external
def test_a_rescue_that_is_cut_short_and_one_that_loses_a_race(new_run, nodes, reference, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(STUCK_RESCUER)
    stuck = f"cluster.env={json.dumps(first_on_path(site))}", "recovery.rescue_timeout=5"
    run = new_run([END, 7, 0, "wait"], [END, 11, 0, "wait"], [END, 3, 0, "then_wait"], EVERY_FOURTH)

    def kill_driver_at(cue, *arguments):
        run.start(*SETTLED, *arguments).fired(cue)
        eventually(lambda: len(run.events("restored")) > cue)
        return [each for node in nodes.nodes for each in rescuers(node)]

    cut_short = kill_driver_at(0, *stuck)
    run.close()
    eventually(lambda: all(map(is_gone, cut_short)))
    assert list(run.dir.glob("rescue/1-0/part-*/0.bin"))

    late = kill_driver_at(1)
    assert "is incomplete" in run.output
    for each in late:
        each.send_signal(signal.SIGSTOP)
    run.close()
    kill_driver_at(2, "recovery.rescue_timeout=0")
    for each in late:
        each.send_signal(signal.SIGCONT)
    eventually(lambda: all(map(is_gone, late)))
    run.release(2)
    run.finish().assert_identical(reference)
    assert restores(run) == [("fresh", 0)] * 3
