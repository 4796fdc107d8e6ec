"""Lets ranks share small values and outcomes, through JAX's coordination service and no device.

Every round ends the same way on all ranks: with rank 0's result, or with the same exception.
"""

import collections
import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import jax

from raytrain.distributed.deadline import Deadline
from raytrain.errors import ConfigError, StorageError
from raytrain.jax_internals import coordination_client
from raytrain.run.checkpoints import Damaged
from raytrain.storage import outages

GRACE_SECONDS = 15.0
"""How much longer than its own deadline a rank waits to hear that another has missed it."""

# When ranks fail in different ways the earliest of these wins: damage is only believed when
# nobody had trouble with storage.
_ERRORS = {error.__name__: error for error in (ConfigError, StorageError, Damaged)}
_serials: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)

while_waiting: ContextVar[Callable[[], AbstractContextManager[None]]] = ContextVar(
    "while_waiting", default=nullcontext
)
"""Surrounds this thread's waits for other ranks. The training thread sets it to `Phases.waiting`,
so that the watchdog blames the rank that is late."""


class Agreement:
    """A series of rounds among all ranks, which make the same calls in the same order.

    One thread uses it at a time. Of one `topic`, ranks make their agreements in the same order,
    and each ends the one before. Different topics may run side by side.
    """

    def __init__(self, rank: int = 0, size: int | None = None, topic: str = "checkpoint") -> None:
        self.rank = rank
        self.size = jax.process_count() if size is None else size
        serial = next(_serials[topic]) if self.size > 1 else 0
        self.name = f"raytrain-{topic}/{serial}"
        self._rounds = itertools.count()
        self._used = [f"raytrain-{topic}/{serial - 1}"] if serial else []
        """Keys to delete once every rank has been heard from again."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank. It has no time limit: the watchdog ends a long wait."""
        outcome = json.dumps({"value": value})
        if self.size == 1:
            return [json.loads(outcome)["value"]]
        return self._collect(outcome, list, Deadline(math.inf, "Gathering"))

    def ask_leader(self, work: Callable[[], Any], deadline: Deadline) -> Any:
        """Run `work` on rank 0, and return its result, which must suit JSON, everywhere."""
        if self.size == 1:
            return deadline.run(work)
        return self._announce(self._next_key(), lambda: deadline.run(work), deadline)

    def combine(
        self, work: Callable[[], Any], merge: Callable[[list[Any]], Any], deadline: Deadline
    ) -> Any:
        """Run `work` on every rank and, if all succeed, `merge` their results on rank 0."""
        if self.size == 1:
            return deadline.run(lambda: merge([work()]))
        try:
            outcome = json.dumps({"value": deadline.run(work), "left": deadline.left})
        except Exception as error:
            outcome = _failure(error, f"Rank {self.rank}: ")
        return self._collect(outcome, lambda all_: deadline.run(lambda: merge(all_)), deadline)

    def _next_key(self) -> str:
        key = f"{self.name}/{next(self._rounds)}"
        if self.rank == 0:
            self._used.append(key)
        return key

    def _collect(self, outcome: str, merge: Callable[[list[Any]], Any], deadline: Deadline) -> Any:
        """Send this rank's outcome to rank 0, and return what `merge` makes of all of them."""
        key, client = self._next_key(), coordination_client()
        client.key_value_set(f"{key}/{self.rank}", outcome)

        def on_leader() -> Any:
            outcomes = [self._hear(f"{key}/{rank}", rank, deadline) for rank in range(self.size)]
            while len(self._used) > 1:
                client.key_value_delete(self._used.pop(0))
            return merge(_unwrap(outcomes))

        return self._announce(key, on_leader, deadline)

    def _announce(self, key: str, work: Callable[[], Any], deadline: Deadline) -> Any:
        """Run `work` on rank 0, and return its result or raise its error on every rank."""
        if self.rank:
            return _unwrap([self._hear(f"{key}/result", 0, deadline)])[0]
        try:
            value = work()
            outcome = json.dumps({"value": value, "left": deadline.left})
        except Exception as error:
            coordination_client().key_value_set(f"{key}/result", _failure(error, ""))
            raise
        coordination_client().key_value_set(f"{key}/result", outcome)
        return value

    def _hear(self, key: str, rank: int, deadline: Deadline) -> dict[str, Any]:
        """Wait for the outcome that `rank` publishes under `key`."""
        # The other rank's deadline stands still while it waits for storage.
        allowed = deadline.left + outages.timeout()
        seconds = min(allowed, 1e6) + GRACE_SECONDS * (2 if self.rank else 1)
        try:
            with while_waiting.get()():
                text = coordination_client().blocking_key_value_get(key, int(seconds * 1e3))
            outcome = json.loads(text)
            deadline.extend_to(outcome.get("left", 0))
            return outcome
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            raise StorageError(f"Rank {rank} did not answer within checkpoint.timeout.") from None


def _failure(error: Exception, prefix: str) -> str:
    for name, kind in _ERRORS.items():
        if isinstance(error, kind):
            return json.dumps({"error": name, "message": f"{prefix}{error}"})
    return json.dumps({"error": "StorageError", "message": f"{prefix}{error!r}"})


def _unwrap(outcomes: list[dict[str, Any]]) -> list[Any]:
    """The ranks' values. If any failed, raises the error that comes first in `_ERRORS`."""
    for name, kind in _ERRORS.items():
        for outcome in outcomes:
            if outcome.get("error") == name:
                raise kind(outcome["message"])
    return [outcome["value"] for outcome in outcomes]
