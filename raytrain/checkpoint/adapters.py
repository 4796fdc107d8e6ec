"""Starting from a LoRA run: its adapters are loaded as they were trained, or else merged."""

import collections
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from raytrain.axes import axis_names
from raytrain.checkpoint.lora_names import ADAPTER_PARTS, LORA_A, LORA_B, is_adapter
from raytrain.checkpoint.matching import Name
from raytrain.checkpoint.reader import Request, StepReader
from raytrain.config.checkpoint import CheckpointConfig
from raytrain.distributed import shards
from raytrain.errors import ConfigError

_ENCODED = ("int8_", "nf4_", "sparse_")
"""Prefixes of the arrays that hold a quantised or sparse kernel."""


class Merge(NamedTuple):
    """A plain kernel to be made from the arrays of a frozen layer."""

    parts: dict[str, Name]
    """Each array's item and path, by its name in the layer."""
    scaling: float


class Adapted(NamedTuple):
    """How stored arrays fill a model's, allowing for adapters. Keys are the model's paths."""

    pairs: dict[str, str]
    """The stored path of each array that is loaded as it is."""
    merges: dict[str, Merge]
    shapes: dict[str, tuple[int, ...]]
    """The stored shape of each array in `pairs` and `merges`."""
    dtypes: dict[str, str]

    def source(self, path: str, replacements: Mapping[str, Name]) -> Name | Merge:
        """What fills the array at `path`. `replacements` has averages, by stored path."""
        if (merge := self.merges.get(path)) is None:
            return replacements.get(self.pairs[path], ("model", self.pairs[path]))
        parts = {name: replacements.get(at[1], at) for name, at in merge.parts.items()}
        return merge._replace(parts=parts)

    def new_adapters(self, wanted: Mapping[str, Any]) -> set[str]:
        """The model's adapters on layers that have none stored. They start by changing nothing."""
        return {p for p in wanted if is_adapter(p) and p not in self.pairs}


def allow_for_adapters(
    pairs: Mapping[str, str],
    wanted: Mapping[str, Any],
    scalings: Mapping[str, float],
    reader: StepReader,
    config: CheckpointConfig,
) -> Adapted:
    """Decide for each stored LoRA layer whether it is loaded as it is, merged or refused.

    `pairs` is from `matching.pair_up`. `scalings` has those of the model's own adapters.
    """
    stored = reader.arrays.get("model", {})
    layers: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for path, theirs in pairs.items():
        layer, _, name = path.rpartition("/")
        if name in ("kernel", *ADAPTER_PARTS) or name.startswith(_ENCODED):
            layers[layer][name] = theirs
    pairs, merges = dict(pairs), {}
    shapes = {path: tuple(stored[theirs]["shape"]) for path, theirs in pairs.items()}
    dtypes = {path: stored[theirs]["dtype"] for path, theirs in pairs.items()}
    for layer, parts in layers.items():
        kernel, down = (f"{layer}/{name}".lstrip("/") for name in ("kernel", LORA_A))
        has_adapter = set(ADAPTER_PARTS) <= parts.keys() and len(parts) > len(ADAPTER_PARTS)
        scaling = _scaling(reader, parts[LORA_A]) if has_adapter else 0.0
        if has_adapter and down in wanted:
            ranks = shapes[down][-1], wanted[down].shape[-1]
            if layer in scalings:
                _check_alike(reader, layer, ranks, (scaling, scalings[layer]), config)
        elif kernel in wanted and (has_adapter or not parts.keys() & {"kernel", *ADAPTER_PARTS}):
            if scaling is None and not config.strict_resume:
                continue  # They are reported as unused.
            if scaling is None:
                raise ConfigError(
                    f"{reader.step} does not record the alpha of its adapters, so they cannot be "
                    "merged. Resume that run for one more step, and start from that checkpoint."
                )
            merges[kernel] = Merge({name: ("model", at) for name, at in parts.items()}, scaling)
            shape = _kernel_shape(parts, stored, wanted[kernel].shape)
            if shape != wanted[kernel].shape and config.dcp_allow_mismatched_size:
                raise ConfigError(
                    f"'{kernel}' is {shape} in {reader.step} and {wanted[kernel].shape} in the "
                    "model, so its adapter cannot be merged. Merge first, at the stored size."
                )
            for path in (f"{layer}/{name}".lstrip("/") for name in parts):
                del pairs[path], shapes[path], dtypes[path]
            shapes[kernel], dtypes[kernel] = shape, "float32"
        elif has_adapter and any(f"{layer}/{name}".lstrip("/") in wanted for name in parts):
            raise ConfigError(
                f"{reader.step} has an adapter on '{layer}'. The model has none there, and stores "
                "that layer in a form that cannot take it in. Add the layer to model.lora_targets, "
                "or export the run and start from that with model.pretrained."
            )
    return Adapted(pairs, merges, shapes, dtypes)


def read_merged(
    reader: StepReader, merge: Merge, like: Any, merge_kernel: Callable[..., Any]
) -> jax.Array:
    """The kernel that `like` describes. Its parts are sharded as it is, where their sizes allow."""
    parts: dict[str, jax.Array] = {}

    def request(name: str, item: str, path: str) -> Request:
        entry, mesh = reader.arrays[item][path], like.sharding.mesh
        sides = zip(entry["shape"], like.sharding.spec, strict=False)
        spec = (
            axes if n % math.prod(map(mesh.shape.get, axis_names(axes))) == 0 else None
            for n, axes in sides
        )
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        part = jax.ShapeDtypeStruct(
            tuple(entry["shape"]), jnp.dtype(entry["dtype"]), sharding=sharding
        )

        def receive(_: Any, blocks: Any) -> None:
            parts[name] = shards.to_devices(part, blocks)

        return Request(item, path, receive, part)

    reader.read([request(name, *source) for name, source in merge.parts.items()])
    with jax.set_mesh(like.sharding.mesh):
        return _merge(merge_kernel, like.shape, like.dtype, like.sharding, merge.scaling, parts)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _merge(
    merge_kernel: Any, shape: tuple[int, ...], dtype: Any, sharding: Any, scaling: float, parts: Any
) -> jax.Array:
    merge = functools.partial(merge_kernel, shape=shape[-2:], scaling=scaling)
    for _ in shape[:-2]:
        merge = jax.vmap(merge)  # type: ignore[assignment]
    return jax.lax.with_sharding_constraint(merge(parts).astype(dtype), sharding)


def _scaling(reader: StepReader, down: str) -> float | None:
    """A stored adapter's alpha over its rank. Release 0.1.0 has it only in a built-in's config."""
    if (recorded := reader.meta.get("adapter_scalings")) is not None:
        return recorded.get(down.rpartition("/")[0])
    model = reader.meta.get("config", {}).get("model") or {}
    if not str(model.get("_target_")).endswith("build_model") or not model.get("lora_rank"):
        return None
    return float(model.get("lora_alpha") or model["lora_rank"]) / float(model["lora_rank"])


def _check_alike(
    reader: StepReader,
    layer: str,
    ranks: tuple[int, int],
    scalings: tuple[float | None, float],
    config: CheckpointConfig,
) -> None:
    """Refuse a stored adapter whose rank or alpha is not the model's. Pairs are (stored, ours)."""
    theirs, ours = scalings
    if ranks[0] == ranks[1] or config.dcp_allow_mismatched_size:
        if theirs is None or math.isclose(theirs, ours):
            return
    elif not config.strict_resume:
        return  # They are left at their initial values, with a warning.
    alpha = "" if theirs is None else f" and lora_alpha={theirs * ranks[0]:g}"
    raise ConfigError(
        f"The adapters in {reader.step} were trained with lora_rank={ranks[0]}{alpha}, but the "
        f"model's '{layer}' has lora_rank={ranks[1]} and lora_alpha={ours * ranks[1]:g}, so it "
        "would compute something else. Use the same values. To train other adapters on top of "
        "these, export the run and start from that with model.pretrained."
    )


def _kernel_shape(
    parts: Mapping[str, str], stored: Mapping[str, Any], wanted: tuple[int, ...]
) -> tuple[int, ...]:
    """The shape that the arrays stand for. What their form does not tell is taken from `wanted`."""
    shapes = {name: tuple(stored[at]["shape"]) for name, at in parts.items()}
    if whole := shapes.get("kernel") or shapes.get("int8_codes"):
        return whole
    if LORA_A in shapes:
        return *shapes[LORA_A][:-1], shapes[LORA_B][-1]
    if codes := shapes.get("nf4_codes"):
        return *codes[:-1], min(wanted[-1], 2 * codes[-1])
    return *shapes["sparse_values"][:-1], *wanted[-2:]
