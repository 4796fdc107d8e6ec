"""Looks tokens up in an embedding that stays sharded."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from raytrain.axes import axis_names
from raytrain.models.layers import BATCH, Axis, axis_size, constrain, fit, pad_to_mesh, split_axes

Array = jax.Array


def look_up(table: Array, tokens: Array, columns: Axis) -> Array:
    """The rows of `table` for `tokens` of (batch, length). An id outside the table gives NaN.

    The table's rows are split over the tensor axis, and its columns over the batch axes `columns`.
    Devices exchange whichever is smaller: the table, or the rows that they need of it.
    """
    layout = fit(table.shape, "tensor", columns)
    devices = axis_size(BATCH) * axis_size("context")
    if not layout[1] or len(table) * devices <= tokens.size:
        found = _take_rows(constrain(table, "tensor", None), tokens)
    else:
        found = _exchange(table, pad_to_mesh(tokens.astype(jnp.int32)), layout)
        is_known = (tokens >= 0) & (tokens.astype(jnp.int32) < len(table))
        found = jnp.where(is_known[..., None], found[: len(tokens), : tokens.shape[1]], jnp.nan)
    return constrain(found, BATCH, "context", None)


@jax.custom_jvp
def _take_rows(table: Array, tokens: Array) -> Array:
    return table.at[tokens].get(mode="fill", wrap_negative_indices=False)


@_take_rows.defjvp
def _take_rows_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    """The backward pass adds up every use of a token, which takes float32.

    A sum in bfloat16 stops growing at about 256 terms, and a frequent token has thousands.
    """
    table, tokens = primals
    wide = tangents[0].astype(jnp.promote_types(table.dtype, jnp.float32))
    change = wide.at[tokens].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return _take_rows(table, tokens), change.astype(table.dtype)


def _exchange(table: Array, tokens: Array, layout: P) -> Array:
    """Each device looks up its own columns for the others' tokens too, and sends them over."""
    rows, columns = map(axis_names, layout)

    def on_device(shard: Array, tokens: Array) -> Array:
        ids = jax.lax.all_gather(tokens, columns)
        ids -= jax.lax.axis_index(rows) * len(shard) if rows else 0
        # In float32, because the backward pass adds up every use of a frequent token here.
        wide = shard.astype(jnp.promote_types(shard.dtype, jnp.float32))
        found = wide.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jax.lax.all_to_all(found.astype(shard.dtype), columns, 0, 3, tiled=True)

    places = split_axes(BATCH), split_axes("context")
    parts = jax.shard_map(
        on_device, in_specs=(layout, P(*places)), out_specs=P(rows, *places), check_vma=False
    )(table, tokens)
    return parts.sum(0)  # Along the tensor axis, all devices but one have found zeros.
