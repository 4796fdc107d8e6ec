"""Which checkpoints are kept."""

import math
from collections.abc import Callable, Mapping, Sequence

from loguru import logger

from raytrain.config.checkpoint import CheckpointConfig
from raytrain.run import checkpoints
from raytrain.run.storage import Location


def steps_to_keep(
    steps: Sequence[int], scores: Mapping[int, float], config: CheckpointConfig
) -> set[int]:
    """Of `steps`, in order: the newest, the multiples and the best. Of equals the earlier wins."""
    if config.keep_last is None and not (config.keep_every or config.keep_best):
        return set(steps)
    keep = set(steps[-(config.keep_last or 1) :])
    if config.keep_every:
        keep.update(step for step in steps if step % config.keep_every == 0)
    sign = 1 if config.best_mode == "min" else -1
    ranked = sorted((sign * scores[s], s) for s in steps if not math.isnan(scores.get(s, math.nan)))
    return keep | {step for _, step in ranked[: config.keep_best]}


class Retention:
    """Deletes the run's own steps that the policy lets go, and what interrupted saves have left.

    It remembers what it has read, so that a save costs no more requests as steps pile up.
    """

    def __init__(
        self,
        folder: Location,
        run: str,
        config: CheckpointConfig,
        before_change: Callable[[], None],
    ) -> None:
        self._folder, self._run, self._config = folder, run, config
        self._before_change = before_change
        self._is_ours: dict[str, bool] = {}
        """For each committed step."""
        self._scores: dict[int, float] = {}
        self._cleared: set[str] = set()
        """Earlier steps that are deleted, though their folders may still be listed."""

    def tidy(self, newest: int) -> None:
        """Does nothing unless `newest` is committed, so the last good step is never deleted."""
        listed = self._folder.list()
        self._cleared.intersection_update(listed)
        names = [name for name in listed if name not in self._cleared]
        for name in names:
            step = self._folder / name
            if name not in self._is_ours and name.isdecimal() and checkpoints.is_committed(step):
                self._is_ours[name] = checkpoints.owner(step) == self._run
        if str(newest) not in names or str(newest) not in self._is_ours:
            return
        ours = sorted(
            int(name) for name in names if self._is_ours.get(name) and int(name) <= newest
        )
        for number in ours if self._config.keep_best else ():
            if number == newest or number not in self._scores:
                metrics = checkpoints.read_step_metrics(self._folder / number)
                self._scores[number] = metrics.get(self._config.best_metric, math.nan)

        expired = sorted(set(ours) - steps_to_keep(ours, self._scores, self._config))
        others = (self._folder / name for name in names if name not in self._is_ours)
        leftovers = [step for step in others if checkpoints.is_leftover(step)]
        if expired or leftovers:
            self._before_change()
        for number in expired:
            del self._is_ours[str(number)]
            if checkpoints.remove_step(self._folder / number, self._run) and self._config.verbose:
                logger.info(f"Deleted the checkpoint of step {number}")
        for step in leftovers:
            checkpoints.remove_step(step, self._run)
            if step.name.isdecimal() and int(step.name) < newest:  # It will not be saved again.
                self._cleared.add(step.name)
