"""`rt.generate`: text from a causal language model."""

import functools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from raytrain.errors import ConfigError
from raytrain.models import graph
from raytrain.models.decoder.models import is_plain_language_model
from raytrain.models.generation import Request, Shape, extend

GATHERED_BYTES = 64 * 2**20
"""A model up to this size is gathered once, so that the devices need not talk for each token."""

_extend_decoder = jax.jit(extend, static_argnums=(0, 1))


def generate(
    model: nnx.Module,
    prompt: Sequence[int] | Sequence[Sequence[int]],
    count: int,
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
    stop_tokens: int | Iterable[int] = (),
    seed: int = 0,
    window: int | None = None,
) -> list[Any]:
    """The `count` token ids that follow `prompt`. For a list of prompts, a list of those.

    A temperature of 0 takes the likeliest token. Otherwise it is drawn from the fewest likeliest
    ones whose probabilities add up to `top_p`. A result ends early with one of `stop_tokens`.

    Each token is predicted from the last `window` before it, by default the model's
    `max_position_embeddings`. Up to that length, a built-in decoder caches its keys and values.
    In a callback, every rank must call this, with the same arguments.
    """
    is_batch = len(prompt) > 0 and np.ndim(prompt[0]) > 0
    prompts = [_ids(each, model) for each in (prompt if is_batch else [prompt])]
    if count < 0 or not temperature >= 0 or not 0 < top_p <= 1 or (window or 0) < 0:
        raise ConfigError(
            "generate needs a count, a temperature and a window of at least 0, and a top_p above 0 "
            "and at most 1."
        )
    is_one = isinstance(stop_tokens, numbers.Integral)
    stops = [stop_tokens] if is_one else list(stop_tokens)  # type: ignore[arg-type]
    stops = _ids(stops, model).tolist() if stops else []
    longest = max(map(len, prompts))
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", longest + count)
    shape = Shape(
        count,
        window=min(window or limit, longest + count),
        uses_cache=is_plain_language_model(model),
        uses_top_p=top_p < 1 and temperature > 0,
        is_ragged=longest > min(map(len, prompts)),
    )
    request = Request(
        prompts=np.stack([np.pad(each, (longest - len(each), 0)) for each in prompts]),
        starts=np.array([longest - len(each) for each in prompts], np.int32),
        stop_tokens=np.array(stops, np.int32),
        temperature=np.float32(temperature),
        top_p=np.float32(top_p),
        seed=np.uint32(seed % 2**32),
    )
    rows = _run(model, shape, request).tolist() if count else [[] for _ in prompts]
    ends = (next((n + 1 for n, token in enumerate(row) if token in stops), count) for row in rows)
    results = [row[:end] for row, end in zip(rows, ends, strict=True)]
    return results if is_batch else results[0]


def _ids(given: Any, model: nnx.Module) -> np.ndarray:
    ids = np.array([] if isinstance(given, str) else list(given))
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ConfigError(
            "generate needs a prompt of one or more token ids, or a list of such prompts, and stop "
            f"tokens that are ids too; got {given!r:.60}."
        )
    if check := getattr(model, "check_batch", None):
        check({"tokens": ids})
    return ids.astype(np.int32)


def _run(model: nnx.Module, shape: Shape, request: Request) -> np.ndarray:
    structure, state = nnx.split(model)
    arrays = [value for _, _, value in graph.leaves(model) if isinstance(value, jax.Array)]
    shardings = (array.sharding for array in arrays)
    mesh: Any = next((each.mesh for each in shardings if isinstance(each, NamedSharding)), None)
    if mesh is not None and sum(array.nbytes for array in arrays) <= GATHERED_BYTES:
        with jax.set_mesh(mesh):
            whole = jax.jit(_unchanged, out_shardings=NamedSharding(mesh, PartitionSpec()))(state)
        state, mesh = jax.tree.map(lambda array: array.addressable_data(0), whole), None
    # A decoder's program is kept for the next call. Another model need not be hashable.
    run = _extend_decoder if shape.uses_cache else _compiled_anew
    with jax.set_mesh(mesh):
        return np.asarray(run(structure, shape, state, request).addressable_data(0))


def _unchanged(state: Any) -> Any:
    return state


def _compiled_anew(structure: Any, shape: Shape, state: Any, request: Request) -> jax.Array:
    return jax.jit(functools.partial(extend, structure, shape))(state, request)
