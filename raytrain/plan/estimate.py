"""What a job will put on each device, worked out with no cluster and no weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from raytrain import accelerators, paths
from raytrain.axes import WEIGHT_AXES, axis_names
from raytrain.config.cluster import requested_accelerator
from raytrain.config.root import Config
from raytrain.engine.mesh import make_mesh
from raytrain.errors import ConfigError, RaytrainError
from raytrain.models.decoder.models import Decoder
from raytrain.models.lora import frozen_layers, stacked_shape
from raytrain.plan.activations import estimate_activations
from raytrain.plan.compiler_report import compile_step
from raytrain.plan.dry_run import (
    batch_shapes,
    devices_per_host,
    require_trainer_job,
    virtual_program,
    whole_bytes,
)
from raytrain.plan.topology import describe_devices, set_compiler_environment
from raytrain.snapshot.memory import bytes_per_host
from raytrain.trainer.model.sharding import shard_bytes
from raytrain.trainer.program import Program
from raytrain.trainer.state import PyTree, to_items

LARGE_BYTES = 16 * 2**20
_VOCABULARY_PARTS = 2
"""The built-in decoder gathers at most this part of its embedding and its head."""
ESTIMATES = ("gradients", "working_copies", "activations", "total")


def make_plan(config: Config) -> dict[str, Any]:
    """The plan as JSON data. Of `bytes_per_device`, those in `estimates` are not exact."""
    notes: list[str] = []
    program = virtual_program(config, notes)
    cluster, shape, devices = config.cluster, dict(program.mesh.shape), program.mesh.size
    state, items = program.spec.abstract, to_items(program.spec.abstract)

    memory: dict[str, Any] = {
        "weights": shard_bytes(items["model"]),
        "optimizer": shard_bytes(items["optim"]),
        "ema": shard_bytes(items["ema"]),
        "other_state": shard_bytes([items["scheduler"], items["trainer"]]),
        "gradients": _gradient_bytes(program),
        "working_copies": _working_copy_bytes(program, items["model"]),
        "activations": estimate_activations(program, notes),
    }
    if config.recovery.keep_previous_state:
        memory["previous_state"] = shard_bytes(program.spec.leaves)
    memory["total"] = sum(value or 0 for value in memory.values())

    specs = accelerators.device_specs(cluster.accelerator_type or "")
    fits = None
    if specs is None:
        notes.append("Set cluster.accelerator_type, such as H100 or v5e, to see whether it fits.")
    elif memory["activations"] is not None or memory["total"] > _usable_bytes(config, specs):
        fits = memory["total"] <= _usable_bytes(config, specs)
    tensors = [_tensor(path, leaf) for path, leaf in paths.flatten(items["model"]).items()]
    unique = sum(map(whole_bytes, jax.tree.leaves(items)))
    held, needed = bytes_per_host(unique if config.recovery.snapshot_budget else 0, cluster.hosts)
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
        "snapshot_bytes_per_host": held,
        "free_bytes_needed_per_host": needed,
        "accelerator": specs and specs.name,
        "usable_bytes_per_device": specs and _usable_bytes(config, specs),
        "fits": fits,
        "notes": notes,
    }


def make_compiled_plan(config: Config) -> dict[str, Any]:
    """The plan with `compiled`: what XLA makes of the step for the job's devices.

    `fits` then follows the compiler. This sets the compiler's environment variables, so call it
    before JAX has started a backend.
    """
    require_trainer_job(config)
    set_compiler_environment(config)
    devices = describe_devices(config.cluster, devices_per_host(config, []))
    try:
        batch = batch_shapes(config)
    except (RaytrainError, OSError) as error:
        raise ConfigError(f"--compile needs the shapes of one example: {error}") from error
    plan = make_plan(config)
    program = Program(config, make_mesh(plan["mesh"], devices))
    compiled = compile_step(program, batch, plan["notes"])
    # A GPU allocates all temporaries as one block, gaps included.
    is_tpu = requested_accelerator(config.cluster) == "tpu"
    needed = compiled["peak_bytes" if is_tpu else "allocated_bytes"]
    fits = not compiled["out_of_memory"] and needed <= plan["usable_bytes_per_device"]
    return {**plan, "fits": fits, "compiled": compiled}


def _usable_bytes(config: Config, specs: accelerators.DeviceSpecs) -> int:
    """The bytes of a device that JAX can use: all of a TPU's, and a share of a GPU's."""
    env = config.cluster.env
    share = env.get("XLA_CLIENT_MEM_FRACTION", env.get("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75"))
    is_tpu = requested_accelerator(config.cluster) == "tpu"
    return specs.memory_bytes if is_tpu else int(specs.memory_bytes * float(share))


def _gradient_bytes(program: Program) -> int:
    """Bytes of gradients on a device. Accumulation adds a float32 sum to the newest ones."""
    params = program.spec.abstract.params
    if program.parts.micro_batches == 1:
        return shard_bytes(params)
    count = sum(map(_shard_size, jax.tree.leaves(params)))
    return count * (4 + jnp.dtype(program.config.trainer.compute_dtype).itemsize)


def _working_copy_bytes(program: Program, weights: PyTree) -> int:
    """Bytes of weights cast to the compute type, and of gathered weights with their gradients."""
    dtype = jnp.dtype(program.config.trainer.compute_dtype)
    cast = sum(
        _shard_size(leaf)
        for leaf in jax.tree.leaves(weights)
        if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype != dtype
    )
    whole = 2 * max(_gathered_sizes(program, weights))
    if requested_accelerator(program.config.cluster) == "gpu":
        # XLA combines a GPU's collectives, so gradients wait whole for one another. Only the end
        # of a loop's trip, as in a scan over layers, makes it scatter them.
        whole = max(whole, sum(_gathered_sizes(program, program.spec.abstract.params)))
    return (cast + whole) * dtype.itemsize


def _shard_size(leaf: Any) -> int:
    return math.prod(leaf.sharding.shard_shape(leaf.shape))


def _gathered_sizes(program: Program, weights: PyTree) -> list[int]:
    """The elements of each weight, or of one layer of a stack, once it is gathered for use."""
    is_decoder = isinstance(program.parts.skeleton.abstract_model, Decoder)
    sizes = []
    for path, leaf in paths.flatten(weights).items():
        spec = [axis_names(entry) for entry in leaf.sharding.spec]
        is_expert = "experts/" in path and ("expert",) in spec  # It stays on its own devices.
        axes = {axis for entry in spec for axis in entry} & set(
            ("fsdp",) if is_expert else WEIGHT_AXES
        )
        layers = leaf.shape[0] if len(leaf.shape) == 3 + ("experts/" in path) else 1
        size = _shard_size(leaf) * math.prod(leaf.sharding.mesh.shape[axis] for axis in axes)
        if is_decoder and path.endswith(("embed_tokens/embedding", "lm_head/kernel")):
            size //= _VOCABULARY_PARTS
        sizes.append(size // layers if axes else 0)
    return sizes


def _tensor(path: str, leaf: Any) -> dict[str, Any]:
    spec = [list(axis_names(entry)) for entry in leaf.sharding.spec]
    return {
        "path": path,
        "shape": list(leaf.shape),
        "dtype": str(leaf.dtype),
        "sharding": spec + [[] for _ in leaf.shape[len(spec) :]],
        "bytes": whole_bytes(leaf),
        "bytes_per_device": shard_bytes(leaf),
    }


def _count_parameters(program: Program) -> int:
    """Weights, frozen ones too. An encoded kernel counts as the kernel that it stands for."""
    skeleton = program.parts.skeleton
    counts = {
        path: skeleton.shapes[path].size
        for path in (*skeleton.trainable, *skeleton.untrained_weights)
        if not isinstance(skeleton.variables[path], nnx.BatchStat)
    }
    for start, layer in frozen_layers(skeleton.abstract_model).items():
        names = [start + name for name in layer.part_names]
        stacked = stacked_shape(layer, skeleton.shapes[names[0]])
        counts.update(dict.fromkeys(names, 0))
        counts[names[0]] = math.prod(stacked + layer.shape)
    return sum(counts.values())
