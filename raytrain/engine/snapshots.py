"""When an engine takes a snapshot, and how: at once, during the next step, or on a fault."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax

from raytrain.engine.backend import Backend
from raytrain.engine.phases import Phases
from raytrain.snapshot.capture import Snapshotter
from raytrain.snapshot.memory import held_shares

Meta = dict[str, Any]


class _Step(NamedTuple):
    """A committed step, with the host state that goes with it."""

    number: int
    leaves: Sequence[jax.Array]
    meta: Meta
    spent: float = 0.0


class Snapshots:
    """One rank's snapshots. `meta()` gives the host state, and may wait for the other ranks."""

    def __init__(
        self, backend: Backend, phases: Phases, taker: Snapshotter, meta: Callable[[], Meta]
    ) -> None:
        self.taker, self.interval = taker, backend.link.snapshot_interval
        self._backend, self._link, self._phases, self._meta = backend, backend.link, phases, meta
        self._last: int | None = None
        self._deferred: _Step | None = None
        self._kept: _Step | None = None
        self._link.offer_salvage(self._salvage)

    def is_due(self, step: int) -> bool:
        """An attempt's first step has one, which replaces any copy that the last fault took."""
        return self._last is None or step - self._last >= self.interval

    def take(self, step: int, state: Any, *, may_defer: bool) -> None:
        """Copy the state now or, if it `may_defer`, have the next step do that."""
        with self._phases.during("snapshot"):
            began = self._backend.clock.monotonic()
            self.taker.wait()
            meta = self._meta()
            spent = self._backend.clock.monotonic() - began
            if may_defer and self._last is not None:
                self._deferred = _Step(step, (), meta, spent)
            else:
                self.taker.take(step, jax.tree.leaves(state), meta, spent)
        self._last = step

    def take_unless_taken(self, step: int, state: Any) -> None:
        if self._last != step:
            self.take(step, state, may_defer=False)

    @property
    def is_deferred(self) -> bool:
        """Whether the next step must pass its input to `finish_deferred`."""
        return self._deferred is not None

    def finish_deferred(self, leaves: Sequence[jax.Array], *, are_on_host: bool) -> None:
        assert self._deferred
        (step, _, meta, spent), self._deferred = self._deferred, None
        with self._phases.during("snapshot"):
            take = self.taker.take_in_background if are_on_host else self.taker.take
            take(step, leaves, meta, spent)

    def keep(self, step: int, state: Any) -> None:
        """Hold on to a step, which can be salvaged after a fault unless it has been donated."""
        with self._phases.during("snapshot"):
            meta = self._meta()
            # Every rank gets rank 0's host state back, and rank 0 may be the one that dies.
            meta = self._backend.gather(None if self._link.rank else meta)[0]
        self._kept = _Step(step, jax.tree.leaves(state), meta)

    def let_go(self) -> None:
        self._kept = None

    def _salvage(self, absent: Collection[int]) -> None:
        if kept := self._kept:
            room = self._link.snapshot_room - held_shares(self._link.world_size) * self.taker.share
            self.taker.salvage(kept.number, kept.leaves, kept.meta, absent, room)
