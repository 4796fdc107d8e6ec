"""`rt.generate`: text from a causal language model."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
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

_COUNT = "iu", lambda n: n >= 0, "a whole number of at least 0"
_NUMBERS: dict[str, tuple[str, Callable[[Any], Any], str]] = {
    "count": _COUNT,
    "window": _COUNT,
    "seed": ("iu", lambda n: True, "a whole number"),
    "temperature": ("iuf", lambda x: x >= 0, "a number of at least 0"),
    "top_p": ("iuf", lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
}
"""For each argument: NumPy's kinds of number that it takes, a test, and both in words."""

_extend_decoder = jax.jit(extend, static_argnums=(0, 1))


def generate(
    model: nnx.Module,
    prompt: Sequence[int] | Sequence[Sequence[int]],
    count: int,
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
    stop_tokens: int | Iterable[int] | None = None,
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
    _check_numbers(count=count, temperature=temperature, top_p=top_p, seed=seed, window=window or 0)
    given = _as_list(prompt)
    is_batch = bool(given) and np.ndim(given[0]) > 0
    prompts = [_ids(each, "a prompt", model) for each in (given if is_batch else [prompt])]
    stops = _stop_ids(stop_tokens, model)
    longest = max(map(len, prompts))
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", longest + count)
    shape = Shape(
        int(count),
        window=int(min(window or limit, longest + count)),
        uses_cache=is_plain_language_model(model),
        uses_top_p=bool(top_p < 1 and temperature > 0),
        is_ragged=longest > min(map(len, prompts)),
    )
    request = Request(
        prompts=np.stack([np.pad(each, (longest - len(each), 0)) for each in prompts]),
        starts=np.array([longest - len(each) for each in prompts], np.int32),
        stop_tokens=np.array(stops, np.int32),
        temperature=np.float32(temperature),
        top_p=np.float32(top_p),
        seed=np.uint32(int(seed) % 2**32),
    )
    rows = _run(model, shape, request).tolist() if count else [[] for _ in prompts]
    ends = (next((n + 1 for n, token in enumerate(row) if token in stops), count) for row in rows)
    results = [row[:end] for row, end in zip(rows, ends, strict=True)]
    return results if is_batch else results[0]


def _check_numbers(**given: Any) -> None:
    for name, value in given.items():
        kind, is_valid, expected = _NUMBERS[name]
        if not (np.ndim(value) == 0 and np.asarray(value).dtype.kind in kind and is_valid(value)):
            raise ConfigError(f"generate: {name} must be {expected}, not {value!r}.")


def _as_list(given: Any) -> list[Any]:
    """Empty for what cannot hold token ids."""
    return (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else []
    )


def _ids(given: Any, what: str, model: nnx.Module) -> np.ndarray:
    ids = np.array(_as_list(given))
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ConfigError(f"generate needs {what} of one or more token ids; got {given!r:.60}.")
    try:
        getattr(model, "check_batch", lambda batch: None)({"tokens": ids})
    except ConfigError as error:
        raise ConfigError(f"generate was given {what} that the model refuses. {error}") from None
    return ids.astype(np.int32)


def _stop_ids(given: Any, model: nnx.Module) -> list[int]:
    if given is None:
        return []
    stops = [*given] if isinstance(given, Iterable) else [given]
    return _ids(stops, "stop tokens", model).tolist() if stops else []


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
