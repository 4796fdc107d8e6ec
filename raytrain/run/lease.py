"""One writer for each run.

The holder is whoever created the highest-numbered file in `lease/`. Creating a file is atomic, so
of several launches that find the same dead holder, one wins. The holder rewrites its file every few
seconds, and a holder elsewhere is dead once that stops: no two clocks have to agree.

An outage stops the rewriting too. So a holder that has been silent writes and then looks for a
successor, while a successor creates its file and then looks at the holder's: one sees the other.
"""

import contextlib
import getpass
import json
import math
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from loguru import logger

from raytrain.errors import ConfigError, StorageError, StorageUnavailable
from raytrain.run import outages
from raytrain.run.records import read_object
from raytrain.run.storage import Location

BEAT_SECONDS = 3.0
EXPIRY_SECONDS = 20.0
CLOCK_ERROR_SECONDS = 3600.0
"""The most by which a command allows for its clock to differ from the holder's."""

_RETRY_DELAYS = (0.1, 0.3, 1.0, 3.0)


def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


def _born(process: psutil.Process) -> float:
    """Seconds after boot, which setting the clock does not change."""
    return process.create_time() - psutil.boot_time()


def _runs_here(holder: dict[str, Any]) -> bool | None:
    """Whether the holder's process exists; None if it is on another machine."""
    if holder.get("machine") != _machine():
        return None
    try:
        process = psutil.Process(holder["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and abs(_born(process) - holder["born"]) < 2
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def _numbers(folder: Location) -> list[int]:
    stems = (name.removesuffix(".json") for name in folder.list())
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _newest(folder: Location) -> tuple[int, dict[str, Any] | None]:
    """The highest number, and its holder unless that has just let go."""
    number = max(_numbers(folder), default=0)
    try:
        holder = (folder / f"{number}.json").read_json() if number else None
    except FileNotFoundError:
        return number, None
    except ValueError:
        return number, {}
    return number, holder if holder is None or isinstance(holder, dict) else {}


def _next_change(
    folder: Location, seen: tuple[int, dict[str, Any] | None], seconds: float
) -> tuple[int, dict[str, Any] | None] | None:
    """What `_newest` gives once it differs from `seen`; None if it stays the same for `seconds`."""
    pause = BEAT_SECONDS / 6
    # Only the pauses count: while storage does not answer us, it may not answer the holder.
    for _ in range(math.ceil(seconds / pause)):
        time.sleep(pause)
        if (latest := _newest(folder)) != seen:
            return latest
    return None


def holder_runs_here(holder: dict[str, Any]) -> bool:
    """Whether the holder is a live process on this machine."""
    return bool(_runs_here(holder))


def live_holder(run: Location) -> dict[str, Any] | None:
    """Who is writing the run: `user`, `host`, `pid` and `since`.

    If the last heartbeat from another machine does not look recent, either clock may be wrong. So
    this then waits for the next one, for up to half of `EXPIRY_SECONDS`.
    """
    number, holder = _newest(run / "lease")
    if not holder:
        return None
    if (alive := _runs_here(holder)) is not None:
        return holder if alive else None
    age = time.time() - holder.get("time", 0)
    if -BEAT_SECONDS < age < EXPIRY_SECONDS:
        return holder
    if age > CLOCK_ERROR_SECONDS:
        return None
    change = _next_change(run / "lease", (number, holder), EXPIRY_SECONDS / 2)
    return (change[1] or None) if change else None


class Lease:
    """The right to write a run folder."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self._folder = run / "lease"
        self._record: dict[str, Any] = {}
        self._number = 0
        self._held = False
        self.lost = False
        """Whether another launch took over from this one."""
        self._confirmed = 0.0
        self._renewing = threading.Lock()
        self._released = threading.Event()

    @property
    def held(self) -> bool:
        """False once another launch has taken over."""
        return self._held

    @property
    def holder(self) -> dict[str, Any]:
        """This launch, as `live_holder` describes it."""
        return self._record

    def confirm(self) -> bool:
        """Like `held`, for use before a commit or deletion: if this process has been silent long
        enough to be taken for dead, it asks storage. Raises `StorageError` if it cannot."""
        if self._held and self._is_stale():
            self._keep_trying(self._renew)
        return self._held

    def acquire(self) -> None:
        try:
            while not self._claim(*self._wait_until_free()):
                pass
        except StorageError as error:
            raise ConfigError(str(error)) from None
        self._held, self.lost = True, False
        self._released.clear()
        threading.Thread(target=self._beat, name="lease", daemon=True).start()

    def release(self) -> None:
        def remove() -> None:
            with self._renewing:
                if self._still_ours():
                    self._folder.delete()

        if self.let_expire():
            with contextlib.suppress(StorageError):  # Then it expires by itself.
                self._keep_trying(remove)

    def let_expire(self) -> bool:
        """Stop renewing the lease, without a request to storage. Returns whether it was held."""
        self._released.set()
        held, self._held = self._held, False
        return held

    def _keep_trying(self, change: Callable[[], None]) -> None:
        """Each try starts by checking the holder again, who may have changed during an outage."""
        outages.retry(change, f"update {self._folder}", delays=_RETRY_DELAYS)

    def _is_stale(self) -> bool:
        return time.time() - self._confirmed > EXPIRY_SECONDS / 2

    def _wait_until_free(self) -> tuple[int, dict[str, Any] | None]:
        """The last holder's number, and its record if it is only presumed dead."""
        number, holder = _newest(self._folder)
        if holder is None or (alive := _runs_here(holder)) is False:
            return number, None
        if not alive:
            logger.info(f"Checking whether {_describe(holder)} still runs {self._run}")
            # By its own clock it may have been silent for a while. Trust that only so far.
            silent = time.time() - holder.get("time", 0)
            patience = max(EXPIRY_SECONDS - max(silent, 0), EXPIRY_SECONDS / 2)
            if (change := _next_change(self._folder, (number, holder), patience)) is None:
                logger.warning(f"Taking over {self._run}: {_describe(holder)} has gone silent")
                return number, holder
            if (holder := change[1]) is None:
                return change[0], None
        raise ConfigError(
            f"{self._run} is being written by {_describe(holder)}. Choose another job.name, or "
            f"end that launch first: raytrain stop {self._run}"
        )

    def _claim(self, last: int, silent_holder: dict[str, Any] | None) -> bool:
        number = last + 1
        try:
            user = getpass.getuser()
        except (KeyError, OSError):
            user = f"uid {os.getuid()}"
        self._number, self._confirmed = number, time.time()
        self._record = {
            "id": uuid.uuid4().hex,
            "user": user,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "machine": _machine(),
            "born": _born(psutil.Process()),
            "since": self._confirmed,
            "time": self._confirmed,
        }
        if not self._file(number).create(json.dumps(self._record).encode()):
            return False
        if silent_holder and read_object(self._file(last)) not in (silent_holder, None):
            self._file(number).delete()  # It has just come back, and may not have seen us.
            return False
        if not self._still_ours():
            return False
        for older in _numbers(self._folder):
            if older < number:
                self._file(older).delete()
        return True

    def _file(self, number: int) -> Location:
        return self._folder / f"{number}.json"

    def _still_ours(self) -> bool:
        holder = _newest(self._folder)[1]
        return holder is not None and holder.get("id") == self._record["id"]

    def _renew(self) -> None:
        with self._renewing:
            if not self._held:
                return
            now = time.time()
            if ours := self._still_ours():
                self._file(self._number).write_json(self._record | {"time": now})
                ours = not self._is_stale() or self._still_ours()
            if not ours:
                self._held, self.lost = False, True
                logger.error(f"This launch no longer holds {self._run}: another has taken over")
                return
            self._confirmed = now
            if self._is_stale():
                raise StorageUnavailable(f"Renewing {self._folder} took too long to count.")

    def _beat(self) -> None:
        while self._held and not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(StorageError):  # Only a successor ends the lease.
                self._keep_trying(self._renew)


def _describe(holder: dict[str, Any]) -> str:
    if "pid" not in holder:
        return "an unknown launch"
    since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(holder["since"]))
    return f"process {holder['pid']} of {holder['user']} on {holder['host']} (since {since})"
