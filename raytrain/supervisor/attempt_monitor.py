"""Follows one attempt: takes its keepers' messages, watches its deadlines, and gives it orders."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from raytrain.protocol import commands, messages
from raytrain.protocol.commands import Flushed, Orders
from raytrain.protocol.snapshots import SnapshotId
from raytrain.session.session import Session
from raytrain.session.signals import Interrupted
from raytrain.supervisor import sizing
from raytrain.supervisor.attempt import Attempt
from raytrain.supervisor.faults import Fault, Status, find_overrun, find_stall, phase_limits
from raytrain.supervisor.membership import Fleet, Membership
from raytrain.supervisor.snapshot_index import RestorePoint, SnapshotIndex
from raytrain.supervisor.snapshot_schedule import CopyRounds, SnapshotInterval
from raytrain.supervisor.stragglers import StragglerJudge

LISTEN_SECONDS = 0.05
"""The longest that a request waits to be noticed."""
REVIEW_SECONDS = 0.25
"""Seconds between checks of the deadlines and of the supply of hosts."""
STANDBY_SECONDS = 5.0
"""Seconds between checks for missing standbys."""
LONGEST_ADAPT_SECONDS = 60.0
"""The longest wait from one change of the snapshot interval until the next is considered."""
ASSUMED_NOTICE_SECONDS = 30.0
"""Seconds left after a preemption notice that names no time. The ranks get half to end a step."""


@dataclass
class AttemptMonitor:
    """Watches and steers the ranks of one attempt.

    A message costs the same with any number of hosts. What visits them all runs on a timer.
    """

    attempt: Attempt
    _session: Session
    _fleet: Fleet
    _members: Membership
    _snapshots: SnapshotIndex
    _interval: SnapshotInterval

    def __post_init__(self) -> None:
        attempt, session = self.attempt, self._session
        self._config, self._clock, self._progress = session.config, session.clock, session.progress
        self._stragglers = StragglerJudge(attempt.hosts, attempt.replaced, session.reporter.event)
        self._began = self._clock.monotonic()
        self._next_review = self._next_standbys = self._next_adapt = 0.0
        self._awaiting_storage: set[int] = set()
        self._storage_returned = -math.inf
        """When a rank last stopped waiting for storage. Every deadline starts again from then."""
        hosts, budget = attempt.hosts, self._config.recovery.snapshot_budget
        on_cpu = all(host.accelerator == "cpu" for host in hosts)
        self._interval.begin(len(hosts), on_cpu)
        copied = attempt.start.copied if attempt.start else None
        self._rounds = CopyRounds(len(hosts), budget, on_cpu, copied)
        self._neighbours = sizing.neighbours(hosts) if budget else []

    def follow(self) -> None:
        """Listen and give orders until the first fault, or until every rank is done."""
        attempt = self.attempt
        while not attempt.faults and not attempt.is_complete:
            self._listen(LISTEN_SECONDS)
            if not attempt.faults:
                self._steer()

    def wait_until(self, condition: Callable[[], object], seconds: float = math.inf) -> None:
        """Listen until `condition` holds or the time is up, and give no orders."""
        due, deadline = (self._clock.monotonic() + each for each in (LISTEN_SECONDS, seconds))
        while not condition() and self._clock.monotonic() < deadline:
            self._listen(LISTEN_SECONDS)
            if self._clock.monotonic() >= due:
                self.refresh()
                due = self._clock.monotonic() + LISTEN_SECONDS

    def wait_for(self, seconds: float) -> None:
        deadline = self._clock.monotonic() + seconds
        while (left := deadline - self._clock.monotonic()) > 0:
            self._listen(left)

    def refresh(self) -> None:
        """Look at the supply, and give back the draining hosts that nothing needs."""
        attempt, members = self.attempt, self._members
        self._session.check_lease()
        members.refresh()
        draining = members.supply.draining.keys()
        attempt.warned.update(attempt.ranks[host] for host in draining if host in attempt.ranks)
        if idle := {host for host in draining if attempt.is_over or host not in attempt.ranks}:
            start = self.restore_point() if attempt.is_over or not attempt.has_snapshot else None
            members.release(idle - start.sources if start else idle)

    def choose_start(self) -> RestorePoint | None:
        """Where the next attempt starts: at the newest snapshot, or at one that may be a best step.

        A later save makes up for any other that a fault has cut short. The keepers still hold a
        snapshot that was being saved, and the run goes back to each once.
        """
        config, returned_to = self._config, self._snapshots.returned_to
        every = config.trainer.validation_iter if config.checkpoint.keep_best else None
        for step in sorted(self.attempt.unsaved - returned_to):
            start = self.restore_point(step) if every and step % every == 0 else None
            if start and start.snapshot.step == step and not start.from_leaving:
                returned_to.add(step)
                return start
        return self.restore_point()

    def restore_point(self, latest: float = math.inf) -> RestorePoint | None:
        """The newest snapshot, up to step `latest`, that an attempt could start from now."""
        supply = self._members.supply
        alive = {host.id for host in supply.ready}
        saved = self._progress.stored
        # Only its checkpoint knows that a loop has ended at this step.
        saved += any(end.step == saved for end in self.attempt.ended.values())
        return self._snapshots.restore_point(alive, saved, supply.draining, latest)

    # Orders

    def _steer(self) -> None:
        attempt, session, now = self.attempt, self._session, self._clock.monotonic()
        orders = Orders()
        if now >= self._next_review:
            self._next_review = now + REVIEW_SECONDS
            self.refresh()
            self._check_deadlines()
            if session.requests.wants_stop and not self._progress.has_trained and not attempt.ready:
                raise Interrupted
            if attempt.takes_orders:
                orders = self._own_orders(now)
                if (lead := self._rounds.lead(now, attempt.pace.usual)) is not None:
                    self._order_copies(session.incidents.step + lead)
            self._check_notice(now)
        if attempt.takes_orders and (orders := orders | session.requests.take()):
            attempt.ordering, attempt.held = orders, {}
            self._tell_ranks(commands.Hold())
        if now >= self._next_standbys:
            self._start_standbys(now)

    def _own_orders(self, now: float) -> Orders:
        attempt = self.attempt
        if attempt.pausing_for:
            return Orders()
        if attempt.warned or attempt.fatal_straggler:
            attempt.pausing_for = "drain" if attempt.warned else "failure"
            return Orders({"save": {}}, pause=True)
        is_short = len(attempt.hosts) < self._config.cluster.hosts
        if is_short and self._members.should_grow(attempt.ranks) and attempt.has_stepped:
            attempt.pausing_for = "resize"
            return Orders(pause=True)
        if now >= self._next_adapt and (interval := self._interval.adapt(attempt.pace.usual)):
            # Soon after the start, and ever more rarely, so that noise makes few orders.
            self._next_adapt = now + min((now - self._began) / 4, LONGEST_ADAPT_SECONDS)
            self._session.reporter.event("snapshots", interval=interval, bytes=self._interval.share)
            return Orders(snapshot_interval=interval)
        return Orders()

    def _order_copies(self, step: int) -> None:
        """Have each keeper fetch its neighbour's part of the first snapshot from `step` on."""
        attempt, keepers, round = self.attempt, self._members.keepers, self._rounds.begin()
        earliest = SnapshotId(attempt.number, step)
        for rank, other in enumerate(self._neighbours):
            if other is not None and (owner := keepers.get(attempt.hosts[rank].id)):
                order = commands.CopySnapshot(round, earliest, rank, owner.address)
                self._fleet.tell(attempt.hosts[other].id, order)

    def _check_notice(self, now: float) -> None:
        """After a preemption notice, end an attempt that has not paused within half of the time.

        The other half is needed to rescue the last snapshot.
        """
        attempt, draining = self.attempt, self._members.supply.draining
        if attempt.pausing_for != "drain" or not (attempt.has_snapshot or attempt.start):
            return
        if attempt.leave_by is None:
            ends = [draining.get(attempt.hosts[rank].id) for rank in attempt.warned]
            left = min(end - self._clock.time() if end else ASSUMED_NOTICE_SECONDS for end in ends)
            attempt.leave_by = now + left / 2
        has_paused = attempt.outcomes or (attempt.saving or -1) >= (attempt.pause_step or math.inf)
        if now >= attempt.leave_by and not has_paused:
            cause = "The node gave notice, which was too short to reach the end of a step."
            attempt.faults.append(
                Fault("preemption", min(attempt.warned), cause, self._clock.time())
            )

    def _start_standbys(self, now: float) -> None:
        """Start the missing standbys, but only once training is back: importing takes CPU time."""
        attempt, members = self.attempt, self._members
        if not attempt.has_stepped or attempt.faults or self._session.incidents.is_open:
            return
        self._next_standbys = now + STANDBY_SECONDS
        for host in members.usable():
            # An idle host always has one: that is how it shows that the run can grow onto it.
            wanted = self._config.recovery.standbys or host.id not in attempt.ranks
            if wanted and not members.is_warm(host):
                self._fleet.tell(host.id, commands.StartStandby())

    def _check_deadlines(self) -> None:
        attempt, config = self.attempt, self._config
        if len(attempt.statuses) < len(attempt.hosts) or self._awaiting_storage:
            return
        deadlines, period = config.recovery.deadlines, config.trainer.timeout_period
        limits = phase_limits(deadlines, period, attempt.pace.slow, attempt.earlier_stalls)
        stall = find_stall(attempt.statuses, limits, self._storage_returned)
        if fault := find_overrun(attempt.statuses, attempt.ended, stall is not None) or stall:
            attempt.faults.append(fault)

    def _tell_ranks(self, command: commands.KeeperCommand) -> None:
        for host in self.attempt.hosts:
            self._fleet.tell(host.id, command)

    # Messages

    def _listen(self, timeout: float) -> None:
        attempt = self.attempt
        for host_id, (message, number, at) in self._fleet.receive(timeout):
            rank = attempt.ranks.get(host_id)
            is_current = rank is not None and number == attempt.number
            match message:
                case messages.Heartbeat(worker=seen):
                    self._members.keepers[host_id] = message
                    attempt.unheard.discard(host_id)
                    if rank is not None and is_current and seen:
                        attempt.statuses[rank] = Status(seen.phase, seen.step, at - seen.age, at)
                case messages.HostLost(kind, cause):
                    self._members.keepers.pop(host_id, None)
                    attempt.unheard.discard(host_id)
                    self._snapshots.note(host_id, ())
                    attempt.rescued.setdefault(host_id, cause)
                    if rank is not None and rank not in attempt.halted:
                        attempt.faults.append(Fault(kind, rank, cause, at))
                        self._on_halted(rank, None, at)
                case messages.KilledByRay(detail):
                    # This may come before the keeper has seen the worker die, or long after.
                    cause = "The host ran short of memory, so Ray killed the worker."
                    finding = {"kind": "host_out_of_memory", "cause": cause, "detail": detail}
                    if rank is not None and is_current:
                        attempt.findings[rank] = finding
                    self._session.incidents.amend((number, host_id), **finding)
                case messages.Rescued(error):
                    if number == attempt.number:
                        attempt.rescued[host_id] = error
                case _ if rank is not None and is_current:
                    self._take(rank, message, at)

    def _take(self, rank: int, message: messages.AttemptMessage, at: float) -> None:
        attempt, session = self.attempt, self._session
        match message:
            case messages.PortFound(port):
                attempt.port = port
            case messages.Ready():
                self._on_ready(rank, message, at)
            case messages.StepsDone(steps):
                self._progress.take(message, rank, at)
                attempt.has_stepped = True
                attempt.pace.note(steps[-1][0], at)
            case messages.SnapshotStored():
                if self._interval.stored(message):
                    self._on_whole_snapshot(message.share)
            case messages.SnapshotCopied():
                if self._rounds.take(message, self._clock.monotonic()):
                    self._tell_ranks(commands.CommitSnapshot(self._rounds.copied))
            case messages.SaveStarted() | messages.Saved() | messages.SaveFailed():
                self._progress.take(message, rank, at)
                self._on_save(message.step, isinstance(message, messages.SaveStarted))
            case messages.Held():
                self._on_held(rank, message)
            case messages.Flush(number, records):
                host_id, answer = attempt.hosts[rank].id, partial(Flushed, attempt.number, number)
                session.flush_soon(records, lambda error: self._fleet.tell(host_id, answer(error)))
            case messages.SlowRanks():
                self._on_slow_ranks(message, at)
            case messages.Failure():
                attempt.faults.append(Fault(rank=rank, time=at, **vars(message)))
            case messages.LoopEnded():
                attempt.ended[rank] = message
            case messages.Outcome():
                attempt.outcomes[rank] = message
            case messages.Halted(parts=parts):
                self._snapshots.note(attempt.hosts[rank].id, parts)
                self._on_halted(rank, message, at)
            case messages.StorageWait(reason):
                if rank not in attempt.halted:
                    self._on_storage_wait(rank, reason, at)
            case _:
                self._progress.take(message, rank, at)

    def _on_held(self, rank: int, held: messages.Held) -> None:
        attempt = self.attempt
        attempt.held[rank] = held
        if attempt.ordering and len(attempt.held) == len(attempt.hosts):
            self._session.requests.agreed(step := max(h.step for h in attempt.held.values()))
            if finish := attempt.ordering.requests.get("finish"):
                last = max(held.next_finish for held in attempt.held.values())
                attempt.ordering |= Orders({"finish": {**finish, "step": last}})
            self._tell_ranks(commands.Decide(step, attempt.ordering))
            attempt.pause_step = step if attempt.ordering.pause else attempt.pause_step
            attempt.ordering = None

    def _on_slow_ranks(self, report: messages.SlowRanks, at: float) -> None:
        attempt = self.attempt
        if attempt.fatal_straggler or not (fault := self._stragglers.judge(report, at)):
            return
        if fault.kind == "fatal":
            attempt.fatal_straggler = fault
        else:
            attempt.faults.append(fault)

    def _on_halted(self, rank: int, seen: messages.Halted | None, at: float) -> None:
        self.attempt.halted[rank] = seen
        self._on_storage_wait(rank, None, at)

    def _on_ready(self, rank: int, ready: messages.Ready, at: float) -> None:
        attempt = self.attempt
        attempt.ready.add(rank)
        self._members.checked.add(attempt.hosts[rank].node_id)
        if rank == 0:  # Its messages are in order, and it alone logs.
            moved = attempt.start is not None and attempt.start.from_neighbour
            attempt.restored = ready.step
            attempt.pace.begin(at)
            source, hosts = "neighbour" if moved else ready.source, len(attempt.hosts)
            self._progress.restored(ready.step, source, hosts, attempt.number, ready.history)
            self._order_copies(ready.step + 1)

    def _on_storage_wait(self, rank: int, reason: str | None, at: float) -> None:
        if reason:
            self._awaiting_storage.add(rank)
        else:
            self._awaiting_storage.discard(rank)
            self._storage_returned = max(self._storage_returned, at)
        self._session.reporter.storage_wait(rank, reason)

    def _on_save(self, step: int, has_started: bool) -> None:
        """Have neighbours copy the snapshot that is being saved, whose buffer is held anyway."""
        self.attempt.unsaved.discard(step)
        if has_started:
            self.attempt.saving = step
            self.attempt.unsaved.add(step)
            self._order_copies(step)
        if step == self.attempt.saving:
            self._rounds.saving(has_started, self._clock.monotonic())

    def _on_whole_snapshot(self, share: int) -> None:
        self.attempt.has_snapshot = True
        if share != self._interval.share:
            self._interval.share = share
            self._session.reporter.event("snapshots", interval=self._interval.steps, bytes=share)
