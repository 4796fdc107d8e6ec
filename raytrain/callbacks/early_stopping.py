"""`rt.EarlyStopping`."""

import math
from collections.abc import Mapping
from typing import Any

from loguru import logger

from raytrain.callbacks.base import Callback, Context
from raytrain.errors import ConfigError, did_you_mean
from raytrain.records.bests import is_validation, named_mode


class EarlyStopping(Callback):
    """Finishes the run when a logged metric has not improved `patience` times in a row.

    A value improves if it beats the best so far by more than `min_delta`. `metric` is by default
    `checkpoint.best_metric`, and has `checkpoint.best_mode`. Another needs `mode` "min" or "max",
    unless its name tells, as those of a loss or an accuracy do.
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
        self._names: set[str] = set()
        """What has been logged in its place."""
        self._has_warned = False

    def state_dict(self) -> Mapping[str, Any]:
        return self._seen

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seen = dict(state)

    def on_train_start(self, ctx: Context) -> None:
        config, settings = ctx.config, ctx.config.checkpoint
        self.metric = self._metric or settings.best_metric
        is_ranking = self.metric == settings.best_metric
        self.mode = self._mode or (settings.best_mode if is_ranking else named_mode(self.metric))
        if self.mode is None:
            raise ConfigError(
                f"EarlyStopping: say with mode='min' or 'max' how {self.metric} improves."
            )
        if self._seen.get("watched") != [self.metric, self.mode]:
            self._seen = {"watched": [self.metric, self.mode], "best": None, "misses": 0}
        if self._seen["misses"] >= self._patience:  # Another run goes on from one that it ended.
            self._seen["misses"] = 0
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
            self._names.update(ctx.record)
            if is_validation(self.metric) and any(map(is_validation, ctx.record)):
                self._warn_if_never_seen(f"step {ctx.step} did not log")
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

    def on_train_end(self, ctx: Context) -> None:
        if self._names:
            self._warn_if_never_seen("was never logged")

    def _warn_if_never_seen(self, problem: str) -> None:
        if not (self._has_warned or self._seen["misses"] or "step" in self._seen):
            self._has_warned = True
            hint = did_you_mean(self.metric, self._names - {"step"})
            logger.warning(f"EarlyStopping watches '{self.metric}', which {problem}. {hint}")
