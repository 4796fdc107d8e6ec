"""Which fields a job needs with the built-in trainer, and which it cannot have with a `loop`."""

import functools
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from raytrain.config.core.fields import Problem, missing_field
from raytrain.config.core.lazy import Lazy

if TYPE_CHECKING:
    from raytrain.config.root import Config

REPLACED_BY_LOOP = ("model", "frozen", "loss", "optimizer", "scheduler", "ema", "dataloader_val")
_NEEDING_A_MODEL = (
    *("trainer.type", "trainer.grad_accum_iter", "trainer.compute_dtype"),
    *("trainer.grad_scaler_args", "trainer.validation_iter", "trainer.max_val_iter"),
    *("trainer.run_validation_on_start", "trainer.trackers.peak_flops", "checkpoint.jit"),
    *("checkpoint.load_ema_to_reg", "checkpoint.only_load_scheduler_state"),
    *("checkpoint.keys_not_to_resume", "recovery.max_skips", "recovery.spike_factor"),
)


def loop_problems(config: "Config") -> Iterator[Problem]:
    """Fields that the built-in trainer lacks or a `loop` would ignore, and faults of the loop."""
    if config.loop is None:
        for name in ("model", "dataloader_train"):
            if getattr(config, name) is None:
                yield missing_field(type(config), name)
        return
    unused = "is for the built-in trainer, and this job has a `loop`. Remove it."
    for name in REPLACED_BY_LOOP:
        if name in config.model_fields_set and getattr(config, name) not in (None, ()):
            yield (name,), unused
    for path in _NEEDING_A_MODEL:
        *above, name = path.split(".")
        section: Any = functools.reduce(getattr, above, config)
        default = type(section).model_fields[name].get_default(call_default_factory=True)
        if getattr(section, name) != default:
            yield (*above, name), unused
    function = config.loop.target if isinstance(config.loop, Lazy) else config.loop
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        yield ("loop",), "must be a plain function, without `yield` or `async`."
    if not isinstance(config.loop, Lazy):
        try:
            inspect.signature(config.loop).bind("run")
        except TypeError as error:
            advice = "To give it more, write rt.lazy(function, width=8)."
            yield ("loop",), f"is called with the `rt.Run` alone: {error}. {advice}"
