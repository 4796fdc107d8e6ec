"""Runs one device's experts on the tokens that chose them, and on no others.

The choices are sorted by expert and cut into *tiles*, each with one expert's tokens. A loop takes
a tile at a time, and makes as many trips as there are tiles. So no token is dropped, no buffer is
sized for the worst imbalance, and the work follows the number of choices on every backend.
(`jax.lax.ragged_dot` runs every expert on every token on a CPU.)

JAX cannot differentiate a loop of unknown length, so the backward pass is a second such loop. It
computes each tile's activations again, and stores none.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Array = jax.Array
Activation = Callable[[Array], Array]
Kernels = tuple[Array, Array, Array]
"""The gate, up and down projections, each with the expert as its first axis."""

_LARGEST_TILE = 1024
_dot = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


class _Tile(NamedTuple):
    expert: Array
    is_first: Array
    """Whether it is that expert's first tile."""
    choices: Array
    """Indices into the flattened choices. The padding of an expert's last tile is out of range."""
    tokens: Array


def tile_size(tokens: Any, share: float, *, least: int) -> int:
    """The tokens in a tile, where an expert gets `share` of them on average.

    It is a power of two near half of that, so that padding adds about a quarter to the work.
    """
    if not isinstance(tokens, int):  # An exported function may take any batch size.
        return least
    half = 1 << max(round(tokens * share).bit_length() - 2, 0)
    return min(max(half, least), _LARGEST_TILE, tokens)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def run_experts(
    activation: Activation, size: int, x: Array, experts: Array, gates: Array, kernels: Kernels
) -> Array:
    """For `x` of (tokens, width), the gated sum of the outputs of `experts`, (tokens, top_k).

    A number that is not one of the experts in `kernels` adds nothing. Tiles have `size` tokens.
    """
    count, tile_at = _tiles(experts, len(kernels[0]), size)

    def add_tile(number: Array, total: Array) -> Array:
        tile = tile_at(number)
        gate, up, down = (kernel[tile.expert] for kernel in kernels)
        rows = _take(x, tile.tokens)
        output = _dot(activation(rows @ gate) * (rows @ up), down)
        return _add(total, tile.tokens, output * _take(gates.ravel(), tile.choices)[:, None])

    return jax.lax.fori_loop(0, count, add_tile, jnp.zeros(x.shape, jnp.float32)).astype(x.dtype)


def _backward(activation: Activation, size: int, saved: Any, d_result: Array) -> Any:
    x, experts, gates, kernels = saved
    count, tile_at = _tiles(experts, len(kernels[0]), size)

    def add_tile(number: Array, carry: Any) -> Any:
        (d_x, d_gates, d_kernels, sums), tile = carry, tile_at(number)
        gate, up, down = (kernel[tile.expert] for kernel in kernels)
        rows, d_output = _take(x, tile.tokens), _take(d_result, tile.tokens)
        weights = _take(gates.ravel(), tile.choices)[:, None]
        inner, pull_back = jax.vjp(lambda a, b: activation(a) * b, rows @ gate, rows @ up)
        d_inner = _dot(d_output, down.T)
        d_gate, d_up = pull_back((d_inner * weights).astype(inner.dtype))
        weighted = (d_output * weights).astype(inner.dtype)
        parts = _dot(rows.T, d_gate), _dot(rows.T, d_up), _dot(inner.T, weighted)
        # Only the current expert's gradients are kept in float32, where its tiles add up.
        sums = jax.tree.map(lambda old, new: jnp.where(tile.is_first, 0, old) + new, sums, parts)
        return (
            _add(d_x, tile.tokens, _dot(d_gate, gate.T) + _dot(d_up, up.T)),
            _add(d_gates, tile.choices, (d_inner * inner).sum(-1)),
            jax.tree.map(
                lambda d, one: d.at[tile.expert].set(one.astype(d.dtype)), d_kernels, sums
            ),
            sums,
        )

    start = (
        jnp.zeros(x.shape, jnp.float32),
        jnp.zeros(gates.size, jnp.float32),
        jax.tree.map(jnp.zeros_like, kernels),
        jax.tree.map(lambda kernel: jnp.zeros(kernel.shape[1:], jnp.float32), kernels),
    )
    d_x, d_gates, d_kernels, _ = jax.lax.fori_loop(0, count, add_tile, start)
    return d_x.astype(x.dtype), None, d_gates.reshape(gates.shape).astype(gates.dtype), d_kernels


run_experts.defvjp(lambda *given: (run_experts(*given), given[2:]), _backward)


def _tiles(experts: Array, count: int, size: int) -> tuple[Array, Callable[[Array], _Tile]]:
    """The number of tiles for `count` experts, and a function that gives each."""
    (tokens, top_k), flat = experts.shape, experts.ravel()
    is_for = flat[:, None] == jnp.arange(count)
    loads = is_for.sum(0)
    tiles = -(-loads // size)
    ends, tile_ends = loads.cumsum(), tiles.cumsum()
    # A counting sort. A CPU program with XLA's own sort cannot always be stored for a restart.
    numbers = jnp.arange(flat.size)
    ranks = jnp.where(is_for, ends - loads + is_for.cumsum(0) - 1, 0).sum(1)
    ranks = jnp.where(is_for.any(1), ranks, flat.size + numbers)
    order = jnp.zeros_like(numbers).at[ranks].set(numbers, mode="drop", unique_indices=True)

    def tile_at(number: Array) -> _Tile:
        expert = (tile_ends <= number).sum()
        earlier = number - (tile_ends - tiles)[expert]
        rows = jnp.arange(size)
        places = (ends - loads)[expert] + earlier * size + rows
        padding = (tokens + rows) * top_k
        choices = jnp.where(places < ends[expert], order.at[places].get(mode="clip"), padding)
        return _Tile(expert, earlier == 0, choices, choices // top_k)

    return tile_ends[-1], tile_at


def _take(x: Array, rows: Array) -> Array:
    return x.at[rows].get(mode="fill", fill_value=0)


def _add(total: Array, rows: Array, values: Array) -> Array:
    """No token chooses an expert twice, so the order of the additions is the same in every run."""
    return total.at[rows].add(values.astype(total.dtype), mode="drop", unique_indices=True)
