"""Tells the driver how far training is, without letting the device run dry."""

import time
from collections import deque
from collections.abc import Mapping

from raytrain.callbacks.base import Callback, Context, tell_driver
from raytrain.protocol import messages
from raytrain.records.bests import is_validation

PERIOD = 0.25
"""Seconds between reports."""
WINDOW = 120
"""The rate is taken over this many reports."""


class Progress(Callback):
    """Feeds the bar on a terminal, and the plain lines in a job log."""

    def __init__(self) -> None:
        self._due = 0.0
        self._earlier: tuple[int, Mapping[str, float]] | None = None
        self._marks: deque[tuple[float, int]] = deque(maxlen=WINDOW)

    def on_training_step_end(self, ctx: Context) -> None:
        if ctx.rank == 0 and time.monotonic() >= self._due:
            if self._earlier and getattr(self._earlier[1], "would_wait", False):
                return  # A loop's commit never waits for the bar.
            # Show an earlier step: the device has the current one to work on meanwhile.
            shown, self._earlier = self._earlier or (ctx.step, ctx.metrics), (ctx.step, ctx.metrics)
            self._report(ctx, *shown, None)

    def on_log(self, ctx: Context) -> None:
        validation = {
            name: value
            for name, value in ctx.record.items()
            if is_validation(name) and isinstance(value, int | float)
        }
        is_logged_loop_step = ctx.config.loop is not None and "perf/time" in ctx.record
        if is_logged_loop_step:
            own = {k: v for k, v in ctx.metrics.items() if isinstance(v, int | float)}
            validation |= {k: v for k, v in own.items() if k not in ("loss", "lr")}
        if validation or is_logged_loop_step or "loss" in ctx.record:
            self._earlier = ctx.step, ctx.metrics
            self._report(ctx, ctx.step, ctx.metrics, validation)

    def _report(
        self, ctx: Context, step: int, metrics: Mapping[str, float], line: dict[str, float] | None
    ) -> None:
        """Show `step` with its own `metrics`. `line` has it printed, with these further values."""
        loss, learning_rate = metrics.get("loss"), metrics.get("lr")  # These wait for the device.
        now = time.monotonic()
        if now >= self._due:
            self._marks.append((now, ctx.step))
            self._due = now + PERIOD
        began, first = self._marks[0]
        speed = (ctx.step - first) / (now - began) if ctx.step > first else None
        figures = ctx.config.trainer.max_iter, loss, learning_rate, speed
        tell_driver(ctx, messages.Progress(step, *figures, line is not None, line or {}))
