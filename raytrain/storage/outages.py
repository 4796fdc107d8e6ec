"""Retries storage operations and, during a launch, waits for storage that is down.

Every request to storage goes through `retry`. By itself that tries a few times and gives up, so
commands such as `raytrain status` fail promptly. A launch turns on an `OutagePolicy` in the driver
and in each worker, under which `retry` keeps trying for `recovery.storage_timeout`.
"""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from raytrain.errors import CredentialsNotFound, StorageTimeout, StorageUnavailable
from raytrain.redaction import without_secrets

T = TypeVar("T")

PAUSE_SECONDS = 5.0
"""Seconds between tries, once the quick ones have failed."""
NOTICE_SECONDS = 5.0
"""An operation that is still unfinished after this long counts as waiting for storage."""
CHECK_SECONDS = 1.0
"""Seconds between checks for such operations."""
LAST_TRY_SECONDS = 300.0
"""An operation that outlasts the timeout by this much is hung, and is left to the watchdog."""

_policies: list["OutagePolicy"] = []


class _ThreadState(threading.local):
    in_retry = False
    may_wait = True


_thread = _ThreadState()


@dataclass(eq=False)
class _Operation:
    """A storage operation that is under way."""

    reason: str
    """What to tell the user if it is slow."""
    began: float | None
    """When it started or, for a long transfer, when it first failed."""


class OutagePolicy:
    """A context in which every thread of this process waits for storage that is down.

    While any operation is waiting, `report(reason)` is called every `CHECK_SECONDS` on a background
    thread, and then once with None.
    """

    def __init__(self, timeout: float, report: Callable[[str | None], None]) -> None:
        self.timeout = timeout
        self.seconds_waited = 0.0
        self._report = report
        self._operations: set[_Operation] = set()
        self._given_up, self._closed = threading.Event(), threading.Event()
        self._monitor = threading.Thread(target=self._watch, name="storage-waits", daemon=True)

    def __enter__(self) -> "OutagePolicy":
        _policies.append(self)
        self._monitor.start()
        return self

    def __exit__(self, *exception: object) -> None:
        _policies.remove(self)
        self.give_up()
        self._closed.set()
        self._monitor.join()

    def give_up(self) -> None:
        """End the waits that are under way, and start no more."""
        self._given_up.set()

    def _run(self, attempt: Callable[[], T], operation: _Operation, delays: Sequence[float]) -> T:
        pauses, first_failure = iter(delays), None
        self._operations.add(operation)
        try:
            while True:
                try:
                    return _try_once(attempt)
                except StorageUnavailable as error:
                    now = time.monotonic()
                    first_failure = first_failure or now
                    operation.reason, operation.began = str(error), operation.began or now
                    if (pause := next(pauses, None)) is not None:
                        time.sleep(_jittered(pause))
                    elif now - first_failure >= self.timeout:
                        raise StorageTimeout(
                            "Storage did not come back within recovery.storage_timeout "
                            f"({self.timeout:g} s). {error}"
                        ) from None
                    elif self._given_up.wait(_jittered(PAUSE_SECONDS)):
                        raise
        finally:
            self._operations.discard(operation)

    def _watch(self) -> None:
        reason, before = None, time.monotonic()
        while not self._closed.wait(CHECK_SECONDS):
            now = time.monotonic()
            earlier, reason = reason, self._longest_wait(now)
            if reason:
                self.seconds_waited += now - before
            if reason or earlier:
                self._report(reason)
            before = now
        if reason:
            self._report(None)

    def _longest_wait(self, now: float) -> str | None:
        """The reason of the operation that has waited longest, or None if none is waiting."""
        ages = [(now - op.began, op.reason) for op in self._operations.copy() if op.began]
        waits = [w for w in ages if NOTICE_SECONDS <= w[0] < self.timeout + LAST_TRY_SECONDS]
        return without_secrets(max(waits)[1]) if waits else None


def retry(attempt: Callable[[], T], task: str | None, *, delays: Sequence[float] = ()) -> T:
    """The result of `attempt`, which is called again when it raises `StorageUnavailable`.

    `task`, such as "read s3://bucket/file", names it if it is slow; None is for a transfer that may
    rightly take long. `delays` are the seconds between the quick tries that every caller gets.
    Operations inside `attempt` are tried once, so that it starts again from its beginning.
    """
    if _thread.in_retry:
        return attempt()
    if _thread.may_wait and (policy := _current_policy()):
        began = time.monotonic() if task else None
        operation = _Operation(f"No answer yet to a request to {task}", began)
        return policy._run(attempt, operation, delays)
    for number, delay in enumerate(delays):
        try:
            return _try_once(attempt)
        except StorageUnavailable as error:
            if number and isinstance(error, CredentialsNotFound):
                raise  # Most often the user has none, and each lookup takes seconds.
        time.sleep(_jittered(delay))
    return _try_once(attempt)


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """A context in which this thread makes only the quick tries, for work that can be left out."""
    before, _thread.may_wait = _thread.may_wait, False
    try:
        yield
    finally:
        _thread.may_wait = before


def clock() -> float:
    """A monotonic clock for deadlines, which stands still while this process waits for storage."""
    policy = _current_policy()
    return time.monotonic() - (policy.seconds_waited if policy else 0.0)


def timeout() -> float:
    """The seconds for which this process waits for storage: 0 outside a launch."""
    policy = _current_policy()
    return policy.timeout if policy else 0.0


def _current_policy() -> OutagePolicy | None:
    return next(reversed(_policies), None)


def _try_once(attempt: Callable[[], T]) -> T:
    _thread.in_retry = True
    try:
        return attempt()
    finally:
        _thread.in_retry = False


def _jittered(seconds: float) -> float:
    # Not the global generator: jobs seed it alike on every rank, and their data may draw from it.
    return seconds * random.SystemRandom().uniform(0.75, 1.25)
