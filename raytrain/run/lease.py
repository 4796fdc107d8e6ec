"""The lease: a lock in storage that gives each run one writer.

The holder is whoever created the highest-numbered file in `lease/`. Creating a file is atomic, so
of several launches that find the same dead holder, one wins. The holder rewrites its file every few
seconds, and a holder elsewhere is dead once that stops: no two clocks have to agree.

An outage stops the rewriting too. So a holder that has been silent writes and then looks for a
successor, while a successor creates its file and then looks at the holder's: one sees the other.

A launch that ends marks its file as released, and leaves it. So a holder whose own file is damaged
or deleted can tell whether another launch has held the run since, and renews it if none has.
"""

import contextlib
import json
import math
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, Literal

from loguru import logger

from raytrain.errors import ConfigError, StorageError, StorageFull, StorageUnavailable
from raytrain.run.holder import describe_holder, is_suspended, runs_here, this_process
from raytrain.storage import outages
from raytrain.storage.location import Location

BEAT_SECONDS = 3.0
EXPIRY_SECONDS = 20.0
CLOCK_ERROR_SECONDS = 3600.0
"""The most by which a command allows for its clock to differ from the holder's."""

_RETRY_DELAYS = (0.1, 0.3, 1.0, 3.0)
_CLAIMS = 10
"""How often to try for the lease. A try fails if another launch wins it and ends meanwhile."""
_FIELDS = {"id", "user", "host", "pid", "machine", "born", "since", "time"}
_LAUNCH = ("machine", "pid", "born", "run_folder")
"""The fields that one launch has in common in all its leases."""
_Entry = tuple[int, dict[str, Any] | None]
"""A lease's number and its holder's record."""


def _numbers(folder: Location) -> list[int]:
    stems = (name.removesuffix(".json") for name in folder.list())
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _read(folder: Location, number: int) -> dict[str, Any] | None:
    """A lease's record: empty if it is damaged, and None if it is missing."""
    try:
        record = (folder / f"{number}.json").read_json()
    except FileNotFoundError:
        return None
    except ValueError:
        return {}
    return record if isinstance(record, dict) and record.keys() >= _FIELDS else {}


def _newest(folder: Location) -> _Entry:
    """The highest lease number, and its holder unless it has released the lease."""
    number = max(_numbers(folder), default=0)
    holder = _read(folder, number) if number else None
    return number, None if holder and holder.get("released") else holder


def _next_change(folder: Location, seen: _Entry, seconds: float) -> _Entry | None:
    """What `_newest` gives once it differs from `seen`; None if it stays the same for `seconds`."""
    pause = BEAT_SECONDS / 6
    # Only the pauses count: while storage does not answer us, it may not answer the holder.
    for _ in range(math.ceil(seconds / pause)):
        time.sleep(pause)
        if (latest := _newest(folder)) != seen:
            return latest
    return None


def live_holder(run: Location) -> dict[str, Any] | None:
    """Who is writing the run: `user`, `host`, `pid` and `since`.

    If the last heartbeat from another machine does not look recent, either clock may be wrong. So
    this then waits for the next one, for up to half of `EXPIRY_SECONDS`.
    """
    number, holder = _newest(run / "lease")
    if not holder:
        return None
    if (alive := runs_here(holder)) is not None:
        return holder if alive else None
    age = time.time() - holder.get("time", 0)
    if -BEAT_SECONDS < age < EXPIRY_SECONDS:
        return holder
    if age > CLOCK_ERROR_SECONDS:
        return None
    change = _next_change(run / "lease", (number, holder), EXPIRY_SECONDS / 2)
    return (change[1] or None) if change else None


class Lease:
    """The right to write a folder.

    `last_writer()` gives the highest lease number that has left a trace outside `lease/`. It is
    the only evidence of other launches once that subfolder has been deleted. `run_folder` is where
    the launch takes requests, if not in `run` itself.
    """

    def __init__(
        self,
        run: Location,
        last_writer: Callable[[], int] = lambda: 0,
        run_folder: Location | None = None,
    ) -> None:
        self.run, self._run_folder = run, run_folder or run
        self.number = 0
        self.lost = False
        """Whether another launch took over from this one."""
        self.replaced: dict[str, Any] | None = None
        """The holder before this one, if it is only presumed dead and so may still wake."""
        self.repairs = 0
        """How often the lease was found damaged or deleted, and was renewed."""
        self._folder, self._last_writer = run / "lease", last_writer
        self.holder: dict[str, Any] = {}
        """This launch, as `live_holder` describes it."""
        self._predecessor: str | None = None
        self.held = False
        """False once another launch has taken over."""
        self._confirmed = 0.0
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def confirm(self, seconds: float = 0.0) -> bool:
        """Like `held`, for use before a write: if this process could be taken for dead within
        `seconds`, it asks storage. Raises `StorageError` if it cannot."""
        if self.held and self._is_stale(seconds):
            # On a full disk no other launch can claim the lease either, and deleting must work.
            with contextlib.suppress(StorageFull):
                self._keep_trying(self._renew)
        return self.held

    def acquire(self, replacing: dict[str, Any] | None = None) -> None:
        """Take the lease. `replacing` has lost another of its leases, so is not waited for."""
        try:
            if not any(self._claim(*self._wait_until_free(replacing)) for _ in range(_CLAIMS)):
                raise ConfigError(
                    f"Cannot take the lease of {self.run}: a file written to {self._folder} is "
                    "not listed there afterwards. Check the path, or choose another job.root."
                )
        except StorageError as error:
            raise ConfigError(str(error)) from None
        self.held, self.lost = True, False
        self._released.clear()
        threading.Thread(target=self._beat, name="lease", daemon=True).start()

    def release(self, *, without_trace: bool = False) -> None:
        """Release the lease. `without_trace` leaves the folder as the launch found it."""

        def let_go() -> None:
            with self._renewing:
                if self._inspect() == "lost":
                    return
                if without_trace and self.replaced is None:
                    self._file(self.number).delete()
                else:
                    self._file(self.number).write_json(self.holder | {"released": True})
                    self._delete_below(self.number)

        if self.let_expire():
            with contextlib.suppress(StorageError):  # Then it expires by itself.
                self._keep_trying(let_go)

    def let_expire(self) -> bool:
        """Stop renewing the lease, without a request to storage. Returns whether it was held."""
        self._released.set()
        held, self.held = self.held, False
        return held

    def _keep_trying(self, change: Callable[[], None]) -> None:
        """Retry `change`, which must check the holder each time: an outage may change it."""
        outages.retry(change, f"update {self._folder}", delays=_RETRY_DELAYS)

    def _is_stale(self, within: float = 0.0) -> bool:
        """Whether another launch could take this one for dead in the next `within` seconds."""
        return time.time() + within - self._confirmed > EXPIRY_SECONDS / 2

    def _wait_until_free(self, replacing: dict[str, Any] | None) -> _Entry:
        """The last holder's number, and its record if it is only presumed dead."""
        written = self._last_writer()  # First, or a launch that begins now would seem deleted.
        number, holder = seen = _newest(self._folder)
        if written > number:  # That lease was deleted. If its holder lives, it will renew it.
            number, holder = written, {}
        if holder is None or (alive := runs_here(holder)) is False:
            return number, None
        if replacing and all(holder.get(key) == replacing.get(key) for key in _LAUNCH):
            return number, holder
        if not alive:
            who = describe_holder(holder)
            logger.info(f"Checking whether {who} still runs {self.run}")
            # By its own clock it may have been silent for a while. Trust that only so far.
            silent = time.time() - holder.get("time", 0)
            patience = max(EXPIRY_SECONDS - max(silent, 0), EXPIRY_SECONDS / 2)
            if (change := _next_change(self._folder, seen, patience)) is None:
                logger.warning(f"Taking over {self.run}: {who} has gone silent")
                return number, holder
            if change[1] is None:
                return self._wait_until_free(replacing)
            holder = change[1]
        advice = f"end that launch first: raytrain stop {holder.get('run_folder', self.run)}"
        if alive and is_suspended(pid := holder["pid"]):  # It may hold this machine's devices.
            advice = (
                f"resume that suspended process (kill -CONT {pid}) or end it (kill -KILL {pid})"
            )
        raise ConfigError(
            f"{self.run} is being written by {describe_holder(holder)}. "
            f"Choose another job.name, or {advice}"
        )

    def _claim(self, last: int, silent_holder: dict[str, Any] | None) -> bool:
        """Try to create the lease after number `last`. False if another launch has it."""
        self.number, self._confirmed = last + 1, time.time()
        self.holder = {
            "id": uuid.uuid4().hex,
            **this_process(),
            "since": self._confirmed,
            "time": self._confirmed,
            "run_folder": str(self._run_folder),
        }
        if not self._file(self.number).create(json.dumps(self.holder).encode()):
            return False
        before = _read(self._folder, last)
        self.replaced, self._predecessor = silent_holder, (before or {}).get("id")
        if silent_holder is not None and before not in (silent_holder, None):
            self._file(self.number).delete()  # It has just come back, and may not have seen us.
            return False
        if self._inspect() != "held":
            return False
        self._delete_below(last)
        return True

    def _file(self, number: int) -> Location:
        return self._folder / f"{number}.json"

    def _delete_below(self, number: int) -> None:
        for older in _numbers(self._folder):
            if older < number:
                self._file(older).delete()

    def _inspect(self) -> Literal["held", "damaged", "deleted", "lost"]:
        """What storage says of this lease."""
        numbers = _numbers(self._folder)
        if max(numbers, default=0) > self.number:
            return "lost"
        own = _read(self._folder, self.number) if self.number in numbers else None
        if own:
            return "held" if own["id"] == self.holder["id"] else "lost"
        # A launch that found the whole run folder deleted has begun again at number 1.
        others = filter(None, (_read(self._folder, n) for n in numbers if n != self.number))
        if any(other["id"] != self._predecessor for other in others):
            return "lost"
        if self._last_writer() > self.number:
            return "lost"
        return "deleted" if own is None else "damaged"

    def _renew(self) -> None:
        with self._renewing:
            if not self.held:
                return
            now = time.time()
            found = state = self._inspect()
            if found != "lost":
                file, data = self._file(self.number), json.dumps(self.holder | {"time": now})
                (file.create if found == "deleted" else file.write_bytes)(data.encode())
                if found != "held" or self._is_stale():
                    state = self._inspect()
            if state == "lost":
                self.held, self.lost = False, True
                logger.error(f"This launch no longer holds {self.run}: another has taken over")
                return
            if state == "held":
                self._confirmed = now
            if state != "held" or self._is_stale():
                raise StorageUnavailable(f"Renewing {self._folder} did not take effect in time.")
            if found != "held":
                self.repairs += 1
                logger.warning(
                    f"The lease in {self._folder} was {found}. No other launch has held it, so "
                    "this one renewed it and goes on."
                )

    def _beat(self) -> None:
        while self.held and not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(StorageError):  # Only a successor ends the lease.
                self._keep_trying(self._renew)
