"""The real supervisor on a simulated cluster: drains, sizes and orders."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.errors import RunFailed, StorageError
from raytrain.session.signals import Interrupted
from tests.supervisor.scenarios import (
    ALWAYS,
    ELASTIC,
    ask,
    blamed,
    examples,
    on_ranks,
    ranks,
    seeds,
    sizes,
    steps_redone,
    trips,
)
from tests.supervisor.simulated_worker import RUN_AHEAD, Worker
from tests.supervisor.simulation import Trip, World

# Drains and sizes


@examples(30)
@given(seeds, st.sets(ranks, min_size=1), st.integers(1, 25), st.sampled_from([(), ELASTIC]))
def test_drains_use_no_budget_and_lose_no_step(seed, drained, step, size):
    trip = Trip(on_ranks(drained, Worker.drain), "step", step)
    world = World("recovery.max_failures=0", *size, seed=seed, trips=[trip])
    assert world.run().step == 40
    (incident,) = world.incidents
    assert (incident["kind"], incident["rank"]) == ("preemption", min(drained))
    assert incident["steps_redone"] == steps_redone(world) == 0
    assert incident["step"] in world.checkpoints
    assert not any(host.node.is_draining for host in world.hosts.values())


@examples(15)
@given(seeds, ranks, st.sampled_from([Worker.kill, Worker.lose_node]))
def test_a_node_that_goes_before_the_run_could_leave_it_uses_no_budget(seed, rank, end):
    def drain_during_a_long_hook(worker):
        worker.drain()
        worker.world.after(1, partial(end, worker))
        return 5

    trip = Trip(drain_during_a_long_hook, "callback", 12, rank)
    world = World("recovery.max_failures=0", seed=seed, trips=[trip])
    assert world.run().step == 40
    assert blamed(world) == [("preemption", rank)]


@pytest.mark.parametrize(("timeout", "source"), [(0, "snapshot"), (9, "rescue")])
def test_a_draining_host_is_kept_until_its_only_copy_is_safe(timeout, source):
    def drain_and_die(worker):
        worker.drain()
        worker.world.after(0.5, worker.kill)
        return 5

    trip = Trip(drain_and_die, "callback", 20)
    world = World("cluster.hosts=1", f"recovery.rescue_timeout={timeout}", trips=[trip])
    world.run()
    assert world.events("restored")[-1]["source"] == source
    assert [host.node.id for host in world.hosts.values()] == ["node-1"]


@examples(12)
@given(seeds, ranks, st.booleans())
def test_a_run_shrinks_and_grows_again_without_losing_a_step(seed, rank, standbys):
    """Three hosts are not an allowed size, so one sits idle, with or without a standby."""
    shape = "cluster.hosts=4", "dataloader_train.batch_size=8", f"recovery.standbys={standbys}"
    loss = Trip(Worker.lose_node, "step", 9, rank)
    world = World(*ELASTIC, *shape, "trainer.max_iter=120", seed=seed, trips=[loss])
    world.run()
    assert sizes(world) == [(4, "launch"), (2, "recovery"), (4, "resize")]
    assert world.groups[2].first == world.groups[1].last


@examples(4)
@given(seeds, st.floats(2.5, 5))
def test_a_node_that_comes_and_goes_does_not_make_the_run_flap(seed, lifetime):
    world = World(*ELASTIC, "trainer.max_iter=200", seed=seed, nodes=2, replace_after=None)
    world.seconds["step"] = 0.4

    def visit():
        world.after(2 + lifetime, partial(world.lose_node, world.add_node()))
        world.after(6 + lifetime, visit)

    world.after(5, visit)
    world.run()
    assert 1 <= sizes(world).count((3, "resize")) <= 2  # Of seven visits or more.


def test_waiting_for_hosts_is_said_once_and_has_a_limit():
    world = World("cluster.wait_timeout=5", nodes=2)
    with pytest.raises(RunFailed, match=r"wait_timeout\. Waiting for hosts"):
        world.run()
    assert len(world.events("waiting")) == 1


# Orders


@examples(50)
@given(
    seeds,
    st.lists(st.tuples(st.sampled_from(["save", "profile"]), st.integers(0, 20)), max_size=4),
    trips([Worker.kill, Worker.drain], most=2),
)
def test_orders_land_on_one_step_and_no_request_is_lost(seed, asked, trips):
    requests = [Trip(ask(kind, id=n), "step", step) for n, (kind, step) in enumerate(asked)]
    world = World("trainer.max_iter=60", seed=seed, trips=[*requests, *trips])
    world.run()
    for group in world.groups.values():
        everyone = [[o for o in group.orders[r] if o[0] < group.last - 2] for r in range(3)]
        assert everyone[0] == everyone[1] == everyone[2]
    last = world.groups[max(world.groups)]
    assert last.orders[0] == last.orders[1] == last.orders[2]
    answers = world.session.requests.answers
    assert sorted((id, ok) for id, ok, _ in answers) == [(n, True) for n in range(len(asked))]


@examples(30)
@given(seeds, st.integers(1, 25), trips([Worker.kill, Worker.lose_keeper], most=2))
def test_a_stop_saves_first_whatever_fails_meanwhile(seed, step, trips):
    world = World(seed=seed, trips=[Trip(ask("stop"), "step", step), *trips])
    outcome = world.run()
    assert (outcome.reason, outcome.step) == ("stop", max(world.checkpoints))


@examples(30)
@given(seeds, st.integers(1, 30), st.sampled_from([None, 0, 2]), trips([Worker.kill], most=2))
def test_a_finish_lands_on_one_step_which_is_its_own_if_all_ranks_ask(seed, step, rank, trips):
    finish = Trip(lambda worker: worker.engine.early_end.wish("enough"), "callback", step, rank)
    finish.times = ALWAYS
    world = World(seed=seed, trips=[finish, *trips])
    outcome = world.run()
    assert (outcome.finish_reason, outcome.step) == ("enough", max(world.checkpoints))
    assert {worker.step for worker in world.groups[max(world.groups)].workers} == {outcome.step}
    assert step <= outcome.step <= step + (0 if rank is None else RUN_AHEAD + 2)


def test_a_stop_without_hosts_counts_as_saved_only_after_a_drain():
    def stopped_after(fault):
        world = World(trips=[Trip(fault, "step", 9, 1)], replace_after=None)
        world.after(10, partial(world.session.requests.add, "stop"))
        outcome = world.run()
        return outcome.reason, outcome.step in world.checkpoints

    assert stopped_after(Worker.drain) == ("stop", True)
    with pytest.raises(Interrupted):
        stopped_after(Worker.lose_node)


@pytest.mark.parametrize("error", [StorageError("Refused."), OSError("Refused.")])
def test_a_save_is_told_when_the_records_cannot_be_flushed(error):
    world = World(trips=[Trip(ask("save", id="a"), "step", 3)])
    world.session.reporter.recorder.flush_error = error
    with pytest.raises(RunFailed, match="Refused"):  # Its last save fails too.
        world.run()
    ((_, ok, message),) = world.session.requests.answers
    assert not ok and "Refused." in message
    assert not world.checkpoints
