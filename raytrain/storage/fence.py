"""Stops the writes of a launch that no longer holds its lease.

Each process of a launch sets up one `Fence` around the run's folders, and every write and delete
calls `check` first. A process can still freeze just after that, and wake once another launch has
taken over. `Location` therefore makes such a late write fail: see `Location.write_bytes`.
"""

import time
from collections.abc import Callable, Sequence

UNFENCED = ("lease", "requests")
"""The subfolders that any process may write: the lease itself, and requests to its holder."""
GRANT_SECONDS = 3.0
"""Seconds for which a worker may rely on the driver's confirmation that the lease is held."""

_fences: list["Fence"] = []


class Fence:
    """A context in which this process calls `confirm` before it changes anything in `folders`.

    `confirm` raises if the lease is lost.
    """

    def __init__(self, folders: Sequence[str], confirm: Callable[[], None]) -> None:
        self.folders, self.confirm = folders, confirm
        self.stays_up = False
        """Whether checks go on after the context ends, for threads that outlive a lost lease."""

    def put_up(self) -> None:
        """Start checking, in place of any fence that an earlier launch left on these folders."""
        _fences[:] = [f for f in _fences if not (f.stays_up and {*f.folders} & {*self.folders})]
        _fences.append(self)

    def __enter__(self) -> "Fence":
        self.put_up()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.stays_up:
            _fences.remove(self)

    def covers(self, url: str) -> bool:
        """Whether a path or URL lies in a fenced part of the folders."""
        return any(
            f"{url}/".startswith(f"{folder}/")
            and url[len(folder) + 1 :].partition("/")[0] not in UNFENCED
            for folder in self.folders
        )


def around(url: str) -> Fence | None:
    """The fence that guards a path or URL, if any."""
    return next((fence for fence in reversed(_fences) if fence.covers(url)), None)


def check(url: str) -> None:
    """Raise unless this process may change what is at `url`."""
    if fence := around(url):
        fence.confirm()


def reusing_grants(ask_driver: Callable[[], None]) -> Callable[[], None]:
    """A worker's `confirm`, which asks again only when the driver's last answer has run out."""
    asked = 0.0

    def confirm() -> None:
        nonlocal asked
        # By the wall clock, since the monotonic one stands still while a machine is suspended.
        # A slow answer may have run out on its way, so that is followed by one more question.
        for _ in range(2):
            if 0 <= (now := time.time()) - asked < GRANT_SECONDS:
                return
            ask_driver()
            asked = now

    return confirm
