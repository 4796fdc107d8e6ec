"""The `ctx` that host hooks are given."""

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from loguru import logger

from raytrain.engine.engine import Engine
from raytrain.engine.log import loggable, user_event
from raytrain.errors import ConfigError
from raytrain.protocol.messages import Request
from raytrain.records.encoding import USER_PREFIX
from raytrain.trainer.hooks import Hooks
from raytrain.trainer.state import PyTree


class HookContext:
    """Implements `raytrain.callbacks.base.Context`, as a view of the engine's state."""

    def __init__(
        self, engine: Engine, hooks: Hooks, model: Callable[[Any, bool | str], Any] | None = None
    ) -> None:
        """`model(state, ema)` makes the model. A user's own loop has none."""
        self.engine, self.config, self.mesh = engine, engine.config, engine.mesh
        self.rank, self.world_size, self.node = engine.rank, engine.world_size, engine.link.node
        self.run_dir, self.storage = engine.config.job.run_dir, engine.storage
        self.gather = engine.gather
        self.metrics: Mapping[str, float] = {}
        self.batch: PyTree = None
        self.record: Mapping[str, Any] = {}
        self.checkpoint_step: int | None = None
        self.step_flops: float | None = None
        self.loop_seconds: list[float] = []
        """This rank's own time in some recent steps of a user's loop."""
        self._model = model
        self._hooks = {hook: [*m.values()] for hook, m in hooks.overridden.items()}
        own = {name for name, call in self.config.trainer.callbacks.items() if call}
        self._has_callbacks = bool(own)
        self._is_log_watched = not own.isdisjoint(hooks.overridden["on_log"])
        self.unpublished: dict[str, Any] = {}
        """What was logged since `on_log` last ran."""
        self._warn_once = functools.cache(logger.warning)
        self._fingerprint: Callable[[], int | None] = lambda: None

    @property
    def requests(self) -> Mapping[str, Mapping[str, Any]]:
        return self.engine.requests

    @property
    def step(self) -> int:
        return self.engine.step

    @property
    def batch_fingerprint(self) -> int | None:
        return self._fingerprint()

    @property
    def timings(self) -> Mapping[str, float]:
        return self.engine.phases.seconds()

    def model(self, ema: bool | str = False) -> Any:
        if self._model is None:
            raise ConfigError("ctx.model() needs a job with `model`, and this one has a `loop`.")
        if self.engine.state is None:
            raise ConfigError("ctx.model() has no weights before on_load_checkpoint.")
        return self._model(self.engine.state, ema)

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        if self.rank:
            return
        named = {}
        for name, value in {**(values or {}), **more}.items():
            value = loggable(name, value)
            if name in ("loss", "lr") and self._model and not self._is_the_steps_own(name, value):
                taken, name = name, USER_PREFIX + name
                self._warn_once(f"ctx.log: '{taken}' is the step's own, so this is '{name}'.")
            named[name] = value
        self.engine.log(named)
        self.unpublished |= named

    def _is_the_steps_own(self, name: str, value: Any) -> bool:
        if name not in self.metrics:  # Before the first step, or a step that reports no rate.
            return name != "loss"
        is_number = isinstance(value, int | float)
        return is_number and np.array_equal(value, self.metrics[name], equal_nan=True)

    def report(self, kind: str, /, **fields: Any) -> None:
        self.engine.send(user_event(kind, fields))

    def request(self, kind: str) -> None:
        if kind not in ("save", "stop"):
            raise ConfigError(f"ctx.request takes 'save' or 'stop', not {kind!r}.")
        self.engine.send(Request(kind))

    def finish(self, reason: str = "") -> None:
        self.engine.early_end.wish(str(reason) or "a callback called ctx.finish()")

    def agree_to_finish(self, *, is_validated: bool = False) -> bool:
        """Whether the run ends with this step, whose hooks are done. Every rank must ask.

        Rank 0 may decide alone on what was validated or logged, so then the others wait for it.
        """
        trainer = self.config.trainer
        may_be_logged = self.config.loop is not None or self.step % trainer.logging_iter == 0
        is_wanted = (
            is_validated
            or (may_be_logged and self._is_log_watched)
            or self.step == trainer.max_iter
        )
        return self.engine.early_end.agree(self.step, together=is_wanted and self._has_callbacks)

    def call(self, *hooks: str) -> None:
        """Run these hooks of every callback."""
        for hook in hooks:
            if methods := self._hooks[hook]:
                with self.engine.phases.during("callback"):
                    for method in methods:
                        method(self)

    def end_attempt(self) -> None:
        """Finish storing, between the last hooks. A pause has none, since training goes on."""
        is_over = self.engine.reason != "pause"
        if is_over:
            self.call("on_train_end")
            self.publish()
        self.engine.finish()
        if is_over:
            self.call("on_app_end")

    def show_step(self, metrics: Mapping[str, float], fingerprint: Callable[[], Any]) -> None:
        """What the step just done, or just restored, has reported."""
        self.metrics, self._fingerprint = metrics, fingerprint

    def add_metrics(self, values: Mapping[str, float]) -> None:
        self.metrics = ChainMap(dict(values), self.metrics)  # type: ignore[arg-type]

    def publish(self) -> Mapping[str, Any]:
        """Show `on_log` what has been logged since the last call, and return it."""
        if not self.unpublished:
            return {}
        self.record, self.unpublished = {**self.unpublished, "step": self.step}, {}
        self.call("on_log")
        self.unpublished = {}
        return self.record
