"""Builds and traces a job on a virtual mesh: with no cluster, no weights and no compiling."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from raytrain.axes import AXES
from raytrain.config.mesh_sizes import check_batch, mesh_shape
from raytrain.config.root import Config
from raytrain.data.loader import open_source
from raytrain.data.text import TextSource
from raytrain.data.token_files import TokenSource
from raytrain.data.validation_loader import first_examples
from raytrain.errors import ConfigError
from raytrain.models.attention import without_kernels
from raytrain.trainer.program import Program
from raytrain.trainer.state import PyTree, to_items


def check_job(config: Config, samples: Sequence[PyTree], *, on_accelerators: bool) -> int:
    """Raise what a launch would up to tracing its first step, and return the state's bytes.

    `samples` are batches of any size, for a model that checks the values in its batches.
    """
    program = virtual_program(config, [])
    if check_values := getattr(program.parts.skeleton.abstract_model, "check_batch", None):
        for sample in samples:
            check_values(sample)
    # A kernel of the job's own, such as cuDNN's, may ask for the real devices as it is traced.
    excused = [RuntimeError] if on_accelerators else []
    state = program.spec.abstract
    with jax.set_mesh(program.mesh), without_kernels("blockwise"), contextlib.suppress(*excused):
        jax.eval_shape(lambda *inputs: program.step(*inputs), state, batch_shapes(config))
    return sum(map(whole_bytes, jax.tree.leaves(to_items(state))))


def require_trainer_job(config: Config) -> None:
    if config.loop is not None:
        raise ConfigError("A plan needs a job with `model`, and this one has a `loop` of its own.")


def virtual_program(config: Config, notes: list[str]) -> Program:
    """The job on a mesh in which one CPU device stands for all. It serves for tracing only."""
    require_trainer_job(config)
    shape = mesh_shape(config, config.cluster.hosts * devices_per_host(config, notes))
    check_batch(config, shape)
    grid = np.full([shape[axis] for axis in AXES], jax.devices("cpu")[0], object)
    return Program(config, Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES)))


def devices_per_host(config: Config, notes: list[str]) -> int:
    if known := config.cluster.known_devices_per_host:
        return known
    fixed = math.prod(abs(getattr(config.model_parallel, axis) or 1) for axis in AXES)
    fewest = fixed // math.gcd(fixed, config.cluster.hosts)
    notes.append(f"Assumed {fewest} device(s) on each host. Set cluster.devices_per_host.")
    return fewest


def whole_bytes(leaf: Any) -> int:
    return math.prod(leaf.shape) * leaf.dtype.itemsize


def batch_shapes(config: Config) -> PyTree:
    """The shapes of a global batch."""
    rows = config.batch_size
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), _example(config))


def _example(config: Config) -> PyTree:
    """The shapes of one example. A built-in source of tokens need not be opened for them."""
    assert config.dataloader_train
    source = config.dataloader_train.source
    length = source.kwargs.get("length")
    if source.resolve() in (TextSource, TokenSource) and isinstance(length, int):
        fields = ("tokens", "segment_ids") if source.kwargs.get("segments") else ("tokens",)
        return dict.fromkeys(fields, jax.ShapeDtypeStruct((length,), np.int32))
    opened = open_source(config.dataloader_train, "dataloader_train")
    batch = first_examples(opened, 1, config.trainer.seed)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype)), batch
    )
