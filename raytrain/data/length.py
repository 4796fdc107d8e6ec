"""Gives a job's length, and its schedule's, as numbers of steps."""

import math
from fractions import Fraction

from raytrain.config.root import Config
from raytrain.config.scheduler import SchedulerConfig
from raytrain.errors import ConfigError


def in_steps(config: Config) -> Config:
    """The config with `trainer.max_iter` in place of `max_epochs`, and with `scheduler.steps`.

    Counting epochs opens the training data in this process.
    """
    if epochs := config.trainer.max_epochs:
        steps = math.ceil(Fraction(str(epochs)) * _examples(config) / config.batch_size)
        config = config.replace(trainer=config.trainer.replace(max_iter=steps, max_epochs=None))
    schedule = config.scheduler
    if isinstance(schedule, SchedulerConfig) and schedule.lacks_steps:
        config = config.replace(scheduler=schedule.replace(steps=config.trainer.max_iter))
    return config


def _examples(config: Config) -> int:
    """The examples in an epoch. Of a mixture, that is the sum over the sources that it draws."""
    # These take a second to import, which other launches need not wait for.
    from raytrain.data.base import is_endless
    from raytrain.data.loader import open_source
    from raytrain.data.mixture import has_stream, parts_of

    assert config.dataloader_train
    source = open_source(config.dataloader_train, "dataloader_train")
    drawn = [part.source for part in parts_of(source) if part.share]
    if has_stream(source) or any(map(is_endless, drawn)):
        raise ConfigError(
            "trainer.max_epochs needs training data of a known length, and this is a stream or "
            "has no end. Set trainer.max_iter instead."
        )
    return sum(map(len, drawn))
