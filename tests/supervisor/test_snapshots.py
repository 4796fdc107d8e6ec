"""The real supervisor and keepers on a simulated cluster: copies, salvage and rescues."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.errors import RunFailed
from tests.supervisor.scenarios import (
    ALWAYS,
    blamed,
    examples,
    on_ranks,
    ranks,
    seeds,
    steps_redone,
)
from tests.supervisor.simulated_worker import Worker
from tests.supervisor.simulation import Trip, World

OFTEN = "recovery.snapshot_budget=1", "checkpoint.save_iter=none", "trainer.max_iter=80"


def restores(world):
    return [(event["source"], event["step"]) for event in world.events("restored")[1:]]


def flip(worker, copies):
    for buffer in worker.host.store.buffers:
        if buffer.label and (copies or not buffer.label.part.is_copy):
            buffer.view()[0] ^= 1


@examples(6)
@given(seeds, ranks)
def test_a_slow_neighbour_delays_no_snapshot(seed, rank):
    world = World(*OFTEN, seed=seed, trips=[Trip(Worker.kill, "step", 60, rank)])
    world.copy_seconds = 30
    world.run()
    assert steps_redone(world) <= 2


@examples(10)
@given(seeds, ranks, st.integers(40, 70), st.sampled_from([0.02, 1.0]))
def test_with_spare_memory_a_lost_node_always_has_a_copy(seed, rank, step, seconds):
    world = World(*OFTEN, seed=seed, trips=[Trip(Worker.lose_node, "step", step, rank)])
    world.copy_seconds, world.room = seconds, 2**20
    world.run()
    ((source, restored),) = restores(world)
    assert source == "neighbour" and restored >= step - 35


@examples(20)
@given(seeds, ranks, st.integers(12, 35), st.sampled_from([Worker.kill, Worker.lose_node]))
def test_survivors_give_up_their_last_step(seed, rank, step, fault):
    trip = Trip(fault, "step", step, rank)
    world = World("recovery.keep_previous_state=true", seed=seed, trips=[trip])
    world.run()
    assert steps_redone(world) <= 1


@pytest.mark.parametrize(
    ("flipped", "copies", "source"), [([1], False, "snapshot"), ([0, 1, 2], True, "checkpoint")]
)
def test_corrupt_memory_gives_way_to_the_neighbour_and_then_to_storage(flipped, copies, source):
    spoil = Trip(on_ranks(flipped, lambda worker: flip(worker, copies)), "step", 33)
    world = World("recovery.snapshot_budget=1e-4", trips=[spoil, Trip(Worker.kill, "step", 34)])
    assert world.run().step == 40
    assert restores(world) == [(source, 25)]


def test_a_spent_budget_rescues_the_newest_snapshot():
    world = World(*OFTEN, "recovery.max_failures=0", trips=[Trip(Worker.kill, "step", 50, 1)])
    with pytest.raises(RunFailed, match="max_failures"):
        world.run()
    assert world.events("rescue")[0]["step"] >= 48


def test_nothing_is_rescued_that_storage_has_or_that_is_turned_off():
    for setting in ("recovery.snapshot_budget=1e-4", "recovery.rescue_timeout=0"):
        world = World(setting, "recovery.max_failures=0", trips=[Trip(Worker.kill, "step", 33)])
        with pytest.raises(RunFailed, match="max_failures"):
            world.run()
        assert not world.session.rescues.written


@examples(6)
@given(seeds)
def test_a_notice_too_short_for_a_step_loses_only_that_step(seed):
    def notice_in_a_long_step(worker):
        on_ranks([0, 1, 2], Worker.drain)(worker)
        return 50

    trips = [Trip(notice_in_a_long_step, "step", 50, 0)]
    world = World(*OFTEN, "recovery.max_failures=0", seed=seed, trips=trips, replace_after=100)
    assert world.run().step == 80
    assert blamed(world) == [("preemption", 0)]
    assert restores(world) in ([("rescue", 49)], [("rescue", 50)])


@examples(10)
@given(seeds)
def test_an_attempt_does_not_start_from_a_host_that_has_just_gone(seed):
    def leave_as_the_new_nodes_come(worker):
        for node in [each.host.node for each in worker.group.workers]:
            world.drain(node, 20)
        return 50

    trips = [Trip(leave_as_the_new_nodes_come, "step", 50, 0)]
    world = World(*OFTEN, "recovery.rescue_timeout=0", seed=seed, trips=trips, replace_after=20)
    assert world.run().step == 80
    assert blamed(world) == [("preemption", 0)]
    assert restores(world) == [("fresh", 0)]


def test_a_recovery_takes_up_the_interval_that_was_learned():
    intervals = []
    look = Trip(lambda w: intervals.append(w.plan.snapshot_interval), "compile", 0, 0, times=ALWAYS)
    world = World("trainer.max_iter=90", trips=[look, Trip(Worker.kill, "step", 60)])
    world.snapshot_cost = 0.04
    world.run()
    assert intervals[0] == 10 and intervals[1] > 20


@pytest.mark.parametrize(("keep_best", "saved"), [(0, False), (1, True)])
def test_a_run_goes_back_to_a_validated_step_whose_save_was_cut_short(keep_best, saved):
    overrides = "trainer.validation_iter=25", f"checkpoint.keep_best={keep_best}"
    world = World(*overrides, trips=[Trip(Worker.kill, "step", 28, 1)])
    world.write_seconds, world.snapshot_cost = 2, 1e-6
    world.run()
    assert (world.events("restored")[1]["step"] == 25) == (25 in world.checkpoints) == saved
