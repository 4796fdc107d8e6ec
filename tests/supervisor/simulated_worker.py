"""A rank that runs the real engine in make-believe time, with no devices and no storage."""

import contextlib
import functools
import json
from collections import defaultdict

from raytrain.checkpoint.start import Start
from raytrain.engine.engine import Engine, Leaving
from raytrain.engine.failures import describe_failure
from raytrain.engine.saves import Observer
from raytrain.errors import PeerLost, RaytrainError, SnapshotCorrupt, StorageError
from raytrain.protocol import messages
from raytrain.protocol.link import Link
from tests.supervisor.simulated_memory import Snapshotter, read_everything
from tests.supervisor.simulated_time import Event

RUN_AHEAD = 2
FOREVER = 1e9


class Group:
    """The workers of one attempt."""

    def __init__(self, plan, clock):
        self.size, self.workers, self.is_broken = plan.world_size, [], False
        self.orders = defaultdict(list)
        """For each rank, the (step, orders) that it met."""
        self.first = self.last = None
        """The step that it went on from, and the last that every rank has done."""
        self.save_errors, self.shared = {}, {}
        self._arrived = defaultdict(int)
        self.events = defaultdict(lambda: Event(clock))

    def arrive(self, key):
        """Set the event `key` once every rank has arrived. Returns whether this one was last."""
        self._arrived[key] += 1
        if is_last := self._arrived[key] == self.size:
            self.events[key].set()
        return is_last


class Worker(Observer):
    """A training loop whose state is its step."""

    def __init__(self, process, assignment):
        self.process, self.host, self.world = process, process.host, process.host.world
        self.plan, self.rank = assignment.plan, assignment.start.rank
        self.group = self.world.groups[self.plan.attempt]
        self.group.workers.append(self)
        self.engine, self.send = None, process.channel.send

    @property
    def step(self):
        return self.engine.step if self.engine else 0

    def run(self):
        channel, page, plan = self.process.channel, self.process.page, self.plan
        self.work("start")
        page.show("connect", 0)
        self.group.arrive("connect")
        self.group.events["connect"].wait()
        link = Link(
            send=self.send,
            flush=channel.flush,
            rank=self.rank,
            world_size=plan.world_size,
            gate=channel.gate,
            show_phase=page.show,
            snapshot_source=plan.snapshot,
            snapshot_interval=plan.snapshot_interval,
            rescues=plan.rescues,
            offer_salvage=channel.offer_salvage,
        )
        self.engine = Engine(self.world.config, link, None, Backend(self, link))
        try:
            outcome = self._train(self.engine)
        except (RaytrainError, PeerLost, SnapshotCorrupt) as error:
            self.send(describe_failure(error))
        else:
            page.show("done", outcome.step)
            self.send(outcome)

    def _train(self, engine):
        state = engine.restore(lambda: 0, 0, observer=self)
        self.group.first = self.group.last = self._reported = engine.step
        engine.begin()
        self._work_in("compile")
        with contextlib.suppress(Leaving):
            for _ in engine.steps(iter(lambda: self._work_in("data"), "no end")):
                assert state == engine.step, "The state is not that of its step."
                if engine.early_end.agree(engine.step):
                    break
                self.work("step")
                engine.commit(state := state + 1, self._after_update)
                self._settle(engine)
        engine.finish()
        return engine.close()

    def _after_update(self):
        self.engine.phases.enter("step")
        if self.group.arrive(("step", self.step)):
            self.group.last = self.step
        self._catch_up(self.step - RUN_AHEAD)

    def _settle(self, engine):
        if (profile := engine.requests.get("profile")) and self.rank == 0:
            self.send(messages.RequestDone(profile["id"], True, "Traced."))
        self._work_in("callback")
        if self.step % (engine.config.trainer.validation_iter or FOREVER) == 0:
            with engine.phases.during("validation"):
                self.work("validation")
                self.group.arrive(key := ("validation", self.step))
                self.group.events[key].wait()

    def before_storing(self):
        self._catch_up(self.step)

    def _catch_up(self, step):
        """Wait until every rank has done `step`, as reading its result would."""
        if step > self._reported:
            if not (done := self.group.events["step", step]).is_set():
                with self.engine.phases.waiting():
                    done.wait()
            if self.rank == 0:
                steps = range(self._reported + 1, step + 1)
                self.send(messages.StepsDone([(s, self.world.loss(s), s) for s in steps]))
            self._reported = step

    def _work_in(self, phase):
        with self.engine.phases.during(phase):
            self.work(phase)

    def work(self, phase):
        """Spend the time of `phase`, and meet the trips that lie in it."""
        seconds = self.world.seconds.get(phase, 0) * self.world.random.uniform(0.7, 1.3)
        for trip in self.world.trips:
            if trip.matches(self, phase):
                trip.times -= 1
                seconds += trip.action(self) or 0
        if seconds or self.process.has_failed or not self.process.is_running:
            self.world.clock.sleep(seconds)

    def in_background(self, function):
        """Returns an event that is set when `function` has returned."""
        done = Event(self.world.clock)
        self.world.clock.start(lambda: (function(), done.set()), lambda: self.process.is_running)
        return done

    # What can happen to it. Each of these suits a `Trip`.

    def fail(self, kind="error", cause="KeyError: 'x'", line=7):
        if not self.process.has_failed:
            self.send(messages.Failure(kind, cause, f'File "job.py", line {line}\n{cause}'))
        self.process.has_failed = True

    def kill(self):
        """Its peers may well notice, and say so, before its keeper does."""
        self.process.vanish()
        self.world.after(self.world.random.uniform(0, 0.1), self.process.be_found_dead)

    def break_collectives(self):
        if not self.group.is_broken:
            self.group.is_broken = True
            for peer in self.group.workers:
                notice = functools.partial(peer.fail, "network", "Connection reset by peer.")
                self.world.after(self.world.random.uniform(0, 0.1), notice)

    def freeze(self):
        self.process.is_running, self.process.frozen_at = False, self.world.clock.now

    def hang(self):
        return FOREVER

    def lose_node(self):
        self.world.lose_node(self.host.node)

    def lose_keeper(self):
        self.host.die()

    def drain(self, seconds=30):
        self.world.drain(self.host.node, seconds)


class Backend:
    """Stands in for the devices, for storage and for the network between hosts."""

    def __init__(self, worker, link):
        self.worker, self.link = worker, link
        self.config, self.clock = worker.world.config, worker.world.clock

    def gather(self, value):
        """Only to share rank 0's host state."""
        group, key = self.worker.group, ("gather", self.worker.step)
        if self.worker.rank == 0:
            group.shared[key] = value
        group.arrive(key)
        with self.worker.engine.phases.waiting():
            group.events[key].wait()
        return [group.shared[key]]

    def executables(self, mesh):
        return contextlib.ExitStack()  # Something to close.

    def checkpointer(self, init, report):
        return Checkpointer(self.worker, report)

    def snapshotter(self, like, describe):
        return Snapshotter(self.worker) if self.worker.plan.snapshot_interval else None

    def read_snapshot(self, like):
        worker, plan = self.worker, self.worker.plan
        worker.work("restore")
        return json.loads(read_everything(worker.world, plan))


class Checkpointer:
    """Adds a step to the world's checkpoints, once all ranks have written and the driver agrees."""

    location = "checkpoints"

    def __init__(self, worker, report):
        self._worker, self._report = worker, report
        self._ended, self._error, self._committed = None, None, []

    def start(self, like, initialize, resume, derive):
        self._worker.work("restore")
        if rescues := self.engine_inputs.rescues:
            step = int(rescues[0].rpartition("/")[2])
            return Start({"model": step}, {"step": step}, rescues[0], None)
        if step := max(self._worker.world.checkpoints, default=0):
            return Start({"model": step}, {"step": step}, f"checkpoints/{step}", None)
        return Start(initialize(), {}, None, None)

    def save(self, step, items, meta):
        assert items["model"] == meta["step"] == step
        self._worker.work("save")
        self.close()
        self._ended = self._worker.in_background(lambda: self._write(step))

    def _write(self, step):
        worker, group = self._worker, self._worker.group
        group.arrive(("written", step))
        if worker.rank == 0:
            group.events["written", step].wait()
            try:
                worker.process.channel.flush()
                worker.world.clock.sleep(worker.world.write_seconds)
            except StorageError as error:
                group.save_errors[step] = error
                self._report("save_failed", step=step, error=str(error))
            else:
                worker.world.checkpoints.add(step)
                self._report("checkpoint", step=step)
            group.events["ended", step].set()
        group.events["ended", step].wait()
        self._error = group.save_errors.get(step)
        self._committed += [] if self._error else [step]

    def poll(self):
        committed, self._committed = self._committed, []
        return committed

    def wait(self):
        self.close()
        if self._error:
            raise self._error

    def close(self):
        if self._ended:
            self._ended.wait()
