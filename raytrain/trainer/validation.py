"""Evaluates the validation sets, counting each example once."""

import contextlib
import functools
from collections import defaultdict, deque

from loguru import logger

from raytrain.config.data import validation_field
from raytrain.data.loading.readers import Lanes
from raytrain.data.mixture import has_stream
from raytrain.data.sources import Sources
from raytrain.data.validation_loader import Batches, validation_batches
from raytrain.trainer.context import HookContext
from raytrain.trainer.hooks import Hooks
from raytrain.trainer.monitor import RUN_AHEAD
from raytrain.trainer.runner import Runner
from raytrain.trainer.update.readings import Readings


class Validation:
    """The validation sets of a run, when they are due, and their means."""

    def __init__(
        self,
        ctx: HookContext,
        runner: Runner,
        sources: Sources,
        hooks: Hooks,
        resources: contextlib.ExitStack,
    ) -> None:
        self._sources = sources
        self._hook_may_change_batch = bool(hooks.overridden["on_validation_step_start"])
        self._ctx, self._runner, self._phases = ctx, runner, ctx.engine.phases
        self._trainer = ctx.config.trainer
        self._sets = sources.validation_sets
        self.examples: dict[str, int] = {}
        """How many examples of each set the last validation read."""
        self._children = functools.cache(
            lambda prefix: sources.children(
                self._sets[prefix], validation_field(prefix), ctx.engine.show_progress, resources
            )
        )

    @property
    def has_sets(self) -> bool:
        return bool(self._sets)

    def is_due(self, step: int) -> bool:
        trainer = self._trainer
        if step == 0:
            return bool(self._sets) and trainer.run_validation_on_start
        periodic = trainer.validation_iter is not None and step % trainer.validation_iter == 0
        return bool(self._sets) and (periodic or step == trainer.max_iter)

    def trace(self) -> None:
        """Trace the loss for each batch shape of each set, so that a mistake costs no training."""
        trainer = self._trainer
        if not (trainer.max_iter or trainer.validation_iter):
            return
        for prefix, source in self._sources.validation.items():
            data, field = self._sets[prefix], validation_field(prefix)
            with contextlib.closing(self._batches(prefix, prefetch=0)) as batches:
                rows, size = next(batches)
            length = size if has_stream(source) else len(source)
            total = min(length, (trainer.max_val_iter or length) * data.batch_size)
            try:
                for each in sorted({size, total % data.batch_size or size}, reverse=True):
                    self._runner.trace_evaluation(rows, each)
            except Exception as error:
                if not self._hook_may_change_batch:
                    error.add_note(f"Raised before training, on a batch of {each} from {field}.")
                    raise
                logger.warning(
                    f"The loss raises {error!r:.200} on a batch of {field}. Validation will fail "
                    "unless a callback's on_validation_step_start changes the batch to fit."
                )

    def run(self) -> dict[str, float]:
        """The means of every set, by `val/...` name. They join `ctx.metrics` and are logged."""
        ctx = self._ctx
        ctx.call("on_validation_start")
        results = {}
        with self._phases.during("validation"):
            for prefix in self._sets:
                means = self._evaluate(prefix)
                results.update({f"{prefix}/{name}": mean for name, mean in means.items()})
        ctx.add_metrics(results)
        ctx.log(results)
        ctx.call("on_validation_end")
        return results

    def _batches(self, prefix: str, prefetch: int, children: Lanes | None = None) -> Batches:
        data = self._sets[prefix]
        return validation_batches(
            self._sources.validation[prefix],
            batch_size=data.batch_size,
            rows_for=self._runner.placer.rows,
            shuffle=data.shuffle,
            seed=self._trainer.seed,
            max_batches=self._trainer.max_val_iter,
            prefetch=prefetch,
            threads=data.threads,
            children=children,
            gather=self._ctx.gather,
        )

    def _evaluate(self, prefix: str) -> dict[str, float]:
        ctx, mean = self._ctx, _Mean()
        self.examples[prefix] = 0
        unread: deque[tuple[Readings, int]] = deque()
        batches = self._batches(prefix, self._sets[prefix].prefetch, self._children(prefix))
        training_batch = ctx.batch
        with contextlib.closing(batches):
            for ctx.batch, size in batches:
                self._phases.enter("validation")  # Its deadline is for one batch.
                self.examples[prefix] += size
                ctx.call("on_validation_step_start")
                unread.append((self._runner.evaluate(ctx.engine.state, ctx.batch, size), size))
                ctx.call("on_validation_step_end")
                if len(unread) > RUN_AHEAD:
                    mean.add(*unread.popleft())
        ctx.batch = training_batch
        while unread:
            mean.add(*unread.popleft())
        return mean.result()


class _Mean:
    """Weights each batch by its `weight` metric, or else by its size. A `Sum` is not weighted."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._total = 0.0
        self._counts: dict[str, float] = defaultdict(float)

    def add(self, readings: Readings, size: int) -> None:
        weight = readings.get("weight", size)
        self._total += weight
        for name, value in readings.items():
            if readings.is_sum(name):
                self._counts[name] += value
            else:
                self._sums[name] += value * weight if weight else 0

    def result(self) -> dict[str, float]:
        means = {n: s / self._total if self._total else float("nan") for n, s in self._sums.items()}
        return means | self._counts | ({"weight": self._total} if "weight" in means else {})
