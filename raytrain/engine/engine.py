"""The engine: all that makes a training loop recoverable, for any tree of arrays.

    sampler = engine.track("sampler", Sampler(engine.rank))
    state = engine.restore(init, like)
    update = engine.jit(update, donate_argnums=0)
    with contextlib.suppress(Leaving):
        for batch in engine.steps(batches):
            engine.commit(state := update(state, batch))
    engine.finish()
    outcome = engine.close()

Every rank makes the same calls, in the same order.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from raytrain.config.root import Config
from raytrain.distributed.agreement import while_waiting
from raytrain.engine.backend import Backend
from raytrain.engine.ending import EarlyEnd
from raytrain.engine.executables import Executables, Jitted
from raytrain.engine.history import UnstoredHistory
from raytrain.engine.host_state import HostState
from raytrain.engine.log import loggable
from raytrain.engine.phases import Phases
from raytrain.engine.saves import Items, Observer, Saves
from raytrain.engine.snapshots import Snapshots
from raytrain.errors import StorageError
from raytrain.protocol import messages
from raytrain.protocol.link import Link
from raytrain.records.media import write_image
from raytrain.storage.location import Location

TIMINGS_SECONDS = 2.0
_Thing = TypeVar("_Thing")


class Leaving(BaseException):
    """Raised by `commit` on an order to stop or to pause. The step is being stored by then."""


class Engine:
    """Owns one rank's state: a tree of arrays, the step, and whatever is tracked on the host."""

    def __init__(
        self, config: Config, link: Link, mesh: Mesh, backend: Backend | None = None
    ) -> None:
        self.config, self.link, self.mesh, self.send = config, link, mesh, link.send
        self.rank, self.world_size = link.rank, link.world_size
        self.storage = Location(config.job.run_dir)
        self.step = 0
        """Steps committed."""
        self.state: Any = None
        self.source: messages.StateSource = "fresh"
        self.requests: Mapping[str, Mapping[str, Any]] = {}
        """The live requests that took effect at this step."""
        self.reason: Literal["finished", "stop", "pause"] = "finished"
        self._backend = backend = backend or Backend(config, link)
        self.gather = backend.gather
        self.phases = Phases(lambda phase: link.show_phase(phase, self.step), backend.clock)
        while_waiting.set(self.phases.waiting)
        self.host_state = HostState(link.rank, link.world_size, self.gather)
        self.early_end = EarlyEnd(link, self.phases, self.gather)
        self._origin: str | None = None
        self._has_begun, self._timings_due = False, 0.0
        self.snapshots: Snapshots | None = None
        """None before `begin`, and if the run takes none."""
        self._history: UnstoredHistory | None = None

    def track(self, name: str | None, thing: _Thing, *, per_rank: bool = True) -> _Thing:
        """Store `thing` with the arrays from now on, and have `restore` load it."""
        self.host_state.track(name, thing, per_rank)
        return thing

    def restore(
        self,
        init: Callable[[], Any],
        like: Any,
        items: Items | None = None,
        observer: Observer | None = None,
    ) -> Any:
        """The state from a snapshot, else from storage, else from `init()`.

        `like` has its structure, with a sharded `jax.ShapeDtypeStruct` for each array.
        """
        self._like, self._observer = like, observer or Observer()
        self.saves = Saves(self._backend, self.phases, items or Items(), self._observer)
        with self.phases.during("restore"):
            if self.link.snapshot_source:
                self.state, meta = self._backend.read_snapshot(like)
                self.source, self._origin = "snapshot", meta["origin"]
            else:
                self.state, start = self.saves.start(init, like)
                is_rescued = start.source and self.saves.last is None and self.saves.is_resumed
                self.source = "rescue" if is_rescued else "checkpoint" if start.source else "fresh"
                meta, self._origin = start.meta, start.origin
            self.step = meta.get("step", 0)
        self._save_may_be_lost = self.source in ("snapshot", "rescue")
        is_ours = self._save_may_be_lost and self.rank == 0
        self._restored_history = list(map(tuple, meta.get("history", []))) if is_ours else []
        if self.source == "snapshot" or self.saves.is_resumed:  # Another run's end is not ours.
            self.early_end.load_state_dict(meta)
        self.host_state.load(meta)
        return self.state

    def jit(self, function: Callable[..., Any], name: str | None = None, **options: Any) -> Jitted:
        """`jax.jit` under the mesh, with executables that are stored in the run folder.

        A `name` promises that, within a launch, it and the arguments' shapes decide the program.
        A restart then loads it without tracing.
        """
        return Jitted(jax.jit(function, **options), name, self._executables, self.phases)

    def begin(self) -> None:
        """Tell the driver that training goes on from here. `steps` does, if no one has."""
        if not self._has_begun:
            self._has_begun = True
            history = self._restored_history
            if taker := self._backend.snapshotter(self._like, self._describe):
                self.snapshots = Snapshots(self._backend, self.phases, taker, self._snapshot_meta)
                self.saves.snapshots = taker
            # The driver rewinds the history on this message, so nothing may be logged before it.
            self.link.gate.begin(self.step)
            self.send(messages.Ready(self.step, self.source, history))
            if self.snapshots and self.rank == 0:
                self._history = UnstoredHistory(history, self.link.store_history)

    def repeat_lost_save(self) -> None:
        """Save a restored snapshot's step if it is due, since the fault may have cut that save."""
        may_be_lost, self._save_may_be_lost = self._save_may_be_lost, False
        if may_be_lost and self._save_is_due():
            self.save()

    def steps(self, batches: Iterator[Any] | None = None) -> Iterator[Any]:
        """The next batch, or None, for each step up to `trainer.max_iter`."""
        self.begin()
        self.repeat_lost_save()
        last, batches = self.config.trainer.max_iter, batches or itertools.repeat(None)
        while last is None or self.step < last:
            batch = next(batches)
            self.phases.enter("step")
            yield batch

    def commit(
        self,
        state: Any,
        before_storing: Callable[[], None] | None = None,
        *,
        next_step_copies: bool = False,
        rests: bool = False,
    ) -> None:
        """End a step: count it, obey orders, and start the snapshot and the save that are due.

        An ordinary step does not wait for the devices. Raises `Leaving` on a stop or a pause.
        With `next_step_copies`, the client sees to `snapshots.is_deferred`. If the state `rests`
        for a while, as during a validation, the survivors of a fault can give it up.
        """
        self.state, self.step, self.requests = state, self.step + 1, {}
        if before_storing:
            before_storing()
        orders = self.link.gate.take(self.step)
        if self.step != self.config.trainer.max_iter:  # `finish` saves that one.
            stops = "stop" in orders.requests
            pauses = orders.pause and not stops
            is_wanted = "save" in orders.requests or stops or (pauses and not self.snapshots)
            saves = is_wanted or self._save_is_due()
            if snapshots := self.snapshots:
                snapshots.interval = orders.snapshot_interval or snapshots.interval
                if rests or self.config.recovery.keep_previous_state:
                    self._observer.before_storing()
                    snapshots.keep(self.step, self.state)
                else:
                    snapshots.let_go()
                if saves or pauses or snapshots.is_due(self.step):
                    self._observer.before_storing()
                    may_defer = next_step_copies and not (saves or pauses or rests)
                    snapshots.take(self.step, self.state, may_defer=may_defer)
            if saves:
                self.save()
            if stops or pauses:
                self.reason = "stop" if stops else "pause"
                raise Leaving
        self.requests = orders.requests
        self.saves.announce()
        if self._backend.clock.monotonic() >= self._timings_due:
            self._send_timings()

    def log(self, values: Mapping[str, Any]) -> None:
        """Record rank 0's numbers and text at this step. An image is recorded as a file's path."""
        if self.rank == 0:
            stored = {name: loggable(name, value) for name, value in values.items()}
            for name, value in stored.items():
                if isinstance(value, np.ndarray):
                    stored[name] = write_image(self.storage, self.step, name, value)
            self.send(messages.Metrics(self.step, stored))
            if self._history:
                self._history.records.append((self.step, stored))

    def show_progress(self, text: str | None = None) -> None:
        """From any thread: long work is getting on, so it is no stall. `text` is printed."""
        self.phases.renew()
        if text:
            self.send(messages.Printed(text, "INFO"))

    def save(self) -> None:
        """Start a checkpoint of this step. It returns once the arrays may be donated."""
        self._observer.before_storing()
        self.saves.save(self.step, self.state, self._meta)

    def save_and_wait(self) -> None:
        """Commit this step now, and tell the observer of the save only if `save` follows."""
        self._observer.before_storing()
        self.saves.secure(self.step, self.state, self._meta)

    def finish(self) -> None:
        """Save the last step if it is not saved, and wait for all that is being stored."""
        if self.reason == "finished" and self.saves.last != self.step:
            self.save()
        with self.phases.during("save"):
            if self.snapshots:
                self.snapshots.taker.wait()
            # Training goes on after a pause, so there a failed save counts as at any other step.
            with contextlib.suppress(*[StorageError] if self.reason == "pause" else []):
                self.saves.checkpointer.wait()
        self.saves.announce()

    def close(self, metrics: Mapping[str, Any] | None = None) -> messages.Outcome:
        """End the attempt, after `finish`."""
        self.saves.checkpointer.close()
        self._executables.close()
        if self._history:
            self._history.close()
        jax.block_until_ready(self.state)
        self._send_timings()
        return messages.Outcome(self.reason, self.step, dict(metrics or {}), self.early_end.reason)

    @functools.cached_property
    def _executables(self) -> Executables:
        return self._backend.executables(self.mesh)

    def _save_is_due(self) -> bool:
        every, step = self.config.checkpoint.save_iter, self.step
        return every is not None and step % every == 0 and step != self.config.trainer.max_iter

    def _describe(self) -> tuple[list[tuple[str, str]], dict[str, Any]]:
        return self.saves.describe(self._like)

    def _snapshot_meta(self) -> dict[str, Any]:
        return self._meta() | {
            "history": list(self._history.records.copy() if self._history else ())
        }

    def _meta(self) -> dict[str, Any]:
        """What is stored beside the arrays."""
        ours = {"origin": self._origin, **self.early_end.state_dict()}
        return {"step": self.step, **self.host_state.collect(), **ours}

    def _send_timings(self) -> None:
        self._timings_due = self._backend.clock.monotonic() + TIMINGS_SECONDS
        if self.rank == 0:
            self.send(messages.Timings(self.step, self.phases.seconds()))
