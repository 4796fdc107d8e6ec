"""A cluster in make-believe time, for the real supervisor, keepers and engines. It needs no Ray.

A seed decides every delay, and so the order of events.
"""

import functools
import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass
from types import SimpleNamespace

import raytrain as rt
from raytrain.protocol.hosts import Host, Supply
from raytrain.protocol.messages import Envelope, HostLost, StepsDone
from raytrain.session.session import Session
from raytrain.supervisor.supervisor import Supervisor
from tests.supervisor.simulated_hosts import SimulatedHost
from tests.supervisor.simulated_memory import Rescues
from tests.supervisor.simulated_time import Clock
from tests.supervisor.simulated_worker import Group

SECONDS = {"restore": 0.1, "compile": 0.3, "data": 0, "step": 0.1, "callback": 0, "save": 0.05}


def _unused(rngs=None, model=None, batch=None):
    raise AssertionError("A simulation computes nothing.")


@functools.cache
def make_config(*overrides):
    base = rt.Config(
        job=rt.JobConfig(project="p", group="g", name="simulated", root="/nonexistent"),
        model=rt.lazy(_unused),
        loss=_unused,
        optimizer=rt.AdamWConfig(),
        scheduler=rt.SchedulerConfig(learning_rate=1e-3),
        dataloader_train=rt.DataConfig(source=rt.lazy(_unused), batch_size=3 * 5 * 1024),
        trainer=rt.TrainerConfig(max_iter=40),
        checkpoint=rt.CheckpointConfig(save_iter=25),
        cluster=rt.ClusterConfig(hosts=3),
    )
    return base.override(*overrides) if overrides else base


class MemoryRecorder:
    def __init__(self):
        self.events, self.flush_error = [], None

    def event(self, event, /, **fields):
        self.events.append((event, fields))

    def rewind(self, step): ...
    def metrics(self, step, values): ...

    def flush(self):
        if self.flush_error:
            raise self.flush_error


class SimulatedSession(Session):
    """Has no run folder, never loses its lease, and starts no thread."""

    def __init__(self, config, clock):
        super().__init__(config, clock)
        self.printed = []
        self._leases = SimpleNamespace(loss=None, confirm=lambda seconds: None)
        self.reporter.recorder = MemoryRecorder()
        self.reporter.console = SimpleNamespace(show=lambda *_: None, print=self.printed.append)

    def flush_soon(self, records, answer):
        answer(self._try_flush(records))


@dataclass
class Node:
    id: str
    is_alive: bool = True
    is_draining: bool = False


@dataclass
class Trip:
    """`action(worker)` runs when a worker that matches enters `phase` at `step` or later.

    It may return seconds that the worker then stays in the phase.
    """

    action: object
    phase: str = "step"
    step: int = 0
    rank: int | None = None
    node: str | None = None
    attempt: int | None = None
    times: float = 1

    def matches(self, worker, phase):
        rank = None if self.rank is None else self.rank % worker.plan.world_size
        return (
            self.times > 0
            and phase == self.phase
            and worker.step >= self.step
            and rank in (None, worker.rank)
            and self.node in (None, worker.host.node.id)
            and self.attempt in (None, worker.plan.attempt)
        )


class World:
    """Implements `Fleet`, and remembers what truly happened."""

    unit_size = 1

    def __init__(self, *overrides, seed=0, trips=(), nodes=None, replace_after=3.0):
        """A lost node's replacement comes after `replace_after` seconds; with None, never."""
        self.config, self.random, self.clock = make_config(*overrides), random.Random(seed), Clock()
        self.trips, self.replace_after = list(trips), replace_after
        self.can_exclude, self.time_limit = True, 2000
        self.seconds, self.poll_seconds = dict(SECONDS), 0.5
        self.snapshot_cost, self.share_bytes = 0.01, 2**20
        self.room, self.copy_seconds, self.rescue_seconds = 1, 0.02, 1.0
        self.write_seconds = 0.2
        self.at, self.after = self.clock.at, self.clock.after
        self.loss = lambda step: 1 / step
        self.hosts, self.groups, self.checkpoints = {}, {}, set()
        self.excluded, self.stuck, self.inbox = set(), set(), deque()
        self._wanted = self.config.cluster.hosts + self.config.recovery.spare_hosts
        self._hosts, self._heard = itertools.count(), Counter()
        self._nodes, self._node_of, self._supply = [], {}, None
        for _ in range(self._wanted if nodes is None else nodes):
            self.add_node()
        self.session = SimulatedSession(self.config, self.clock)
        self.session.rescues = Rescues()

    def run(self, fleet=None):
        try:
            outcome = Supervisor(self.session, fleet or self).run()
        finally:
            self.clock.end_tasks()
        self.session.incidents.close_all(self.clock.now)
        return outcome

    def events(self, kind):
        return [fields for event, fields in self.session.reporter.recorder.events if event == kind]

    @property
    def incidents(self):
        """The last word on each."""
        return list({fields["id"]: fields for fields in self.events("incident")}.values())

    @property
    def redone(self):
        """The steps that the driver has heard of more than once, and so could compare."""
        return [step for step, times in self._heard.items() if times > 1]

    def delay(self):
        return self.random.uniform(0.001, 0.03)

    def add_node(self):
        self._nodes.append(node := Node(f"node-{len(self._nodes)}"))
        self._supply = None
        return node

    def lose_node(self, node):
        if node.is_alive and not node.is_draining and self.replace_after is not None:
            self.after(self.replace_after, self.add_node)
        node.is_alive = False
        for each in [each for each in self.hosts.values() if each.node is node]:
            each.die()

    def drain(self, node, seconds):
        if not node.is_draining and self.replace_after is not None:
            self.after(self.replace_after, self.add_node)
        node.is_draining, self._supply = True, None
        self.after(seconds, lambda: self.lose_node(node))

    # Fleet

    def supply(self):
        if self._supply is None:
            taken = {each.node.id for each in self.hosts.values()} | self.excluded
            free = [n for n in self._nodes if n.is_alive and not (n.is_draining or n.id in taken)]
            draining = {id: 0 for id, each in self.hosts.items() if each.node.is_draining}
            for node in free[: self._wanted - len(self.hosts) + len(draining)]:
                id = f"host-{next(self._hosts)}"
                self.hosts[id] = SimulatedHost(
                    self, Host(id, node.id, node.id, id, 0, "cpu", 1), node
                )
            is_short = len(self.hosts) - len(draining) < self.config.cluster.hosts
            ready = tuple(each.host for each in self.hosts.values())
            waiting = "Waiting for hosts." if is_short else None
            self._supply = Supply(ready, draining, waiting, is_short and self.replace_after is None)
        return self._supply

    def receive(self, timeout):
        return [(host, message) for host, batch in self.answers(timeout) for message in batch]

    def answers(self, timeout):
        """Let time pass until a keeper answers. Each answer is a list of messages."""
        clock, deadline = self.clock, self.clock.now + timeout + 1e-6
        assert clock.now < Clock.now + self.time_limit, "The run hangs."
        while not self.inbox and clock.run_next(deadline):
            pass
        if not self.inbox:
            clock.now = deadline
        answers, self.inbox = self.inbox, deque()
        for envelope in (envelope for _, batch in answers for envelope in batch):
            if isinstance(envelope.message, StepsDone):
                self._heard.update(step for step, _, _ in envelope.message.steps)
        return answers

    def tell(self, host_id, *batch):
        if host := self.hosts.get(host_id):
            host.tell(*batch)

    def share(self, plan):
        """Also checks, for every test, that a plan names only what its holders really have."""
        self.groups[plan.attempt] = Group(plan, self.clock)
        if snapshot := plan.snapshot:
            assert snapshot.is_salvaged or len(plan.holders) == self.groups[snapshot.attempt].size
            for rank, holders in plan.holders.items():
                for host in filter(None, map(self.hosts.get, holders)):
                    assert host.store.find(snapshot, rank), f"{host.host.id} lacks {snapshot}."
        return plan

    def drop(self, host_id, exclude_node=False):
        if each := self.hosts.pop(host_id, None):
            each.die()
            lost = HostLost("node_lost", "The host is gone.")
            self.inbox.append((host_id, [Envelope(lost, None, self.clock.now)]))
            self._node_of[host_id] = each.node.id
        if exclude_node:
            self.excluded.add(self._node_of[host_id])
        self._supply = None
