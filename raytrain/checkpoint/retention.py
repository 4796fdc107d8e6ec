"""Which checkpoints are kept."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from loguru import logger

from raytrain.config.checkpoint import CheckpointConfig
from raytrain.errors import did_you_mean
from raytrain.records.bests import is_validation
from raytrain.run import checkpoints
from raytrain.storage.location import Location


def steps_to_keep(
    steps: Sequence[int], scores: Mapping[int, float], config: CheckpointConfig
) -> set[int]:
    """Of `steps`, in order: the newest, the multiples and the best."""
    if config.keep_last is None and not (config.keep_every or config.keep_best):
        return set(steps)
    keep = set(steps[-(config.keep_last or 1) :])
    if config.keep_every:
        keep.update(step for step in steps if step % config.keep_every == 0)
    ranked = checkpoints.rank_steps({s: scores[s] for s in steps if s in scores}, config.best_mode)
    return keep.union(ranked[: config.keep_best])


def is_between_validations(logged: Collection[str], best_metric: str) -> bool:
    """Whether a step that logged these names was not validated, and so has no score to lose."""
    return bool(logged) and is_validation(best_metric) and not any(map(is_validation, logged))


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
        """For each committed step, whether this run wrote it."""
        self._scores: dict[int, float] = {}
        self._unvalidated: dict[int, bool] = {}
        self._has_warned = False
        self._cleared: set[str] = set()
        """Earlier steps that are deleted, though their folders may still be listed."""

    def tidy(self, newest: int | None) -> None:
        """Delete leftovers and, only if `newest` is committed, the steps that have expired."""
        listed = self._folder.list()
        self._cleared.intersection_update(listed)
        names = [name for name in listed if name not in self._cleared]
        for name in names:
            step = self._folder / name
            is_new = name not in self._is_ours and checkpoints.is_step_name(name)
            if is_new and checkpoints.is_committed(step):
                self._is_ours[name] = checkpoints.owner(step) == self._run
        expired = self._expired(names, newest) if newest is not None else []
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
            if step.name.isdecimal() and int(step.name) < (newest or 0):  # Not saved again.
                self._cleared.add(step.name)

    def room_advice(self) -> str:
        """A sentence on how the settings could make room on a full disk, if they can."""
        count = sum(self._is_ours.values())
        if count < 2:
            return "A save needs room beside the checkpoint before it."
        others = "".join(
            f" and without checkpoint.{name}"
            for name in ("keep_every", "keep_best")
            if getattr(self._config, name)
        )
        return (
            f"Or launch with checkpoint.keep_last={count - 1}{others}, which deletes the oldest of "
            f"the {count} checkpoints before it saves."
        )

    def _expired(self, names: Sequence[str], newest: int) -> list[int]:
        if str(newest) not in names or str(newest) not in self._is_ours:
            return []
        ours = sorted(
            int(name) for name in names if self._is_ours.get(name) and int(name) <= newest
        )
        metric = self._config.best_metric
        for number in ours if self._config.keep_best else ():
            if number == newest or number not in self._scores:
                metrics = checkpoints.read_step_metrics(self._folder / number)
                self._scores[number] = metrics.get(metric, math.nan)
                self._unvalidated[number] = is_between_validations(metrics, metric)
        unwanted = sorted(set(ours) - steps_to_keep(ours, self._scores, self._config))
        # One without a score may be the best of all. While none has one, the name may be wrong.
        is_name_right = not all(map(math.isnan, self._scores.values()))
        unranked = [
            step
            for step in unwanted
            if math.isnan(self._scores.get(step, 0))
            and not (is_name_right and self._unvalidated[step])
        ]
        if unranked and not self._has_warned:
            self._warn_of(unranked)
        return [step for step in unwanted if step not in unranked]

    def _warn_of(self, unranked: Sequence[int]) -> None:
        self._has_warned, metric = True, self._config.best_metric
        # On a step without validation, `loss` is not what `val/loss` was meant to be.
        names = checkpoints.read_step_metrics(self._folder / unranked[-1])
        logged = [name for name in names if "/" in name or not metric.startswith("val/")]
        advice = (
            "It is deleted once a validation has logged one. If none will, change"
            if self._unvalidated[unranked[-1]]
            else "Delete such steps yourself, or change"
        )
        logger.warning(
            f"Keeping the checkpoint of step {', '.join(map(str, unranked))}, and any other that "
            f"checkpoint.keep_best cannot rank: its {checkpoints.METRICS} has no number for "
            f"'{metric}'. {advice} checkpoint.best_metric. "
            f"{did_you_mean(metric, logged) if logged else ''}".rstrip()
        )
