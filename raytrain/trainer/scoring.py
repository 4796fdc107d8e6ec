"""Validates a checkpoint outside its run, on one rank: the work behind `raytrain eval`."""

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from typing import Any

from loguru import logger

from raytrain.checkpoint.weights import Weights
from raytrain.config.data import validation_field
from raytrain.config.mesh_sizes import mesh_shape
from raytrain.config.root import Config
from raytrain.data.mixture import has_stream
from raytrain.data.sources import Sources
from raytrain.distributed.agreement import Agreement
from raytrain.engine.engine import Engine
from raytrain.engine.mesh import make_mesh
from raytrain.protocol.link import Link
from raytrain.records.formatting import count
from raytrain.trainer.context import HookContext
from raytrain.trainer.runner import Runner
from raytrain.trainer.trained_model import TrainedModel
from raytrain.trainer.validation import Validation


def score(
    config: Config, path: str | None, ema: bool | str | None, link: Link, devices: Sequence[Any]
) -> dict[str, float]:
    """The `val/...` metrics. On rank 0 they include those that validation hooks log."""
    mesh = make_mesh(mesh_shape(config, len(devices)), devices)
    trained = TrainedModel(config, mesh, Agreement(link.rank, link.world_size))
    program, hooks = trained.program, trained.program.parts.hooks
    with contextlib.ExitStack() as resources:
        engine = Engine(_in_scratch(config, resources), link, mesh)
        sources = Sources(config, link.rank, engine.gather, with_training_data=False)
        weights = trained.load(path, ema)
        engine.state, engine.step = trained.leaves(weights), weights.meta.get("step", 0)
        sources.restore(weights.meta, resources)
        sources.record.pop("fingerprints", None)  # Other data than the run's is welcome here.
        sources.check()
        hooks.load(weights.meta.get("callbacks", {}))

        @functools.cache
        def model_for_hooks(average: bool | str) -> Any:
            is_loaded = (average or None) == weights.ema
            other = weights if is_loaded else trained.loader.load_step(weights.step, average)
            return program.model(trained.leaves(other), False)

        ctx = HookContext(engine, hooks, lambda state, average: model_for_hooks(average))
        ctx.show_step(weights.meta.get("metrics", {}), lambda: None)
        validation = Validation(ctx, Runner(program, engine), sources, hooks, resources)
        try:
            means = validation.run()
        except Exception as error:
            if engine.phases.current == "callback":
                error.add_note(
                    "An evaluation runs only the validation hooks. To leave a callback out, add "
                    "~trainer.callbacks.NAME."
                )
            raise
        if link.rank == 0:
            _describe(config, weights, sources, validation.examples)
        logged = {k: v for k, v in ctx.unpublished.items() if isinstance(v, int | float)}
        return means | {name: value for name, value in logged.items() if name.startswith("val/")}


def _in_scratch(config: Config, resources: contextlib.ExitStack) -> Config:
    """The config with a run folder that is thrown away, so that no hook writes to the real one."""
    root = resources.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-eval-"))
    recovery = config.recovery.replace(store_executables=False)
    return config.replace(job=config.job.replace(root=root), recovery=recovery)


def _describe(config: Config, weights: Weights, sources: Sources, examples: dict[str, int]) -> None:
    """Say which weights were scored, and on how much of the data."""
    which = f"the average '{weights.ema}'" if weights.ema else "the weights"
    logger.info(f"Scored {which} of {weights.step}")
    for prefix, read in examples.items():
        field, source = validation_field(prefix), sources.validation[prefix]
        data, limit = sources.validation_sets[prefix], config.trainer.max_val_iter
        line = f"{field}: {count(read, 'example')}"
        if limit and read == limit * data.batch_size and (has_stream(source) or len(source) > read):
            line += "" if has_stream(source) else f" of {len(source):,}"
            line += f", as trainer.max_val_iter is {limit}. To read all, add ~trainer.max_val_iter"
        logger.info(line)
        if f"{field}.source.paths" in config.overridden and data.source.kwargs.get("split"):
            logger.warning(
                f"Only the split '{data.source.kwargs['split']}' of these files was read. To read "
                f"all of them, add ~{field}.source.split"
            )
