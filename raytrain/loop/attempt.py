"""One rank's whole attempt, with the user's loop or else with the built-in trainer."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

from loguru import logger

from raytrain.config.core.lazy import Lazy
from raytrain.config.mesh_sizes import check_batch, mesh_shape
from raytrain.config.root import Config
from raytrain.engine.engine import Engine, Leaving
from raytrain.engine.failures import describe_failure
from raytrain.engine.mesh import make_mesh
from raytrain.errors import ConfigError, RaytrainError, RunFailed, StorageError
from raytrain.loop.run import Run
from raytrain.loop.stepper import Stepper
from raytrain.protocol.link import Link
from raytrain.protocol.messages import Outcome
from raytrain.trainer import loop as trainer


def train(config: Config, link: Link, devices: Sequence[Any]) -> Outcome:
    """Train on `devices`, those of all ranks, until the last step or an order to leave."""
    if config.loop is None:
        return trainer.train(config, link, devices)
    shape = mesh_shape(config, len(devices))
    check_batch(config, shape)
    engine = Engine(config, link, make_mesh(shape, devices))
    with contextlib.ExitStack() as resources:
        stepper = Stepper(engine, resources)
        try:
            with contextlib.suppress(Leaving):
                _call(config.loop, stepper)
        except Exception as error:
            _save_after_error(stepper, error)
            raise
        stepper.ctx.end_attempt()
        engine.state = None  # The loop may have donated it on its way out.
        return engine.close(stepper.numbers())


def _call(loop: Any, stepper: Stepper) -> None:
    run = Run(stepper)
    try:
        loop.build(run=run) if isinstance(loop, Lazy) else loop(run)
    except SystemExit as error:  # With status 0 it would pass for success.
        raise RunFailed(
            f"The loop called sys.exit({error.code!r}). To end a run early, call run.finish()."
        ) from error
    code = getattr(
        inspect.unwrap(loop.resolve() if isinstance(loop, Lazy) else loop), "__code__", None
    )
    line = stepper.line or (f"{code.co_filename}, line {code.co_firstlineno}" if code else "loop")
    if not stepper.tree:
        raise ConfigError(f"{line}: The loop has returned without calling run.restore(init).")
    stepper.end(line)


def _save_after_error(stepper: Stepper, error: Exception) -> None:
    """Save the committed steps after an error in the job's code or data.

    One host saves at once, if the state is whole. Several may be anywhere by now, even inside a
    collective, so they save on the driver's retry, as they commit the step before the error.
    """
    engine, kind = stepper.engine, describe_failure(error).kind
    if kind == "device_out_of_memory":
        stepper.ctx.call("on_out_of_memory")
    is_sound = engine.phases.current in ("step", "committed", "loop", "callback", "data", "compile")
    if not is_sound or isinstance(error, StorageError) or not stepper.tree:
        return
    if engine.world_size == 1 and kind in ("error", "invalid", "fatal") and stepper.can_save():
        try:
            engine.save_and_wait()
        except Exception as problem:  # The first error is the one to report.
            if str(problem) != str(error):
                logger.warning(
                    "Step {} could not be saved after the error: {}", engine.step, problem
                )
    elif engine.world_size > 1 and engine.phases.current == "data":
        is_saved = engine.step in (engine.saves.last, engine.link.failed_step)
        if isinstance(error, RaytrainError) and not is_saved:
            raise RuntimeError(f"{error} One more attempt will save step {engine.step}.") from error
