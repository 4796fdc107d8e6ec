"""Finds the NaNs and infinities that an update would bring, or proves that it brings none."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from raytrain.axes import AXES, axis_names
from raytrain.config.core.lazy import Lazy
from raytrain.config.optimizers import AdamWConfig, OptimizerConfig
from raytrain.config.scheduler import SchedulerConfig
from raytrain.distributed.shards import by_path
from raytrain.errors import RunFailed
from raytrain.trainer.model.sharding import weight_of
from raytrain.trainer.state import PyTree, TrainState

Initial = Callable[[bool], TrainState]
"""A function that traces a run's first state. Its argument says whether to include the buffers."""
_LARGEST_GRADIENT = 2.0**64
"""A bound on a gradient with a finite norm: the square of anything greater overflows float32."""
_HARMLESS_STEP = 2.0**100
"""A change so small that adding it to the greatest float32 or bfloat16 does not overflow."""
_WIDE_RANGE = ("float32", "bfloat16")


def cannot_overflow(
    optimizer: OptimizerConfig | Lazy,
    scheduler: SchedulerConfig | Lazy,
    weight_types: Iterable[np.dtype],
) -> bool:
    """Whether each update whose gradient has a finite norm leaves every finite value finite.

    It holds for AdamW with any usual settings. The moments are averages of finite values. Decay
    moves a weight toward 0. The rest of the step is the mean gradient, with its bias corrected,
    over at least `eps`, which is too little to carry any weight out of range.
    """
    if type(optimizer) is not AdamWConfig or not isinstance(scheduler, SchedulerConfig):
        return False
    types = (*weight_types, optimizer.mu_dtype or "float32")
    rate = max(scheduler.learning_rate, scheduler.learning_rate_end or 0)
    return (
        all(jnp.dtype(each).name in _WIDE_RANGE for each in types)
        and max(rate, optimizer.weight_decay) <= 1
        and float(np.float32(max(optimizer.b1, optimizer.b2))) < 1
        and _HARMLESS_STEP * (1 - optimizer.b1) * optimizer.eps >= _LARGEST_GRADIENT
    )


def require_no_nan(params: PyTree, origin: str) -> None:
    """Refuse to train from weights that hold a NaN in this host's shards."""
    for path, weight in by_path(params).items():
        if any(np.isnan(s.data).any() for s in weight.addressable_shards if s.replica_id == 0):
            raise RunFailed(f"The weight '{path}' holds NaN, so it cannot be trained. {origin}")


def is_damaged(
    before: TrainState,
    after: TrainState,
    abstract: TrainState,
    initial: Initial,
    statistics: Sequence[jax.Array],
) -> jax.Array:
    """Whether the step has made any value non-finite. `abstract` has the state's shardings.

    An entry that was already non-finite may stay so. A buffer, a callback's state or an optimizer's
    scalar may also take any infinity that it held when the run began, since a mask may move and a
    running maximum may be reset. Batch `statistics` may not.
    """
    old, new, placed = by_path(before), by_path(after), by_path(abstract)
    weights = by_path(abstract.params)
    changed = [
        path
        for path, array in new.items()
        if array is not old[path] and array.size and jnp.issubdtype(array.dtype, jnp.inexact)
    ]
    owners = {path: weight_of(path.partition("/")[2], placed[path], weights) for path in changed}
    strict = set(map(id, statistics))
    carried = [
        path
        for path in changed
        if not (owners[path] or jnp.iscomplexobj(new[path]) or id(new[path]) in strict)
        and not (path.startswith("opt_state/") and new[path].ndim)
    ]
    for path, (least, most) in _initial_extremes(carried, old, new, initial).items():
        new[path] = jnp.where((new[path] == least) | (new[path] == most), 0, new[path])

    # A weight, its moments and its averages share one mask. The compiler then reads each of them
    # once, and keeps no copy of their new values while it waits for the verdict.
    masks = collections.defaultdict(list)
    for path in changed:
        mask = _has_left_range(old[path], new[path]) & ~jnp.isnan(old[path])
        masks[owners[path] or path, placed[path].sharding].append(mask)
    joined = [functools.reduce(jnp.logical_or, group) for group in masks.values()]
    return _any(joined, [sharding for _, sharding in masks])


def _has_left_range(old: jax.Array, new: jax.Array) -> jax.Array:
    """Where `new` is NaN, or is infinite and `old` was not."""
    if jnp.iscomplexobj(new):
        return _has_left_range(old.real, new.real) | _has_left_range(old.imag, new.imag)
    return ~(jnp.abs(new) <= jnp.maximum(jnp.abs(old), jnp.finfo(new.dtype).max))


def _initial_extremes(
    wanted: list[str], old: dict[str, jax.Array], new: dict[str, jax.Array], initial: Initial
) -> dict[str, tuple[jax.Array, jax.Array]]:
    """The least and the greatest initial value of the arrays at these paths."""

    def extremes(paths: list[str], with_buffers: bool) -> dict[str, tuple[jax.Array, jax.Array]]:
        first = by_path(initial(with_buffers)) if paths else {}
        return {path: (first[path].min(), first[path].max()) for path in paths}

    buffers = [path for path in wanted if path.startswith("buffers/")]
    found = extremes([path for path in wanted if path not in buffers], with_buffers=False)
    if buffers:
        # The model's constructor may be expensive. Only a step with a new infinity runs it.
        needed = jnp.stack([(jnp.isinf(new[p]) & (new[p] != old[p])).any() for p in buffers]).any()
        zeros = {path: (jnp.zeros((), new[path].dtype),) * 2 for path in buffers}
        found |= jax.lax.cond(needed, lambda: extremes(buffers, with_buffers=True), lambda: zeros)
    return found


def _any(masks: list[jax.Array], shardings: list[NamedSharding]) -> jax.Array:
    """Whether any shard has a true entry, in one collective."""
    used = {name for each in shardings for entry in each.spec for name in axis_names(entry)}
    axes = tuple(name for name in AXES if name in used)

    def count(shards: list[jax.Array]) -> jax.Array:
        found = jnp.array([shard.any() for shard in shards], bool).any()
        # A float32 sum can travel with that of the gradient's norm.
        return jax.lax.psum(found.astype(jnp.float32), axes)

    if axes:
        specs = ([each.spec for each in shardings],)
        count = jax.shard_map(
            count, mesh=shardings[0].mesh, in_specs=specs, out_specs=P(), check_vma=False
        )
    return count(masks) > 0
