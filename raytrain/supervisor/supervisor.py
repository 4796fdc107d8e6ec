"""Runs attempts until the run ends. It knows Ray only as a `Fleet`, so simulated hosts fit too."""

import contextlib
import dataclasses
import math
from collections import deque
from functools import partial
from typing import NoReturn

from loguru import logger

from raytrain.errors import ConfigError, HeadLost, RaytrainError, RunFailed
from raytrain.protocol.commands import AttemptPlan, FindPort, Halt, Salvage, StartRank
from raytrain.protocol.hosts import Host, attempt_environments
from raytrain.protocol.messages import Outcome
from raytrain.session.session import Session
from raytrain.session.signals import Interrupted
from raytrain.supervisor.attempt import Attempt
from raytrain.supervisor.attempt_monitor import REVIEW_SECONDS, AttemptMonitor
from raytrain.supervisor.faults import FINAL, IN_USER_CODE, Fault
from raytrain.supervisor.membership import Fleet, Membership
from raytrain.supervisor.rescue import look_for_rescue, order_rescue
from raytrain.supervisor.retry_budget import RetryBudget
from raytrain.supervisor.snapshot_index import RestorePoint, SnapshotIndex
from raytrain.supervisor.snapshot_schedule import SnapshotInterval

CAUSE_SECONDS = 0.1
"""Seconds to wait for the original fault after another rank reports a broken collective."""
IMMINENT_SECONDS = 2.0
"""How long a run waits for a host that is on its way, before it starts, or stops, without it."""
HEADLESS_SECONDS = 6.0
"""How long a launch whose head has died waits for its rescue, which then goes on without it."""


class Supervisor:
    """Chooses hosts, starts an attempt on them, and decides what follows its end."""

    def __init__(self, session: Session, fleet: Fleet) -> None:
        self._session, self._fleet, self._config = session, fleet, session.config
        self._clock, recovery = session.clock, self._config.recovery
        self._budget = RetryBudget(recovery)
        self._snapshots, self._interval = (
            SnapshotIndex(),
            SnapshotInterval(recovery.snapshot_budget),
        )
        self._members = Membership(self._config, fleet, self._clock)
        self._stalls = 0
        self._failed_step: int | None = None
        self._replaced: int | None = None
        self._unstartable: str | None = None  # Why a node was given up before any had worked.
        self._shown: deque[object] = deque(maxlen=100)
        self._make_current(Attempt(-1, [], None))

    def run(self) -> Outcome:
        try:
            return self._run_attempts()
        except Exception as error:
            with contextlib.suppress(RaytrainError):  # The first error is the one to report.
                self._rescue_before_failing(is_headless=isinstance(error, HeadLost))
            raise

    def _run_attempts(self) -> Outcome:
        cause = "launch"
        while hosts := self._await_hosts():
            attempt = self._begin(hosts, cause)
            self._monitor.follow()
            ended_at, completed = self._clock.time(), attempt.is_complete
            self._halt(attempt)
            if completed and attempt.outcomes[0].reason != "pause":
                return attempt.outcomes[0]
            if attempt.fatal_straggler and completed:
                raise RunFailed(attempt.fatal_straggler.cause)
            if attempt.restored is not None:
                self._budget.reached(attempt.restored)
                self._budget.reached(attempt.steps_done(self._session.incidents.step))
            if completed:  # Killing one rank may bring down another, but never a whole host.
                attempt.faults = [f for f in attempt.faults if attempt.halted[f.rank] is None]
            if attempt.faults:
                cause = self._recover(attempt)
            else:
                cause = self._after_pause(attempt, ended_at)
        return self._stop_without_hosts()

    def _make_current(self, attempt: Attempt) -> None:
        """Messages are taken as this attempt's from now until the next one begins."""
        self._attempt = attempt
        self._monitor = AttemptMonitor(
            attempt, self._session, self._fleet, self._members, self._snapshots, self._interval
        )

    def _await_hosts(self) -> list[Host]:
        """The next attempt's hosts, or none if the run is told to stop while it lacks them."""
        cluster, members = self._config.cluster, self._members
        began, said = self._clock.monotonic(), None
        while True:
            self._monitor.refresh()
            waited, waiting = self._clock.monotonic() - began, members.supply.waiting
            hosts = members.choose(members.usable(), self._attempt.hosts)
            none_imminent = waiting or waited > IMMINENT_SECONDS
            if len(hosts) == cluster.hosts or (hosts and none_imminent):
                return hosts
            if none_imminent and (start := self._monitor.restore_point()) and start.from_leaving:
                self._rescue()
            if self._session.requests.wants_stop and none_imminent:
                return []
            if self._unstartable and members.supply.is_exhausted and not self._budget.has_started:
                raise ConfigError(f"{self._unstartable} The other nodes are too few.")
            if waiting and waiting != said:
                self._session.reporter.event("waiting", message=(said := waiting))
            if cluster.wait_timeout and waited > cluster.wait_timeout:
                raise RunFailed(f"No hosts within cluster.wait_timeout. {waiting or ''}".strip())
            self._monitor.wait_for(0.02 if waited < IMMINENT_SECONDS else REVIEW_SECONDS)

    def _stop_without_hosts(self) -> Outcome:
        """Stop with no worker to save anything. That loses nothing only if a drain has saved."""
        paused = self._attempt.outcomes.get(0)
        if paused is None or paused.step != self._session.progress.checkpoint:
            raise Interrupted
        return dataclasses.replace(paused, reason="stop")

    def _begin(self, hosts: list[Host], cause: str) -> Attempt:
        before, keepers = self._attempt, self._members.keepers
        start, replaced, self._replaced = self._choose_start(), self._replaced, None
        attempt = Attempt(before.number + 1, hosts, start, self._stalls, replaced)
        self._make_current(attempt)
        if before.hosts and len(hosts) != len(before.hosts):
            logger.info(f"Going on with {len(hosts)} of {self._config.cluster.hosts} hosts.")
            self._members.growth.resized(len(before.hosts), len(hosts), self._clock.monotonic())
        # A keeper's first heartbeat shows that it has started, and tells its process id.
        attempt.unheard = attempt.ranks.keys() - keepers.keys()
        port = self._config.cluster.coordinator_port
        self._fleet.tell(hosts[0].id, FindPort(attempt.number, port))
        self._await_keepers(attempt)
        self._session.reporter.event(
            "attempt",
            attempt=attempt.number,
            hosts=len(hosts),
            nodes=[host.address for host in hosts],
            keepers=[keepers[host.id].pid if host.id in keepers else None for host in hosts],
            cause=cause,
        )
        if attempt.port and not attempt.faults:
            self._assign(attempt, attempt.port)
        return attempt

    def _choose_start(self) -> RestorePoint | None:
        start = self._monitor.choose_start()
        if start is None and self._interval.share:  # Keepers that died may have been rescued.
            look_for_rescue(self._session)
        self._snapshots.begin(start)
        return start

    def _await_keepers(self, attempt: Attempt) -> None:
        """Hear from the attempt's keepers, and from the others that it would read a snapshot from.

        Those have usually given notice. If one has gone, the attempt starts from what is left.
        """
        while True:
            others = attempt.start.sources - attempt.ranks.keys() if attempt.start else set()
            attempt.unheard |= others & self._members.keepers.keys()
            self._monitor.wait_until(
                lambda: attempt.faults or (attempt.port and not attempt.unheard)
            )
            if attempt.faults or others <= self._members.keepers.keys():
                return
            attempt.start = self._choose_start()
            self._make_current(attempt)

    def _assign(self, attempt: Attempt, port: int) -> None:
        hosts, start, members = attempt.hosts, attempt.start, self._members
        known = members.keepers.keys() & (start.hosts if start else ())
        holders = start.holders if start else {}
        plan = AttemptPlan(
            attempt=attempt.number,
            world_size=len(hosts),
            coordinator=(hosts[0].address, port),
            is_restart=self._session.progress.has_trained,
            executables=dict(self._session.progress.executables),
            snapshot=start.snapshot if start else None,
            holders=holders,
            addresses={host_id: members.keepers[host_id].address for host_id in known},
            snapshot_interval=self._interval.steps
            if self._config.recovery.snapshot_budget
            else None,
            copied=start.copied if start else None,
            rescues=self._session.progress.rescue_folders,
            failed_step=self._failed_step,
        )
        shared = self._fleet.share(plan)
        environments = attempt_environments(hosts, self._config.cluster.megascale_port)
        for rank, environment in enumerate(environments):
            is_new = hosts[rank].node_id not in members.checked
            needs_relay = rank > 0 and self._config.recovery.keep_previous_state
            command = StartRank(rank, environment, is_new, needs_relay)
            self._fleet.tell(hosts[rank].id, shared, command)

    def _halt(self, attempt: Attempt) -> None:
        """Kill every worker, and wait for the keepers' reports."""
        salvage = self._plan_salvage(attempt)
        grace = CAUSE_SECONDS if attempt.lacks_cause else 0
        is_last = attempt.is_complete and attempt.outcomes[0].reason != "pause"
        stalled = {fault.rank for fault in attempt.faults if fault.kind == "stall"}
        for rank, host in enumerate(attempt.hosts):
            if rank not in attempt.halted:
                asked = salvage if salvage and rank not in salvage.absent else None
                self._fleet.tell(
                    host.id, Halt(attempt.number, grace, rank in stalled, asked, is_last)
                )
        self._monitor.wait_until(lambda: attempt.is_over)
        self._log_last_output(attempt)
        # A worker that is stuck in the kernel keeps the devices.
        stuck = [rank for rank, seen in attempt.halted.items() if seen and not seen.is_gone]
        self._members.release([attempt.hosts[rank].id for rank in stuck], exclude_node=True)

    def _log_last_output(self, attempt: Attempt) -> None:
        """Add to each rank's log what bypassed Python's streams, and how the attempt ended."""
        faults = {fault.rank: fault for fault in reversed(attempt.faults)}
        for rank, seen in attempt.halted.items():
            fault = faults.get(rank)
            keep = partial(
                self._session.logs.add, rank, is_fault=bool(fault and not fault.is_secondary)
            )
            if output := seen and seen.output.decode(errors="replace").strip():
                keep(f"--- Other output of attempt {attempt.number}\n{output}")
            if fault:
                detail = fault.detail or (seen.stacks if seen else "")
                is_repeated = output and output[-200:] in detail  # As it is after a crash.
                ending = f"--- Attempt {attempt.number} ended: {fault.cause}"
                keep(ending if is_repeated or not detail else f"{detail.rstrip()}\n{ending}")

    def _plan_salvage(self, attempt: Attempt) -> Salvage | None:
        """What to ask of the ranks that survive. For that, it must be known which those are."""
        keeps, has_snapshots = self._config.recovery.keep_previous_state, self._interval.share
        may_have_kept = attempt.has_stepped and (keeps or self._config.dataloader_val)
        if attempt.is_complete or not (has_snapshots and may_have_kept):
            return None
        # A lost host takes long to show, but nothing can start before it has.
        seconds = self._config.recovery.freeze_timeout + 2 if keeps else CAUSE_SECONDS
        self._monitor.wait_until(lambda: not attempt.lacks_cause, seconds)
        return Salvage(attempt.broken_ranks)

    def _rescue_before_failing(self, is_headless: bool) -> None:
        """The launch is failing, so have the hosts write their newest snapshot."""
        self._session.check_lease()
        if not self._attempt.is_over and self._attempt.restored is not None:
            self._halt(self._attempt)
        self._rescue(HEADLESS_SECONDS if is_headless else math.inf)

    def _rescue(self, seconds: float = math.inf) -> None:
        seconds = min(seconds, self._config.recovery.rescue_timeout)
        order_rescue(self._session, self._fleet, self._monitor, seconds)

    def _after_pause(self, attempt: Attempt, paused_at: float) -> str:
        step = attempt.outcomes[0].step
        if attempt.warned:
            self._session.incidents.open(
                paused_at,
                step,
                kind="preemption",
                rank=(rank := min(attempt.warned)),
                node=attempt.hosts[rank].address,
                step=step,
                cause="The node gave notice, so the run saved and left it.",
            )
        return attempt.pausing_for or "resize"

    def _recover(self, attempt: Attempt) -> str:
        """Record the attempt's first cause, and raise if the run should not go on."""
        session, fault = self._session, attempt.diagnose()
        host = attempt.hosts[fault.rank]
        if fault.kind in FINAL:
            raise (ConfigError if fault.kind == "invalid" else RunFailed)(fault.cause)
        furthest = attempt.steps_done(session.incidents.step) if attempt.restored is not None else 0
        fields = dataclasses.asdict(fault)
        worker = attempt.number, host.id
        session.incidents.open(fields.pop("time"), furthest, worker, node=host.address, **fields)
        is_new = fault.signature not in self._shown
        if fault.detail and fault.kind in (*IN_USER_CODE, "stall") and is_new:
            session.reporter.console.print(f"[rank {fault.rank}] {fault.detail}")
            self._shown.append(fault.signature)
        if fault.kind in IN_USER_CODE:
            self._failed_step = fault.step
        was_read = fault.kind == "corrupt_snapshot" and fault.rank not in attempt.ready
        if was_read and attempt.start:  # No holder has it right.
            self._snapshots.discard(attempt.start.snapshot)
        if fault.kind == "straggler":
            self._replaced = fault.rank
        self._stalls += fault.kind == "stall"
        decision = self._budget.judge(
            fault,
            None if attempt.is_widespread(fault) else host.node_id,
            can_do_without=self._members.can_do_without(host.node_id),
        )
        if decision.give_up:
            _give_up(fault, host, decision.give_up)
        if decision.exclude_node and fault.kind == "device_start" and not self._budget.has_started:
            self._unstartable = f"The devices of {host.address} do not start. {fault.cause}"
            if not self._fleet.can_exclude:
                raise ConfigError(self._unstartable)
        if decision.exclude_node and self._fleet.can_exclude:
            logger.warning(f"Excluding the node {host.address} ({host.node_id[:8]}).")
            sharing = {h.id for h in self._members.supply.ready if h.node_id == host.node_id}
            self._members.release(sorted({host.id, *sharing}), exclude_node=True)
        elif fault.kind == "straggler":
            self._members.release([host.id])
        return "recovery"


def _give_up(fault: Fault, host: Host, reason: str) -> NoReturn:
    phase = fault.phase or "start"
    where = f"rank {fault.rank} on {host.address}, in {phase} at step {fault.step or 0}"
    if fault.kind == "error":
        name = fault.cause.partition(":")[0]
        error = RunFailed(f"{reason}: {name} in {where}. Its traceback is in the log.")
    else:
        error = RunFailed(f"{reason}. The last fault: {fault.kind} of {where}. {fault.cause}")
    if fault.detail:
        error.add_note(fault.detail)
    raise error
