"""A model's layers: a list of them, or one layer whose weights are stacked and scanned over."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from raytrain.models.layers import remat_policy

Carry = TypeVar("Carry")


def stack_layers(
    make: Callable[[int, nnx.Rngs], nnx.Module], count: int, *, scan: bool, rngs: nnx.Rngs
) -> nnx.Module:
    """`make(number, rngs)` for each layer. With `scan`, all are made as the first one is."""
    keys = jax.random.split(rngs.params(), count)
    if not scan:
        return nnx.List([make(number, nnx.Rngs(keys[number])) for number in range(count)])
    graph, state = jax.vmap(lambda key: nnx.split(make(0, nnx.Rngs(key))))(keys)
    stacked = nnx.merge(graph, state, copy=True)
    for _, variable in nnx.to_flat_state(nnx.state(stacked)):
        if axes := variable.get_metadata().get("out_sharding"):
            variable.set_metadata(out_sharding=(None, *axes))
    return stacked


def run_layers(
    layers: nnx.Module,
    apply: Callable[[Any, Any, Carry], tuple[Carry, Any]],
    carry: Carry,
    *,
    remat: str | None,
) -> tuple[Carry, Any]:
    """Run `carry, output = apply(layer, number, carry)` for each layer. It must change no layer.

    Returns the last carry, and the outputs that are not None, stacked. In a scan, `number` is an
    array.
    """
    scan = not isinstance(layers, nnx.List)

    def run(layer: tuple[nnx.GraphDef, nnx.State], number: Any, carry: Carry) -> tuple[Carry, Any]:
        def function(state: nnx.State, carry: Carry) -> tuple[Carry, Any]:
            return apply(nnx.merge(layer[0], state, copy=True), number, carry)

        if remat:
            function = jax.checkpoint(function, policy=remat_policy(remat), prevent_cse=not scan)
        return function(layer[1], carry)

    if isinstance(layers, nnx.List):
        outputs = []
        for number, layer in enumerate(layers):
            carry, output = run(nnx.split(layer), number, carry)
            outputs += [] if output is None else [output]
        return carry, jax.tree.map(lambda *each: jnp.stack(each), *outputs) if outputs else None

    graph, stacked = nnx.split(layers)

    def step(carry: Carry, layer: tuple[nnx.State, jax.Array]) -> tuple[Carry, Any]:
        after, output = run((graph, layer[0]), layer[1], carry)
        return jax.tree.map(lambda new, old: new.astype(old.dtype), after, carry), output

    count = len(jax.tree.leaves(stacked)[0])
    return jax.lax.scan(step, carry, (stacked, jnp.arange(count)))
