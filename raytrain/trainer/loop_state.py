"""The trainer's own state on the host, and its hooks around the engine's saves."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from raytrain.data.sources import Sources
from raytrain.engine.saves import Observer
from raytrain.trainer.context import HookContext
from raytrain.trainer.hooks import Hooks
from raytrain.trainer.monitor import Monitor


@dataclass
class LoopState:
    """What is stored beside the arrays. Every rank gets rank 0's back."""

    ctx: HookContext
    hooks: Hooks
    monitor: Monitor
    sources: Sources
    resources: contextlib.ExitStack
    position: Any = None
    """The data position after the last batch that was trained on."""
    validated: dict[str, float] = field(default_factory=dict)
    """The latest results of validation."""
    was_settled: bool | None = None
    """Whether the restored step had had its hooks, log and validation. None at a fresh start."""
    is_settled: bool = False
    """Whether the step that is stored next owes nothing, as when the run is over."""
    _earlier_callbacks: dict[str, str] | None = None

    def state_dict(self) -> dict[str, Any]:
        earlier = self._earlier_callbacks
        return {
            "data": self.sources.whole_position(self.position),
            "sources": self.sources.record,
            "metrics": dict(self.ctx.metrics),
            "fingerprint": self.ctx.batch_fingerprint,
            "validated": self.validated,
            **self.monitor.state_dict(),
            "settled": self.is_settled and earlier is None,
            "callbacks": self.hooks.save() if earlier is None else earlier,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.hooks.load(state.get("callbacks", {}))
        self.position, self.validated = state.get("data"), state.get("validated", {})
        self.was_settled = state.get("settled")
        self.monitor.load_state_dict(state)
        self.ctx.show_step(state.get("metrics", {}), lambda: state.get("fingerprint"))
        self.sources.restore(state, self.resources)

    @contextlib.contextmanager
    def as_settled(self) -> Iterator[None]:
        """Store the step as one that has had its hooks, its log and its validation."""
        self.is_settled = True
        try:
            yield
        finally:
            self.is_settled = False

    @contextlib.contextmanager
    def as_before_hooks(self, callbacks: dict[str, str]) -> Iterator[None]:
        """Store the step as unsettled, with the state that the callbacks had then."""
        self._earlier_callbacks = callbacks
        try:
            yield
        finally:
            self._earlier_callbacks = None


class SaveHooks(Observer):
    """Runs the callbacks' checkpoint hooks."""

    def __init__(self, ctx: HookContext, check: Callable[[], None]) -> None:
        """`check` raises if the step must not be stored."""
        self._ctx, self._check = ctx, check

    def before_storing(self) -> None:
        self._check()

    def on_save_start(self, step: int) -> None:
        self._ctx.checkpoint_step = step
        self._ctx.call("on_save_checkpoint_start", "on_save_checkpoint")

    def on_save_started(self, step: int) -> None:
        self._ctx.call("on_save_checkpoint_end")

    def on_saved(self, step: int) -> None:
        self._ctx.checkpoint_step = step
        self._ctx.call("on_save_checkpoint_success")
