"""The training loop: one rank's whole attempt, from restore to the last checkpoint."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from loguru import logger

from raytrain.config.mesh_sizes import check_batch, mesh_shape
from raytrain.config.root import Config
from raytrain.data.sources import Sources
from raytrain.engine.engine import Engine, Leaving
from raytrain.engine.failures import describe_failure
from raytrain.engine.mesh import make_mesh
from raytrain.errors import ConfigError, RunFailed
from raytrain.models.registry import pretrained_weights
from raytrain.models.tokenizer_check import find_mismatch, pretrained_names
from raytrain.protocol.link import Link
from raytrain.protocol.messages import Outcome
from raytrain.trainer.context import HookContext
from raytrain.trainer.error_saves import ErrorSaves
from raytrain.trainer.loop_state import LoopState, SaveHooks
from raytrain.trainer.monitor import Monitor
from raytrain.trainer.program import Program
from raytrain.trainer.runner import Runner
from raytrain.trainer.state_spec import TrainItems
from raytrain.trainer.update.finite import require_no_nan
from raytrain.trainer.update.readings import Readings
from raytrain.trainer.validation import Validation


def train(config: Config, link: Link, devices: Sequence[Any]) -> Outcome:
    """Train on `devices`, those of all ranks, until the last step or an order to leave."""
    shape = mesh_shape(config, len(devices))
    check_batch(config, shape)
    engine = Engine(config, link, make_mesh(shape, devices))
    program = Program(config, engine.mesh, link.hosts)
    with contextlib.ExitStack() as resources:
        loop = _Loop(program, engine, resources)
        try:
            with _exit_as_error():
                return loop.run()
        except Exception as error:
            if describe_failure(error).kind == "device_out_of_memory":
                loop.ctx.call("on_out_of_memory")
            loop.error_saves.after(error)
            raise


@contextlib.contextmanager
def _exit_as_error() -> Iterator[None]:
    """A bare exit would lose the trained steps, and with status 0 would pass for success."""
    try:
        yield
    except SystemExit as error:
        raise RunFailed(
            f"The job's code called sys.exit({error.code!r}). To end a run early, call "
            "ctx.finish() in a hook."
        ) from error


class _Loop:
    def __init__(self, program: Program, engine: Engine, resources: contextlib.ExitStack) -> None:
        self.config, self.program, self.engine = program.config, program, engine
        self.resources, hooks = resources, program.parts.hooks
        self.ctx = HookContext(engine, hooks, program.model)
        self.runner = Runner(program, engine)
        self.sources = Sources(self.config, engine.rank, engine.gather)
        self.monitor = Monitor(self.config.recovery, engine.link)
        self.validation = Validation(self.ctx, self.runner, self.sources, hooks, resources)
        self.host = LoopState(self.ctx, hooks, self.monitor, self.sources, resources)
        self.error_saves = ErrorSaves(engine, hooks, self.host)

    def run(self) -> Outcome:
        engine, ctx, host = self.engine, self.ctx, self.host
        self.start()
        was_finished = engine.early_end.reason is not None
        if host.was_settled is False:  # A step is stored before its hooks, log and validation.
            engine.repeat_lost_save()
            self.settle()
        elif ctx.step == 0 and self.validation.is_due(0):
            host.validated = self.validation.run()
        elif ctx.step:
            self.resume_settled_step()
        stored_step = ctx.step if host.was_settled and engine.saves.is_resumed else None

        try:
            batches = engine.steps(self.load_batches())
            while not engine.early_end.reason and (loaded := next(batches, None)):
                state, readings = self.runner.step(engine.state, ctx.batch)
                engine.commit(
                    state,
                    functools.partial(self.after_update, readings, *loaded),
                    next_step_copies=self.runner.can_copy,
                    rests=self.validation.is_due(engine.step + 1),
                )
                self.settle()
        except Leaving:
            pass
        else:
            if ctx.step != stored_step or (engine.early_end.reason and not was_finished):
                self.save_last_step()

        ctx.end_attempt()
        return engine.close({**host.validated, **ctx.metrics})

    def start(self) -> None:
        """Fill the state and check the data. Mistakes in the input show before step 1."""
        engine, ctx, program, link = self.engine, self.ctx, self.program, self.engine.link
        if not link.is_restart and not self.config.trainer.type:
            _ = program.parts.loss

        ctx.call("on_optimizer_init_start", "on_optimizer_init_end", "on_load_checkpoint_start")
        engine.track(None, self.host, per_rank=False)
        items = TrainItems(program.parts, program.spec, self.sources.train)
        # A step that ends the run is not stored.
        save_hooks = SaveHooks(ctx, self.monitor.catch_up)
        engine.restore(self.runner.initialize, program.spec.leaves, items, save_hooks)
        self.check_weights()
        ctx.checkpoint_step = None if engine.source == "fresh" else ctx.step
        is_ours = engine.source == "snapshot" or engine.saves.is_resumed
        self.error_saves.is_armed = is_ours and self.host.was_settled is False
        self.check_data()
        self.batches = self.sources.train_batches(
            self.runner.placer.rows, self.host.position, engine.show_progress, self.resources
        )

        engine.begin()
        if link.rank == 0 and not link.is_restart:
            logger.info(program.describe(link.world_size))
            for warning in program.warnings:
                logger.warning(warning)
        self.error_saves.before_hooks()
        ctx.call("on_load_checkpoint", "on_load_checkpoint_end", "on_train_start")

    def check_weights(self) -> None:
        """The guard keeps NaN out of the weights from here on, but cannot take it out."""
        engine = self.engine
        if engine.source == "snapshot":
            return
        advice = "Check the model's initialisers, and any weights that the run starts from."
        if engine.saves.last is not None:
            advice = f"Delete checkpoint {engine.step} to resume from the one before it."
        require_no_nan(self.program.spec.structure.unflatten(engine.state).params, advice)

    def check_data(self) -> None:
        try:
            self.sources.check()
        except ConfigError:  # Every rank gets here, and a recovery's snapshot would be lost.
            self.error_saves.before_hooks()
            self.error_saves.save()
            raise
        if not self.engine.link.is_restart:
            self.check_tokenizer()
            self.validation.trace()

    def check_tokenizer(self) -> None:
        """A run that has begun is only warned: by now its weights know the tokens that it had."""
        loaders = {
            **pretrained_weights(self.program.parts.skeleton.abstract_model),
            **self.config.checkpoint.init,
        }
        models = pretrained_names(loaders.values())
        if models and (
            problem := find_mismatch(models, self.sources.needing_the_models_tokenizer())
        ):
            if self.engine.step == 0:
                raise ConfigError(problem)
            if self.engine.rank == 0:
                logger.warning(problem)

    def load_batches(self) -> Iterator[tuple[Any]]:
        """Put each batch into `ctx.batch`, where hooks may replace it, and yield its position."""
        ctx, phase = self.ctx, "setup"  # The first batch may have an index to build.
        assert self.batches
        while True:
            ctx.call("on_before_dataloading")
            with self.engine.phases.during(phase):
                ctx.batch, position = next(self.batches)
            ctx.call(
                "on_after_dataloading", "on_training_step_start", "on_training_step_batch_start"
            )
            ctx.publish()
            yield (position,)
            phase = "data"

    def after_update(self, readings: Readings, position: Any) -> None:
        """Bring the host's state up to the step that was just queued on the devices."""
        ctx = self.ctx
        self.host.position, self.error_saves.is_armed = position, True
        ctx.show_step(readings, lambda: readings.fingerprint)
        ctx.step_flops = self.runner.step_flops
        self.monitor.add(ctx.step, readings)
        ctx.call("on_training_step_batch_end")
        self.error_saves.before_hooks(may_skip=not self.validation.is_due(ctx.step))

    def settle(self) -> None:
        """What a step owes once it is stored: its hooks, its log and its validation."""
        ctx, trainer = self.ctx, self.config.trainer
        ctx.call("on_training_step_end")
        is_last = ctx.step == trainer.max_iter
        logs = ctx.step % trainer.logging_iter == 0 or is_last
        validates = self.validation.is_due(ctx.step)
        record = self.log_and_validate(logs, validates)
        if ctx.agree_to_finish(is_validated=validates):  # That makes it the last step.
            self.log_and_validate(not logs, self.validation.has_sets and not validates)
        elif self.config.checkpoint.keep_best and not is_last:
            if validates:
                self.save_if_among_best(record)
            elif self.engine.saves.last == ctx.step:
                # Retention keeps a step without metrics, in case its score was lost.
                self.engine.saves.checkpointer.note_metrics(ctx.step, ctx.metrics)

    def log_and_validate(self, logs: bool, validates: bool) -> Mapping[str, Any]:
        """Returns all that was logged for the step since the last call, on rank 0."""
        ctx = self.ctx
        if logs and ctx.rank == 0:
            ctx.log(ctx.metrics)
        if validates:
            self.monitor.catch_up()
            self.host.validated = self.validation.run()
        if record := ctx.publish():
            self.engine.saves.checkpointer.note_metrics(ctx.step, record)
        return record

    def resume_settled_step(self) -> None:
        """The step was stored as one of the best, by a save that a fault may have cut short."""
        is_unsaved = self.engine.source in ("snapshot", "rescue")
        if not self.ctx.agree_to_finish() and is_unsaved and self.config.checkpoint.keep_best:
            self.engine.saves.checkpointer.note_metrics(self.ctx.step, self.ctx.metrics)
            self.save_if_among_best(self.ctx.metrics)

    def save_if_among_best(self, record: Mapping[str, Any]) -> None:
        engine = self.engine
        if engine.saves.last == engine.step:
            return
        with engine.phases.during("save"):
            is_wanted = engine.rank == 0 and engine.saves.checkpointer.would_keep(
                engine.step, record
            )
        if engine.gather(is_wanted)[0]:
            with self.host.as_settled():
                if engine.snapshots:  # The save's own copy, which a recovery can then go back to.
                    engine.snapshots.take_unless_taken(engine.step, engine.state)
                engine.save()

    def save_last_step(self) -> None:
        self.monitor.catch_up()
        self.monitor.require_training(self.ctx.step)
        self.host.is_settled = True
        if self.engine.early_end.reason:  # It may have been saved before it became the last.
            self.engine.save_and_wait()
        self.engine.save()
        self.engine.saves.checkpointer.note_metrics(self.ctx.step, self.ctx.metrics)
