"""Refuses to store a state that has turned non-finite."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from raytrain.engine.engine import Engine
from raytrain.errors import RunFailed
from raytrain.records.formatting import some

INFINITE, NAN = 1, 2


class FiniteCheck:
    """Looks for infinities and NaNs on the devices, in one pass and one collective.

    An array that began with one, such as a mask or a best loss so far, may go on holding that kind.
    """

    def __init__(
        self, engine: Engine, paths: Sequence[str], like: Sequence[jax.ShapeDtypeStruct]
    ) -> None:
        self._engine, self._paths, self._like = engine, paths, like
        self._inexact = [n for n, x in enumerate(like) if jnp.issubdtype(x.dtype, jnp.inexact)]
        self._programs: dict[tuple[tuple[int, ...], ...], jax.stages.Compiled] = {}

    def findings(self, arrays: Sequence[jax.Array], allowed: Mapping[str, int]) -> dict[str, int]:
        """`INFINITE` or `NAN` for each array that holds worse than it may. This waits."""
        # Arrays that are alike share one reduction, so the usual program is small and loads fast.
        alike: dict[Any, list[int]] = defaultdict(list)
        for n in self._inexact:
            like = self._like[n]
            alike[allowed.get(self._paths[n], 0), like.shape, like.sharding.spec].append(n)
        worst = self._worst(arrays, *map(tuple, alike.values()))
        if all(kind <= limit for kind, (limit, *_) in zip(worst, alike, strict=True)):
            return {}
        worst = self._worst(arrays, *((n,) for n in self._inexact))
        found = {self._paths[n]: kind for n, kind in zip(self._inexact, worst, strict=True)}
        return {path: kind for path, kind in found.items() if kind > allowed.get(path, 0)}

    def require(self, arrays: Sequence[jax.Array], allowed: Mapping[str, int]) -> None:
        if bad := [repr(path) for path in self.findings(arrays, allowed)]:
            raise RunFailed(
                f"By step {self._engine.step} the state has turned non-finite, in {some(bad, 4)}. "
                "It was not stored, so the run's checkpoints are sound. To skip such updates, "
                "wrap the optimizer in optax.apply_if_finite."
            )

    def _worst(self, arrays: Sequence[jax.Array], *groups: tuple[int, ...]) -> list[int]:
        """The worst that each group of arrays holds."""
        if not groups:
            return []
        if groups not in self._programs:
            self._programs[groups] = self._compile(groups)
        worst = self._programs[groups]([[arrays[n] for n in group] for group in groups])
        with self._engine.phases.waiting():
            return np.asarray(worst.addressable_data(0)).tolist()

    def _compile(self, groups: Sequence[Sequence[int]]) -> jax.stages.Compiled:
        mesh, like = self._engine.mesh, [[self._like[n] for n in group] for group in groups]

        def worst(shards: list[list[jax.Array]]) -> jax.Array:
            kinds = ((jnp.where(jnp.isnan(x), NAN, jnp.isinf(x)) for x in each) for each in shards)
            found = [functools.reduce(jnp.maximum, each).max(initial=0) for each in kinds]
            return jax.lax.pmax(jnp.stack(found), mesh.axis_names)

        specs = jax.tree.map(lambda each: each.sharding.spec, like)
        everywhere = jax.shard_map(
            worst, mesh=mesh, in_specs=(specs,), out_specs=P(), check_vma=False
        )
        name, whole = f"finite {groups}", NamedSharding(mesh, P())
        return self._engine.jit(everywhere, name, out_shardings=whole).compiled(like)
