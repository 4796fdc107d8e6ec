"""Which keys a query may see, going by their positions."""

import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from raytrain.errors import ConfigError


class Mask(NamedTuple):
    """The rule that hides keys by position. Segment ids are applied on top of it.

    Under `causal`, a query sees no later key. With a `window` too, it sees only the last `window`
    keys, its own among them.
    """

    causal: bool
    window: int | None = None

    def allows(self, distance: jax.Array) -> jax.Array:
        """Whether a query sees the key that is `distance` positions before it."""
        if not self.causal:
            return jnp.ones(distance.shape, bool)
        if self.window is None:
            return distance >= 0
        return (distance >= 0) & (distance < self.window)

    def allows_any(self, least: np.ndarray, greatest: np.ndarray) -> np.ndarray:
        """Whether `allows` holds for any distance from `least` to `greatest`, both included."""
        if not self.causal:
            return np.ones(least.shape, bool)
        if self.window is None:
            return greatest >= 0
        return (greatest >= 0) & (least < self.window)


def checked_mask(causal: bool, window: int | None, length: int) -> Mask:
    """The mask for a caller's arguments. A window that hides nothing is dropped."""
    if window is None:
        return Mask(causal)
    if isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < 1:
        raise ConfigError(
            f"attention: window must be None or a Python int of at least 1; got {window!r}."
        )
    if not causal:
        raise ConfigError(f"attention: window={window} looks only backwards, so set causal=True.")
    covers_all = not is_symbolic(length) and window >= length
    return Mask(causal, None if covers_all else int(window))


def is_symbolic(length: int) -> bool:
    """Whether a length is a symbol for any size, as in an export. It then cannot be compared."""
    return jax.export.is_symbolic_dim(length)
