"""What a job will put on each device, worked out with no cluster and no weights."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh

from raytrain import paths
from raytrain.checkpoint.snapshot_memory import held_shares, needed_shares
from raytrain.config import accelerators
from raytrain.config.cluster import AXES, axis_names
from raytrain.config.layout import check_batch, mesh_shape
from raytrain.config.root import Config
from raytrain.data.loader import open_source
from raytrain.data.shards import TokenSource
from raytrain.data.text import TextSource
from raytrain.errors import ConfigError, RaytrainError
from raytrain.models.attention import without_kernels
from raytrain.models.lora import FrozenLinear
from raytrain.train.activations import activation_bytes
from raytrain.train.compiler_report import compile_step
from raytrain.train.mesh import make_mesh
from raytrain.train.program import Program
from raytrain.train.sharding import shard_bytes
from raytrain.train.state import PyTree
from raytrain.train.topology import describe_devices, set_compiler_environment

LARGE_BYTES = 16 * 2**20
ESTIMATES = ("gradients", "working_copies", "activations", "total")


def make_plan(config: Config) -> dict[str, Any]:
    """The plan as JSON data. Of `bytes_per_device`, those in `estimates` are not exact."""
    notes: list[str] = []
    program = _virtual_program(config, notes)
    cluster, shape, devices = config.cluster, dict(program.mesh.shape), program.mesh.size
    state, items = program.abstract, program.items(program.abstract)

    memory: dict[str, Any] = {
        "weights": shard_bytes(items["model"]),
        "optimizer": shard_bytes(items["optim"]),
        "ema": shard_bytes(items["ema"]),
        "other_state": shard_bytes([items["scheduler"], items["trainer"]]),
        "gradients": _gradients(program),
        "working_copies": _working_copies(program, items["model"]),
        "activations": _activations(program, notes),
    }
    memory["total"] = sum(value or 0 for value in memory.values())

    specs = accelerators.device_specs(cluster.accelerator_type or "")
    fits = None
    if specs is None:
        notes.append("Set cluster.accelerator_type, such as H100 or v5e, to see whether it fits.")
    elif memory["activations"] is not None or memory["total"] > _usable(config, specs):
        fits = memory["total"] <= _usable(config, specs)
    tensors = [_tensor(path, leaf) for path, leaf in paths.flatten(items["model"]).items()]
    unique = sum(map(_whole_bytes, jax.tree.leaves(items)))
    share = -(-unique // cluster.hosts) if config.recovery.snapshot_budget else 0
    return {
        "parameters": _count_parameters(program),
        "trainable_parameters": sum(leaf.size for leaf in jax.tree.leaves(state.params)),
        "hosts": cluster.hosts,
        "devices": devices,
        "mesh": shape,
        "tensors": tensors,
        "large_replicated": [
            tensor["path"]
            for tensor in tensors
            if devices > 1 and not any(tensor["sharding"]) and tensor["bytes"] >= LARGE_BYTES
        ],
        "bytes_per_device": memory,
        "estimates": list(ESTIMATES),
        "checkpoint_bytes": unique,
        "snapshot_bytes_per_host": held_shares(cluster.hosts) * share,
        "free_bytes_needed_per_host": needed_shares(cluster.hosts) * share,
        "accelerator": specs and specs.name,
        "usable_bytes_per_device": specs and _usable(config, specs),
        "fits": fits,
        "notes": notes,
    }


def make_compiled_plan(config: Config) -> dict[str, Any]:
    """The plan with `compiled`: what XLA makes of the step for the job's devices.

    `fits` then follows the compiler. This sets the compiler's environment variables, so call it
    before JAX has started a backend.
    """
    set_compiler_environment(config)
    devices = describe_devices(config.cluster, _devices_per_host(config, []))
    try:
        batch = _batch(config)
    except (RaytrainError, OSError) as error:
        raise ConfigError(f"--compile needs the shapes of one example: {error}") from error
    plan = make_plan(config)
    program = Program(config, make_mesh(plan["mesh"], devices))
    compiled = compile_step(program, batch, plan["notes"])
    # A GPU allocates all temporaries as one block, gaps included.
    needed = compiled["peak_bytes" if _is_tpu(config) else "allocated_bytes"]
    fits = not compiled["out_of_memory"] and needed <= plan["usable_bytes_per_device"]
    return {**plan, "fits": fits, "compiled": compiled}


def check_job(config: Config, samples: Sequence[PyTree], *, on_accelerators: bool) -> int:
    """Raise what a launch would up to tracing its first step, and return the state's bytes.

    `samples` are batches of any size, for a model that checks the values in its batches.
    """
    program = _virtual_program(config, [])
    if check_values := getattr(program.skeleton.abstract_model, "check_batch", None):
        for sample in samples:
            check_values(sample)
    # A kernel of the job's own, such as cuDNN's, may ask for the real devices as it is traced.
    excused = [RuntimeError] if on_accelerators else []
    with jax.set_mesh(program.mesh), without_kernels("blockwise"), contextlib.suppress(*excused):
        jax.eval_shape(lambda *inputs: program.step(*inputs), program.abstract, _batch(config))
    return sum(map(_whole_bytes, jax.tree.leaves(program.items(program.abstract))))


def _virtual_program(config: Config, notes: list[str]) -> Program:
    shape = mesh_shape(config, config.cluster.hosts * _devices_per_host(config, notes))
    check_batch(config, shape)
    return Program(config, _virtual_mesh(shape))


def _whole_bytes(leaf: Any) -> int:
    return math.prod(leaf.shape) * leaf.dtype.itemsize


def _devices_per_host(config: Config, notes: list[str]) -> int:
    if known := config.cluster.known_devices_per_host:
        return known
    fixed = math.prod(abs(getattr(config.model_parallel, axis) or 1) for axis in AXES)
    fewest = fixed // math.gcd(fixed, config.cluster.hosts)
    notes.append(f"Assumed {fewest} device(s) on each host. Set cluster.devices_per_host.")
    return fewest


def _virtual_mesh(shape: dict[str, int]) -> Mesh:
    """A mesh of any size, in which one CPU device stands for all. It serves for tracing only."""
    grid = np.full([shape[axis] for axis in AXES], jax.devices("cpu")[0], object)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def _is_tpu(config: Config) -> bool:
    cluster = config.cluster
    return cluster.accelerator == "tpu" or accelerators.is_tpu_type(cluster.accelerator_type or "")


def _is_gpu(config: Config) -> bool:
    cluster = config.cluster
    return cluster.accelerator == "gpu" or (bool(cluster.accelerator_type) and not _is_tpu(config))


def _usable(config: Config, specs: accelerators.DeviceSpecs) -> int:
    """JAX takes only a share of a GPU's memory."""
    env = config.cluster.env
    share = env.get("XLA_CLIENT_MEM_FRACTION", env.get("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75"))
    return specs.memory_bytes if _is_tpu(config) else int(specs.memory_bytes * float(share))


def _tensor(path: str, leaf: Any) -> dict[str, Any]:
    spec = [list(axis_names(entry)) for entry in leaf.sharding.spec]
    return {
        "path": path,
        "shape": list(leaf.shape),
        "dtype": str(leaf.dtype),
        "sharding": spec + [[] for _ in leaf.shape[len(spec) :]],
        "bytes": _whole_bytes(leaf),
        "bytes_per_device": shard_bytes(leaf),
    }


def _count_parameters(program: Program) -> int:
    """Weights, frozen ones too. An encoded kernel counts as the kernel that it stands for."""
    skeleton = program.skeleton
    counts = {
        path: skeleton.shapes[path].size
        for path in (*skeleton.trainable, *skeleton.frozen)
        if not isinstance(skeleton.variables[path], nnx.BatchStat)
    }
    for parts, layer in nnx.iter_modules(skeleton.abstract_model):
        if isinstance(layer, FrozenLinear):
            names = ["/".join(map(str, (*parts, name))) for name in layer.part_names]
            one = jax.eval_shape(layer.codec.encode, jax.ShapeDtypeStruct(layer.shape, np.float32))
            stacked = skeleton.shapes[names[0]].size // one[layer.part_names[0]].size
            counts.update(dict.fromkeys(names, 0))
            counts[names[0]] = stacked * math.prod(layer.shape)
    return sum(counts.values())


def _gradients(program: Program) -> int:
    """With accumulation, a float32 sum lies beside the newest gradients, in the compute type."""
    params = program.abstract.params
    if program.micro_batches == 1:
        return shard_bytes(params)
    count = sum(map(_shard_size, jax.tree.leaves(params)))
    return count * (4 + jnp.dtype(program.config.trainer.compute_dtype).itemsize)


def _working_copies(program: Program, weights: PyTree) -> int:
    """The weights in the compute type, and those that are whole at once, with their gradients."""
    dtype = jnp.dtype(program.config.trainer.compute_dtype)
    cast = sum(
        _shard_size(leaf)
        for leaf in jax.tree.leaves(weights)
        if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype != dtype
    )
    whole = 2 * max(map(_gathered_size, jax.tree.leaves(weights)))
    if _is_gpu(program.config):
        # XLA combines a GPU's collectives, so gradients wait whole for one another. Only the end
        # of a loop's trip, as in a scan over layers, makes it scatter them.
        whole = max(whole, sum(map(_gathered_size, jax.tree.leaves(program.abstract.params))))
    return (cast + whole) * dtype.itemsize


def _shard_size(leaf: Any) -> int:
    return math.prod(leaf.sharding.shard_shape(leaf.shape))


def _gathered_size(leaf: Any) -> int:
    """The elements of a weight, or of one layer of a stack, once gathered over the fsdp axis."""
    if not any("fsdp" in axis_names(entry) for entry in leaf.sharding.spec):
        return 0
    layers = leaf.shape[0] if len(leaf.shape) == 3 else 1
    return _shard_size(leaf) * leaf.sharding.mesh.shape["fsdp"] // layers


def _activations(program: Program, notes: list[str]) -> int | None:
    config = program.config
    try:
        batch = _batch(config)
    except (RaytrainError, OSError) as error:
        notes.append(f"Activations are left out, since the data cannot be read here: {error}")
        return None
    try:
        return activation_bytes(program, batch, fused_attention=_has_fused_attention(config))
    except (TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, RaytrainError):
            raise
        reason = str(error).partition("\n")[0]
        notes.append(f"Activations are left out: the step could not be traced: {reason}")
        return None


def _has_fused_attention(config: Config) -> bool:
    """Whether `auto` can pick a kernel that stores no matrix of length by length."""
    specs = accelerators.device_specs(config.cluster.accelerator_type or "")
    is_recent = specs is None or (specs.compute_capability or (0, 0)) >= (8, 0)
    half = config.trainer.compute_dtype != "float32"
    return _is_tpu(config) or (_is_gpu(config) and is_recent and half)


def _batch(config: Config) -> PyTree:
    """The shapes of a global batch."""
    rows = config.dataloader_train.batch_size
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), _example(config))


def _example(config: Config) -> PyTree:
    """The shapes of one example. A built-in source of tokens need not be opened for them."""
    source = config.dataloader_train.source
    length = source.kwargs.get("length")
    if source.resolve() in (TextSource, TokenSource) and isinstance(length, int):
        return {"tokens": jax.ShapeDtypeStruct((length,), np.int32)}
    from raytrain.data.batches import read

    opened = open_source(config.dataloader_train, "dataloader_train")
    batch = read(opened, np.zeros(1, np.int64), "dataloader_train.source")
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype)), batch
    )
