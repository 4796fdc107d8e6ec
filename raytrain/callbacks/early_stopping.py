"""`rt.EarlyStopping`."""

import math
from collections.abc import Mapping
from typing import Any

from loguru import logger

from raytrain.callbacks.base import Callback, Context
from raytrain.errors import ConfigError, did_you_mean


class EarlyStopping(Callback):
    """Finishes the run when a logged metric has not improved `patience` times in a row.

    A value improves if it beats the best so far by more than `min_delta`. `metric` and `mode` are
    by default `checkpoint.best_metric` and `checkpoint.best_mode`.
    """

    def __init__(
        self,
        metric: str | None = None,
        patience: int = 3,
        *,
        mode: str | None = None,
        min_delta: float = 0.0,
    ) -> None:
        if mode not in (None, "min", "max"):
            raise ConfigError(f"EarlyStopping: mode must be 'min' or 'max', not {mode!r}.")
        if not isinstance(patience, int) or patience < 1:
            raise ConfigError(f"EarlyStopping: patience must be 1 or more, not {patience!r}.")
        if not min_delta >= 0:
            raise ConfigError(f"EarlyStopping: min_delta must be 0 or more, not {min_delta!r}.")
        self._metric, self._mode = metric, mode
        self._patience, self._min_delta = patience, min_delta
        self._seen: dict[str, Any] = {}
        """What is `watched`, its `best` value and that one's `step`, and the `misses` since."""
        self._has_warned = False

    def state_dict(self) -> Mapping[str, Any]:
        return self._seen

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seen = dict(state)

    def on_train_start(self, ctx: Context) -> None:
        config, settings = ctx.config, ctx.config.checkpoint
        self.metric = self._metric or settings.best_metric
        if self._mode is None and self.metric != settings.best_metric and "loss" not in self.metric:
            raise ConfigError(
                f"EarlyStopping: say with mode='min' or 'max' how {self.metric} improves."
            )
        self.mode = self._mode or (
            settings.best_mode if self.metric == settings.best_metric else "min"
        )
        if self._seen.get("watched") != [self.metric, self.mode]:
            self._seen = {"watched": [self.metric, self.mode], "best": None, "misses": 0}
        validates = config.validation_sets and config.trainer.run_validation
        is_never_logged = not (validates and config.trainer.validation_iter)
        if config.loop is None and self.metric.startswith("val/") and is_never_logged:
            raise ConfigError(
                f"EarlyStopping watches {self.metric}, but the job does not validate as it trains. "
                "Set dataloader_val and trainer.validation_iter."
            )

    def on_log(self, ctx: Context) -> None:
        seen, value = self._seen, ctx.record.get(self.metric)
        if not isinstance(value, int | float):
            self._warn_if_misnamed(ctx)
            return
        sign = 1 if self.mode == "max" else -1
        gain = math.inf if seen["best"] is None else sign * (value - seen["best"])
        if math.isfinite(value) and gain > self._min_delta:
            seen |= {"best": value, "step": ctx.step, "misses": 0}
            return
        seen["misses"] += 1
        if seen["misses"] >= self._patience:
            if seen["best"] is None:
                ctx.finish(f"{self.metric} has never been finite")
            else:
                ctx.finish(
                    f"{self.metric} has not improved on {seen['best']:.6g} of step {seen['step']}"
                )

    def _warn_if_misnamed(self, ctx: Context) -> None:
        """Warn once if the metrics of its kind have been logged without it."""
        is_validation = self.metric.startswith("val/")
        siblings = [name for name in ctx.record if name.startswith("val/") == is_validation]
        is_due = bool(siblings) if is_validation else "loss" in ctx.record and not ctx.config.loop
        if is_due and not (self._has_warned or self._seen["misses"] or "step" in self._seen):
            self._has_warned = True
            logger.warning(
                f"EarlyStopping watches '{self.metric}', which step {ctx.step} did not log. "
                + did_you_mean(self.metric, siblings)
            )
