"""Keeps the tracked objects' state as it was at the last commit.

A step may be saved later than its commit: after a `break`, a `finish` or an error. By then the loop
may have drawn from a generator for the next one.
"""

import time

from loguru import logger

from raytrain.engine.host_state import HostState

# What copying the state at every commit may cost: some seconds, and then this share of the time.
_FREE_SECONDS, _SHARE = 0.2, 0.005


class TrackedAtCommit:
    """Copies the tracked objects' state at each commit, for as long as that is cheap."""

    def __init__(self, host_state: HostState, is_resumed: bool) -> None:
        """Make it as soon as the objects are restored."""
        self._host_state = host_state
        host_state.held_texts = self._restored = host_state.own_texts()
        self._is_empty = not self._restored
        self._steps_to_watch = 2 * is_resumed
        self._moved_early: set[str] = set()
        self._began, self._spent = time.monotonic(), 0.0

    @property
    def is_kept(self) -> bool:
        """False if copying has become too slow. A save then takes the objects as they are."""
        return self._host_state.held_texts is not None

    def commit(self) -> None:
        if self._is_empty:
            return
        now, self._host_state.held_texts = time.monotonic(), None
        if self._spent < _FREE_SECONDS + _SHARE * (now - self._began):
            self._host_state.held_texts = self._host_state.own_texts()
            self._spent += time.monotonic() - now

    def begin_step(self) -> None:
        """Warn of set-up that has used a restored object, unless the loop does so between steps."""
        if not self._steps_to_watch or not (held := self._host_state.held_texts):
            return
        self._steps_to_watch -= 1
        moved = {name for name, text in self._host_state.own_texts().items() if text != held[name]}
        if self._steps_to_watch:
            self._moved_early = moved
            return
        for name in sorted(self._moved_early - moved):
            logger.warning(
                f"'{name}' changed between run.restore and the first step, so this resume is not "
                "exact. Put set-up that uses a tracked object before run.restore."
            )
