"""The work behind `rt.Run`: restores, steps, commits and the end, on one rank."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from loguru import logger

from raytrain import paths
from raytrain.data.batches import BatchPlacer, fingerprint
from raytrain.data.sources import Sources
from raytrain.distributed.agreement import Agreement
from raytrain.engine.engine import Engine, Leaving
from raytrain.errors import ConfigError
from raytrain.loop.body_timer import BodyTimer
from raytrain.loop.finite import FiniteCheck
from raytrain.loop.metrics import Journal, StepMetrics
from raytrain.loop.state import LoopTree
from raytrain.loop.tracked import TrackedAtCommit
from raytrain.protocol.messages import LoopEnded
from raytrain.records.bests import is_validation
from raytrain.trainer.context import HookContext
from raytrain.trainer.hooks import Hooks
from raytrain.trainer.loop_state import SaveHooks

_BEFORE_STEP = ("on_after_dataloading", "on_training_step_start", "on_training_step_batch_start")


class Stepper:
    """Drives the engine, the data loader and the callbacks for a user's loop.

    Unlike the trainer, it runs a step's hooks before the step is stored, so a restore owes none.
    """

    def __init__(self, engine: Engine, resources: contextlib.ExitStack) -> None:
        self.engine, self._config, self._resources = engine, engine.config, resources
        self._hooks = Hooks(engine.config)
        self._hooks.refuse_traced()
        self.ctx = HookContext(engine, self._hooks)
        self._journal, self._placer = Journal(engine), BatchPlacer(engine.mesh)
        self.timer = BodyTimer(engine, self.ctx.loop_seconds)
        self._sources = Sources(engine.config, engine.rank, engine.gather)
        self._endings = Agreement(engine.rank, engine.world_size, "loop-end")
        self.tree: LoopTree | None = None
        self._leaves: list[Any] = []
        """The leaves of the last committed state."""
        self._prepared: int | None = None
        """The step that the engine holds in the form for storing."""
        self._layout: dict[str, Any] = {}
        """The meta's `loop`: the tree's outline, its leaves' forms, and which began non-finite."""
        self._position: Any = None
        self._open_step: tuple[Any] | None = None
        """Between a batch and its commit: the data position after that batch."""
        self._record: dict[str, Any] = {}
        """All that was logged for the last committed step, on rank 0."""
        self._is_logged = True
        """Whether that includes the metrics of its commit."""
        self._first_step = 0
        self._has_ended = False
        self._is_finished = False
        """Whether the run has been finished for good, by this attempt or before it."""
        self.line = ""
        """Where the user's loop asks for its steps."""

    # What the engine stores beside the arrays

    def state_dict(self) -> dict[str, Any]:
        data = {
            "data": self._sources.whole_position(self._position),
            "sources": self._sources.record,
        }
        meta = {"metrics": self.numbers(), "callbacks": self._hooks.save(), "loop": self._layout}
        return data | meta

    def load_state_dict(self, meta: Mapping[str, Any]) -> None:
        self._hooks.load(meta.get("callbacks", {}))
        self._position, self._layout = meta.get("data"), dict(meta.get("loop", {}))
        self.ctx.show_step(meta.get("metrics", {}), lambda: None)
        self._sources.restore(meta, self._resources)

    def numbers(self) -> dict[str, float]:
        """The last step's metrics, without text and images."""
        return {k: v for k, v in self.ctx.metrics.items() if isinstance(v, int | float)}

    def _prepare_to_store(self) -> None:
        engine = self.engine
        if self.tree and self._prepared != engine.step:
            self._journal.keep_up(ahead=0)
            engine.state, self._layout["forms"] = self.tree.to_stored(self._leaves)
            self._finite.require(engine.state, self._layout["non_finite"])
            self._prepared = engine.step

    # The calls of `rt.Run`

    def restore(self, init: Callable[[], Any], shardings: Any) -> Any:
        engine, ctx = self.engine, self.ctx
        tree = LoopTree(engine, init, shardings)
        ctx.call("on_load_checkpoint_start")
        engine.track(None, self, per_rank=False)
        engine.restore(tree.initialize, tree.like, tree, SaveHooks(ctx, self._prepare_to_store))
        self._is_finished = engine.early_end.reason is not None
        self._finite = FiniteCheck(engine, tree.paths, tree.like)
        if engine.source != "snapshot":
            found = self._finite.findings(engine.state, {})
            self._layout["non_finite"] = found | self._layout.get("non_finite", {})
        self._tracked = TrackedAtCommit(engine.host_state, is_resumed=engine.step > 0)
        self._layout["outline"] = tree.outline
        state = tree.from_stored(engine.state, self._layout.get("forms"))
        self.tree, self._leaves, self._first_step = tree, jax.tree.leaves(state), engine.step
        ctx.checkpoint_step = None if engine.source == "fresh" else engine.step

        self._sources.check()
        self._batches = self._sources.train_batches(
            self._placer.rows, self._position, engine.show_progress, self._resources
        )
        engine.begin()
        ctx.call("on_load_checkpoint", "on_load_checkpoint_end", "on_train_start")
        engine.repeat_lost_save()
        if engine.source == "snapshot" and self._is_before_an_error():
            engine.save_and_wait()
        engine.state = None  # The user's tree may be a copy, in other shardings.
        self._prepared = None
        return state

    def steps(self, line: str) -> Iterator[Any]:
        self.line = line
        engine, last = self.engine, self._config.trainer.max_iter
        while True:
            if engine.reason != "finished":
                raise Leaving  # The loop has caught the first one.
            if self._open_step:
                raise ConfigError(
                    f"{line}: Step {engine.step + 1} has ended without run.commit(state). Every "
                    "step needs one: to skip a batch, commit the state as it is."
                )
            if self._has_ended or self._is_finished or (last is not None and engine.step >= last):
                self.end(line)
                return
            self.timer.stop()
            self._tracked.begin_step()
            self._after_body()
            if engine.step and self.ctx.agree_to_finish():
                self.end(line, engine.early_end.reason)
                return
            self._save_if_among_best()
            self._journal.keep_up()
            batch = self._next_batch()
            engine.phases.enter("step")
            self.timer.start()
            try:
                yield batch
            except GeneratorExit:  # After a `break`, what follows is no step, and may take long.
                if engine.phases.current in ("step", "committed"):
                    engine.phases.enter("loop", "callback")
                raise

    def _next_batch(self) -> Any:
        ctx, batch, position = self.ctx, None, None
        ctx.call("on_before_dataloading")
        if self._batches:
            # The first batch may have an index to build, or a stream to replay.
            self.engine.phases.enter("setup" if ctx.step == self._first_step else "data")
            ctx.batch, position = next(self._batches)
        ctx.call(*_BEFORE_STEP)
        if self._batches:
            batch = self._placer.place(ctx.batch, self._config.batch_size)
        self._open_step = (position,)
        return batch

    def commit(self, state: Any, metrics: Mapping[str, Any]) -> None:
        if not self.timer.is_running:
            return self._commit(state, metrics)
        with self.timer.paused():
            self._commit(state, metrics)
            jax.block_until_ready(self._leaves)

    def _commit(self, state: Any, metrics: Mapping[str, Any]) -> None:
        engine = self.engine
        assert self.tree
        if engine.reason != "finished":
            raise Leaving
        if not self._open_step or self._has_ended:
            raise ConfigError(
                "The run has finished, so it takes no more steps. Commit before run.finish()."
                if self._has_ended
                else "No step is open. Call run.commit once for each item of run.steps()."
            )
        self._leaves = self.tree.checked_leaves(state)
        self._tracked.commit()
        (self._position,), self._open_step = self._open_step, None
        if any(type(value) is dict for value in metrics.values()):
            metrics = paths.flatten(metrics)
        given = StepMetrics(metrics, self._leaves, engine)
        engine.phases.enter("committed", "step")
        # The hooks run before the orders of this step are known, so they get those of the last.
        engine.commit(None, functools.partial(self._after_update, given, engine.requests))
        if engine.step == self._config.trainer.max_iter:
            engine.save()  # Now, with the tracked objects as they are at the commit.
        elif self._is_before_an_error():
            engine.save_and_wait()
        engine.state, self._prepared = None, None
        engine.phases.enter("committed", "step")

    def _is_before_an_error(self) -> bool:
        """Whether the last attempt raised before the next commit, or perhaps in its hooks."""
        step, failed = self.engine.step, self.engine.link.failed_step
        return step == failed or (step + 1 == failed and bool(self._config.trainer.callbacks))

    def _after_update(self, metrics: StepMetrics, requests: Mapping[str, Any]) -> None:
        engine, ctx, trainer = self.engine, self.ctx, self._config.trainer
        ctx.show_step(metrics, self._fingerprint)
        self._journal.add(engine.step, metrics)
        if engine.step == self._first_step + 1:
            metrics.numbers()  # What cannot be logged shows at once.
        engine.requests = requests
        ctx.call("on_training_step_batch_end", "on_training_step_end")
        self._is_logged = ctx.step % trainer.logging_iter == 0 or ctx.step == trainer.max_iter
        if ctx.rank == 0 and self._is_logged:
            ctx.log(metrics)
        self._record = dict(ctx.publish())

    def _after_body(self) -> None:
        """Give a saved step all that was logged for it, which `checkpoint.keep_best` ranks by."""
        engine = self.engine
        self._record |= self.ctx.publish()
        if engine.saves.last == engine.step != self._first_step:
            engine.saves.checkpointer.note_metrics(engine.step, self.numbers() | self._record)

    def _save_if_among_best(self) -> None:
        """Any step may log a validation, and only rank 0 knows, so the ranks confer at each."""
        engine, settings = self.engine, self._config.checkpoint
        is_unsaved = engine.step not in (engine.saves.last, self._first_step)
        if not (settings.keep_best and is_validation(settings.best_metric) and is_unsaved):
            return
        is_best = False
        if settings.best_metric in self._record:
            with engine.phases.during("save"):
                is_best = engine.saves.checkpointer.would_keep(engine.step, self._record)
        are_best, can_save = zip(*engine.gather([is_best, self.can_save()]), strict=True)
        if any(are_best) and all(can_save):
            engine.save()
            self._after_body()
            engine.state, self._prepared = None, None
        elif is_best:
            logger.warning(
                f"Step {engine.step} is among the best, but its state or a tracked object may have "
                "changed since its commit. To keep such steps, set checkpoint.save_iter."
            )

    def _fingerprint(self) -> int | None:
        if not self._batches:
            return None
        batch = self._placer.place(self.ctx.batch, self._config.batch_size)
        return int(self._fingerprinter(batch).addressable_data(0))

    @functools.cached_property
    def _fingerprinter(self) -> Callable[[Any], jax.Array]:
        return self.engine.jit(fingerprint, "fingerprint")

    # The end

    def end(self, line: str, for_good: str | None = None) -> None:
        """Save the last committed step, once every rank has ended at it.

        `for_good` is the reason why no later launch is to go on from there.
        """
        engine = self.engine
        if engine.reason != "finished":
            raise Leaving
        is_news = for_good and not self._is_finished
        if self._has_ended and not is_news:
            return
        if not engine.step:
            raise ConfigError(f"{line}: The loop has ended without one run.commit(state).")
        if not self._has_ended:
            self._await_the_others(line)
        self._has_ended = True
        if not self._is_logged and engine.rank == 0:  # It has turned out to be the last step.
            self.ctx.log(self.ctx.metrics)
        self._is_logged = True
        if is_news:
            self._is_finished, engine.early_end.reason = True, for_good
        if engine.saves.last != engine.step:
            if not self._is_whole():
                raise ConfigError(
                    f"{line}: The state of step {engine.step} was donated before the loop ended, "
                    "so it cannot be saved. Commit the step that used it."
                )
            if not (self._tracked.is_kept or for_good):
                logger.warning(
                    f"Step {engine.step} is saved with the tracked objects as they are now. If "
                    "they have changed since its commit, a relaunch is not exact."
                )
            engine.save()
        self._after_body()
        engine.finish()
        if is_news:
            engine.saves.amend(engine.step, engine.early_end.state_dict())
        self._open_step, self._leaves, engine.state = None, [], None
        engine.phases.enter("loop", "callback")

    def _await_the_others(self, line: str) -> None:
        self.engine.send(LoopEnded(self.engine.step, self._open_step is not None, line))
        steps = self._endings.gather(self.engine.step)
        if others := [rank for rank, step in enumerate(steps) if step != steps[0]]:
            raise ConfigError(
                f"{line}: Rank 0 ended its loop after step {steps[0]}, and rank {others[0]} after "
                f"step {steps[others[0]]}. {LoopEnded.advice}"
            )

    def _is_whole(self) -> bool:
        """Whether no array of the last committed state has been donated."""
        return not any(isinstance(x, jax.Array) and x.is_deleted() for x in self._leaves)

    def can_save(self) -> bool:
        """Whether the last committed step is unsaved, and all of it is still as it was then."""
        engine = self.engine
        if not self.tree or self._has_ended or engine.step in (0, engine.saves.last):
            return False
        return self._is_whole() and self._tracked.is_kept
