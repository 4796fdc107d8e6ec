"""The mistakes in a job that no single section shows."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from raytrain.config.core.fields import FieldError, Problem
from raytrain.config.core.lazy import Lazy, seed_parameter
from raytrain.config.loss import loss_parameters
from raytrain.config.mesh_sizes import check_sizes
from raytrain.config.scheduler import SchedulerConfig
from raytrain.config.section import Section
from raytrain.errors import ConfigError

if TYPE_CHECKING:
    from raytrain.config.root import Config


def find_problems(config: "Config", to_train: bool) -> list[Problem]:
    problems = list(_call_problems(config, ()))
    problems += _raised_by(lambda config: config.job.path, config)
    if to_train:
        problems += [*_raised_by(check_sizes, config), *_length_problems(config)]
    if config.loss is not None and config.trainer.type is None:
        problems += _raised_by(loss_parameters, config.loss)
    return problems


def _length_problems(config: "Config") -> Iterator[Problem]:
    trainer, schedule = config.trainer, config.scheduler
    if trainer.max_epochs and trainer.max_iter:
        yield ("trainer", "max_epochs"), "takes the place of trainer.max_iter. Set only one."
    if trainer.max_epochs and not config.dataloader_train:
        yield ("trainer", "max_epochs"), "needs a dataloader_train. Set trainer.max_iter instead."
    if isinstance(schedule, SchedulerConfig) and schedule.lacks_steps and not trainer.max_epochs:
        if trainer.max_iter:
            yield from _raised_by(lambda last: schedule.replace(steps=last), trainer.max_iter)
        else:
            yield ("scheduler", "steps"), "is needed for a decay, since the run has no last step."


def _raised_by(check: Callable[[Any], Any], value: Any) -> list[Problem]:
    try:
        check(value)
    except ConfigError as error:
        return error.problems if isinstance(error, FieldError) else [((), str(error))]
    return []


_SUPPLIED = {
    ("loop",): ("run",),
    ("model",): ("rngs",),
    ("optimizer",): ("learning_rate",),
    ("trainer", "type"): None,
    ("checkpoint", "type"): None,
}
"""The arguments that raytrain adds to each lazy call. None: whatever the base class takes."""


def _call_problems(value: Any, path: tuple[Any, ...], built: bool = True) -> Iterator[Problem]:
    """Check every lazy call under `value` against its target's signature."""
    if isinstance(value, Lazy):
        supplied: Collection[str] | None = _SUPPLIED.get(path, ())
        if path[0] == "model":
            with contextlib.suppress(ConfigError):  # `problems` reports a target that is missing.
                supplied = value.lacks(["rngs"]) if len(path) > 1 else [seed_parameter(value)]
        for keys, message in value.problems(supplied if built else None):
            yield (*path, *keys), message
        value = value.kwargs
        built = built and value.get("_recursive_", True)
    elif isinstance(value, Section):
        value = value.given()
    if isinstance(value, Mapping | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(item, Lazy | Section | Mapping | tuple):
                yield from _call_problems(item, (*path, key), built)
