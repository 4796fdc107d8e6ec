"""The loops of blockwise attention: which blocks of queries meet which blocks of keys, and when.

A pair is a block of queries and a block of keys. Only pairs in which the mask shows something are
visited. They are listed while tracing, so every loop has a fixed length.

On a ring, each device holds one stretch of the sequence. In turn t it meets the keys that started
t devices before it. Without a ring there is one turn.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from raytrain.models.attention.mask import Mask, is_symbolic

Visit = Callable[[Any, Any, Any, Any], tuple[Any, Any]]
"""Takes (staying, moving, query block's index, key block's index); returns the first two anew."""


class Schedule(NamedTuple):
    """How one device's `length` positions are cut into blocks, and the size of its ring."""

    mask: Mask
    length: int
    query_block: int
    key_block: int
    ring_size: int

    def pairs(self, turn: int) -> np.ndarray:
        """The visible pairs of a turn, as rows of (query block's index, key block's index)."""
        first_query, last_query = self._ends(self.query_block)
        first_key, last_key = self._ends(self.key_block)
        least = turn * self.length + first_query[:, None] - last_key
        greatest = turn * self.length + last_query[:, None] - first_key
        return np.argwhere(self.mask.allows_any(least, greatest)).astype(np.int32)

    def turns(self) -> int:
        """The number of turns. A window ends the ring once the keys are too far back."""
        if self.mask.window is None:
            return self.ring_size
        return min(self.ring_size, 1 + -(-(self.mask.window - 1) // self.length))

    def _ends(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        first = np.arange(0, self.length, block)
        return first, np.minimum(first + block, self.length) - 1


def make_schedule(
    mask: Mask, length: int, block_size: int, *, ring_size: int = 1, cut_queries: bool = True
) -> Schedule:
    """A schedule with equal blocks of at most `block_size`, which need the least padding."""
    if is_symbolic(length):
        return Schedule(mask, length, length, block_size, ring_size)
    count = -(-length // block_size)
    block = -(-length // count)
    # Where nothing can be skipped, whole queries make fewer and larger products.
    return Schedule(
        mask, length, block if cut_queries and mask.causal else length, block, ring_size
    )


def visit_pairs(schedule: Schedule, visit: Visit, staying: Any, moving: Any) -> tuple[Any, Any]:
    """Apply `visit` to every visible pair. After each turn, `moving` goes to the next device."""

    def sweep(pairs: np.ndarray, state: Any) -> Any:
        if len(pairs) == 1:  # Constant indices let XLA drop the slicing.
            return visit(*state, *pairs[0])
        return jax.lax.scan(lambda state, pair: (visit(*state, *pair), None), state, (*pairs.T,))[0]

    if is_symbolic(schedule.length):
        # A model exported for any length has no list of pairs. Its queries meet every block.
        blocks = jnp.arange(-(-schedule.length // schedule.key_block))
        start = (staying, moving)
        return jax.lax.scan(lambda state, j: (visit(*state, 0, j), None), start, blocks)[0]
    if schedule.ring_size == 1:
        return sweep(schedule.pairs(0), (staying, moving))

    def take_turn(pairs: np.ndarray, may_wrap: bool, turn: jax.Array, state: Any) -> Any:
        if may_wrap and schedule.mask.causal:
            # Keys that came round the end of the ring are later than all of this device's queries.
            earlier = jax.lax.axis_index("context") >= turn
            state = jax.lax.cond(earlier, functools.partial(sweep, pairs), lambda x: x, state)
        else:
            state = sweep(pairs, state)
        return state[0], _shift(schedule, state[1], 1)

    # Turns with the same pairs share a loop. There are at most four: the device's own keys, keys in
    # full view, and two for the edge of a window.
    state = (staying, moving)
    for _, alike in itertools.groupby(
        range(schedule.turns()), lambda t: schedule.pairs(t).tobytes()
    ):
        turns = list(alike)
        body = functools.partial(take_turn, schedule.pairs(turns[0]), turns[-1] > 0)
        state = jax.lax.fori_loop(turns[0], turns[-1] + 1, body, state)
    return state


def send_home(schedule: Schedule, moved: Any) -> Any:
    """Return what `visit_pairs` moved to the device that it started on."""
    remaining = schedule.ring_size - schedule.turns()
    return _shift(schedule, moved, remaining) if remaining else moved


def _shift(schedule: Schedule, arrays: Any, steps: int) -> Any:
    size = schedule.ring_size
    return jax.lax.ppermute(arrays, "context", [(i, (i + steps) % size) for i in range(size)])
