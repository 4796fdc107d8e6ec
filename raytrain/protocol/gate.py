"""Makes orders take effect at the same step on every rank, at no cost to other steps.

The driver asks each rank to `hold`: to name the next step boundary that it has not passed, and to
wait there. The highest answer is a boundary that no rank has passed, and the driver `decide`s that
the orders apply at it. Ranks wait for the driver only during that one round trip.

An order to finish applies after a step's hooks, and not at its boundary. It is agreed the same way.
"""

import threading
from collections.abc import Mapping
from typing import Any

from raytrain.protocol.commands import Orders

_NO_ORDERS = Orders()


class Gate:
    """One rank's side of the agreement. The training thread calls `take`; another the rest."""

    def __init__(self, changed: threading.Condition | None = None) -> None:
        self.next_finish = 0
        """The first step that this rank can still finish with. It stands still during a hold."""
        self._finish: Mapping[str, Any] | None = None
        self._next = 0
        self._held = False
        self._due: dict[int, Orders] = {}
        self._changed = changed or threading.Condition()

    def begin(self, step: int) -> None:
        """Training goes on from `step`."""
        self._next, self.next_finish = step + 1, step

    def hold(self) -> int:
        with self._changed:
            self._held = True
            return self._next

    def decide(self, step: int, orders: Orders) -> None:
        with self._changed:
            self._due[step] = self._due.get(step, _NO_ORDERS) | orders
            self._finish = self._finish or orders.requests.get("finish")
            self._held = False
            self._changed.notify_all()

    def take(self, step: int) -> Orders:
        """Pass the boundary after `step`, and get what is to be done there."""
        with self._changed:
            while self._held:
                self._changed.wait()
            self._next = step + 1
            return self._due.pop(step, _NO_ORDERS)

    def await_finish(self) -> None:
        """Wait until the driver has named the step to finish with."""
        with self._changed:
            while self._finish is None:
                self._changed.wait()

    def take_finish(self, step: int) -> str | None:
        """Pass the end of `step`'s hooks. Returns the reason, if the run is to finish there."""
        with self._changed:
            while self._held:
                self._changed.wait()
            self.next_finish = step + 1
            is_due = self._finish is not None and self._finish["step"] <= step
            return self._finish["reason"] if self._finish and is_due else None
