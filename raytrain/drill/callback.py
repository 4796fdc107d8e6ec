"""The callback that a drill adds: it logs each batch's fingerprint and pauses for a fault."""

import os
import time
from pathlib import Path

from raytrain.callbacks.base import Callback, Context

FINGERPRINT = "drill/batch"
ARMED, TARGET, INJECTED, LINGER, SHRUNK = "armed", "target", "injected", "linger", "shrunk"
"""Flag files. The drill arms a fault, the paused worker becomes its target, and the drill says that
it is injected. `LINGER` slows the steps after it, and `SHRUNK` says that a host is missing."""
LINGER_SECONDS = 2.0


class DrillCallback(Callback):
    """Pauses the last rank at `step` until the fault is injected. Flag files tell the drill."""

    def __init__(self, flags: str, step: int, hosts: int) -> None:
        self._flags, self._step, self._hosts = Path(flags), step, hosts
        self._saw_fault = False

    def on_training_step_end(self, ctx: Context) -> None:
        ctx.log({FINGERPRINT: ctx.batch_fingerprint or 0})
        flags = self._flags
        if ctx.step == self._step and ctx.rank == self._hosts - 1 and (flags / ARMED).exists():
            ctx.metrics.get("loss")  # The step is done, and not just queued.
            (flags / ARMED).write_text(str(os.getpid()))
            (flags / ARMED).rename(flags / TARGET)
            while not (flags / INJECTED).exists():
                time.sleep(0.01)
            self._saw_fault = True
        if shrunk := ctx.world_size < self._hosts:
            (flags / SHRUNK).touch()
        # A quick job would be over before a drain was noticed, or a new node had started.
        if (shrunk or self._saw_fault) and (flags / LINGER).exists():
            time.sleep(LINGER_SECONDS)
