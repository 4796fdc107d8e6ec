"""The program that generates: a loop on the devices that adds a token to every row at each trip.

Prompts are padded on the left, so that every row's next token has the same *place*.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from raytrain.models.decoder.cache import Cache
from raytrain.models.layers import constrain

Array = jax.Array


class Shape(NamedTuple):
    """What a compiled program depends on, besides the model and the size of the prompts."""

    new_tokens: int
    window: int
    uses_cache: bool
    uses_top_p: bool
    is_ragged: bool


class Request(NamedTuple):
    """What may change from call to call."""

    prompts: Any
    starts: Any
    """For each row, the place of its first token."""
    stop_tokens: Any
    temperature: Any
    top_p: Any
    seed: Any


class _Progress(NamedTuple):
    tokens: Array
    place: Array
    """That of the next token."""
    has_stopped: Array


def extend(structure: nnx.GraphDef, shape: Shape, state: nnx.State, request: Request) -> Array:
    """The next tokens of each row, (batch, new_tokens). What follows a stop token means nothing."""
    batch, first = request.prompts.shape
    end = first + shape.new_tokens

    def model() -> Any:
        return nnx.merge(structure, state, copy=True)

    def add_token(progress: _Progress, logits: Array) -> _Progress:
        token = constrain(_choose(logits, progress.place, shape, request), None)
        stops = (token[:, None] == request.stop_tokens).any(1)
        tokens = progress.tokens.at[:, progress.place].set(token)
        return _Progress(tokens, progress.place + 1, progress.has_stopped | stops)

    def goes_on(progress: _Progress, until: int) -> Array:
        return (progress.place < until) & ~progress.has_stopped.all()

    # A window may reach past the last place, where nothing sees what it holds.
    tokens = jnp.pad(request.prompts, ((0, 0), (0, shape.new_tokens + shape.window)))
    progress = _Progress(tokens, jnp.int32(first), jnp.zeros(batch, bool))
    cached_end = min(end, shape.window + 1) if shape.uses_cache else 0
    if cached_end > first:
        logits, cache = _read_prompts(model(), shape, request, cached_end - 1)

        def from_cache(carry: tuple[_Progress, Cache]) -> tuple[_Progress, Cache]:
            progress, cache = carry
            logits, cache = _last_logits(
                model(), progress.tokens[:, progress.place - 1, None], cache
            )
            return add_token(progress, logits), cache

        start = add_token(progress, logits), cache
        progress, _ = jax.lax.while_loop(lambda c: goes_on(c[0], cached_end), from_cache, start)
    if cached_end < end:
        progress = jax.lax.while_loop(
            lambda progress: goes_on(progress, end),
            lambda progress: add_token(progress, _afresh(model(), progress, shape, request)),
            progress,
        )
    return constrain(progress.tokens[:, first:end], None, None)


def _read_prompts(model: Any, shape: Shape, request: Request, places: int) -> tuple[Array, Cache]:
    cache = Cache.empty(model.config, request.starts, places, model.model.table().dtype)
    is_token = cache.positions(request.prompts.shape[1]) >= 0
    segment_ids = is_token.astype(jnp.int32) if shape.is_ragged else None
    return _last_logits(model, request.prompts, cache, segment_ids)


def _last_logits(
    model: Any, tokens: Array, cache: Cache, segment_ids: Array | None = None
) -> tuple[Array, Cache]:
    decoded = model.model.decode(tokens, segment_ids, cache=cache)
    return model.logits(decoded.features[:, -1:])[:, 0], decoded.cache


def _afresh(
    model: Callable[[Array], Array], progress: _Progress, shape: Shape, request: Request
) -> Array:
    """The next logits, from a whole pass over each row's window."""
    firsts = jnp.maximum(progress.place - shape.window, request.starts)
    contexts = jnp.take_along_axis(progress.tokens, firsts[:, None] + jnp.arange(shape.window), 1)
    return model(contexts)[jnp.arange(len(firsts)), progress.place - 1 - firsts]


def _choose(logits: Array, place: Array, shape: Shape, request: Request) -> Array:
    """Samples by the Gumbel-max trick. A row's noise depends on its number and its length."""
    logits = logits.astype(jnp.float32)
    if shape.uses_top_p:
        falling = -jnp.sort(-logits)
        probabilities = jax.nn.softmax(falling / request.temperature)
        is_kept = probabilities.cumsum(-1) - probabilities < request.top_p
        least = jnp.where(is_kept, falling, jnp.inf).min(-1, keepdims=True)
        logits = jnp.where(logits >= least, logits, -jnp.inf)

    def noise(row: Array, length: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(request.seed), length)
        key = jax.lax.select(row == 0, key, jax.random.fold_in(key, row))
        return jax.random.gumbel(key, logits.shape[1:])

    noises = jax.vmap(noise)(jnp.arange(len(logits)), place - request.starts)
    return (logits + request.temperature * noises).argmax(-1).astype(jnp.int32)
