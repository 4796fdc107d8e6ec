"""The numbers that a compiled program reports, packed so that one transfer brings them all."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from raytrain.trainer.update.guard import Verdict
from raytrain.trainer.update.objective import Metrics, Sum, scalar

Packed = dict[tuple[str, ...], jax.Array]
_SUM = "\0"
"""Follows the name of a `Sum`. A stored executable keeps nothing of its trace but these names."""


def pack(
    metrics: Metrics,
    fingerprint: jax.Array,
    verdict: jax.Array | int = 0,
    past_schedule: jax.Array | bool = False,
) -> Packed:
    """Pack a step's numbers into one vector of 32-bit words, keyed by the metrics' names."""
    values = jnp.stack([scalar(value, f"the metric '{name}'") for name, value in metrics.items()])
    head = jnp.stack([jnp.asarray(x, jnp.uint32) for x in (fingerprint, verdict, past_schedule)])
    words = jnp.concatenate([head, jax.lax.bitcast_convert_type(values, jnp.uint32)])
    return {tuple(name + _SUM * isinstance(v, Sum) for name, v in metrics.items()): words}


class Readings(Mapping[str, float]):
    """One step's metrics, unpacked on the host. The first read waits for the device."""

    def __init__(
        self, packed: Packed, waiting: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        ((self._marked_names, words),) = packed.items()
        self._words, self._waiting = words.addressable_data(0), waiting

    @functools.cached_property
    def _names(self) -> list[str]:
        return [name.removesuffix(_SUM) for name in self._marked_names]

    def is_sum(self, name: str) -> bool:
        return name + _SUM in self._marked_names

    def is_ready(self) -> bool:
        return self._words.is_ready()  # type: ignore[attr-defined]

    def wait(self) -> None:
        """Wait until the device has finished the step."""
        if not self.is_ready():
            with self._waiting():
                self._words.block_until_ready()

    @functools.cached_property
    def _host(self) -> np.ndarray:
        self.wait()
        return np.asarray(self._words)

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        return dict(zip(self._names, self._host[3:].view(np.float32).tolist(), strict=True))

    @property
    def fingerprint(self) -> int:
        return int(self._host[0])

    @property
    def verdict(self) -> Verdict:
        return Verdict(int(self._host[1]))

    @property
    def past_schedule(self) -> bool:
        """Whether the learning-rate schedule had run out before this update."""
        return bool(self._host[2])

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
