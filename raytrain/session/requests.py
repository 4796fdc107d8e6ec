"""What is wanted of a run: by signals, the clock, callbacks, and commands from other terminals."""

import threading
from collections.abc import Callable
from typing import Any

from raytrain.clock import Clock
from raytrain.protocol.commands import Orders


class Requests:
    """A run's open requests. They become orders, again and again until they are fulfilled."""

    def __init__(self, save_minutes: float | None, clock: Clock) -> None:
        self._clock = clock
        self.answers: list[tuple[str, bool, str]] = []
        """(id, ok, message) for the requests from other terminals that are dealt with."""
        self._period = save_minutes * 60 if save_minutes else None
        self._last_save = self._clock.monotonic()
        self._unordered: list[dict[str, Any]] = []
        self._ordered: list[tuple[dict[str, Any], int | None]] = []
        self._saving: int | None = None
        self._lock = threading.RLock()  # A signal handler may enter while its thread is inside.

    def add(self, kind: str, **options: Any) -> None:
        with self._lock:
            request = {"kind": kind, **options}
            if kind not in ("save", "stop", "profile", "finish"):
                self._answer(request, False, f"This version of raytrain cannot '{kind}'.")
            # Every rank's callback asks, some while the first one's request is being agreed.
            elif request not in self._unordered and (request, None) not in self._ordered:
                self._unordered.append(request)

    @property
    def wants_stop(self) -> bool:
        return any(request["kind"] == "stop" for request in self._open())

    def _open(self) -> list[dict[str, Any]]:
        with self._lock:
            return [*self._unordered, *(request for request, _ in self._ordered)]

    def take(self) -> Orders:
        """The orders to agree on now. Call `agreed` with their step."""
        with self._lock:
            if self._period and self._clock.monotonic() - self._last_save >= self._period:
                self._last_save = self._clock.monotonic()
                self.add("save")
            taken, self._unordered = self._unordered, []
            orders = {}
            for request in taken:
                # One at a time, for two that landed on one step would be taken for one.
                is_profiling = any(other["kind"] == "profile" for other, _ in self._ordered)
                if request["kind"] == "profile" and is_profiling:
                    self._unordered.append(request)
                    continue
                orders[request["kind"]] = {k: v for k, v in request.items() if k != "kind"}
                self._ordered.append((request, None))
            return Orders(orders)

    def agreed(self, step: int) -> None:
        with self._lock:
            self._ordered = [(request, at or step) for request, at in self._ordered]

    def saving(self, step: int) -> None:
        self._saving, self._last_save = step, self._clock.monotonic()

    def saved(self, step: int, error: str | None = None) -> None:
        """The save of `step` is over."""
        if self._saving == step:
            self._saving = None
        message = f"Saving step {step} failed: {error}" if error else f"Saved step {step}."
        self._settle(lambda r, at: r["kind"] == "save" and at and at <= step, not error, message)

    def done(self, id: str, ok: bool, message: str) -> None:
        self._settle(lambda request, _: request.get("id") == id, ok, message)

    def restarted(self, step: int) -> None:
        """A new attempt goes on from `step`. What the last one left undone is ordered again.

        A finish is not: it would come too early, and the redone steps will ask for it again.
        """
        with self._lock:
            self._unordered = [each for each in self._open() if each["kind"] != "finish"]
            self._ordered = []
            if self._saving is not None and self._saving < step:
                self.add("save")
            self._saving = None

    def end(self, ok: bool, message: str) -> None:
        """The run is over; `ok` if with a checkpoint of its last step."""
        with self._lock:
            for request in self._open():
                self._answer(request, ok and request["kind"] != "profile", message)
            self._unordered, self._ordered = [], []

    def _settle(self, is_settled: Callable[..., bool], ok: bool, message: str) -> None:
        with self._lock:
            for entry in [entry for entry in self._ordered if is_settled(*entry)]:
                self._ordered.remove(entry)
                self._answer(entry[0], ok, message)

    def _answer(self, request: dict[str, Any], ok: bool, message: str) -> None:
        if "id" in request:
            self.answers.append((request["id"], ok, message))
