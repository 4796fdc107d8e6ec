"""Patches to Flax that last for one trace: to accept traced arrays, and to find sown values.

A sown value is an output of one forward pass, and no part of the model's state.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import linen, nnx
from flax.nnx.pytreelib import DATA_REGISTRY

from raytrain.models import graph

_CHANGING = threading.RLock()
"""Held while Flax is patched, since a patch is seen by every thread."""


@contextlib.contextmanager
def tracers_as_data() -> Iterator[None]:
    """Has a module treat a traced array as it would a real one. Flax takes it for a setting."""
    with _CHANGING:
        added = set(jax.core.Tracer.__subclasses__()) - DATA_REGISTRY
        DATA_REGISTRY.update(added)
        try:
            yield
        finally:
            DATA_REGISTRY.difference_update(added)


@contextlib.contextmanager
def _observing(owner: type, method: str, observer: Callable[..., None]) -> Iterator[None]:
    """Calls `observer` before each call of a method that `owner` defines, with its arguments."""
    with _CHANGING:
        original = vars(owner)[method]

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            observer(*args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, method, observed)
        try:
            yield
        finally:
            setattr(owner, method, original)


@contextlib.contextmanager
def noting_sown() -> Iterator[set[tuple[type, str]]]:
    """Collects the type and name of each variable that `sow` creates, in NNX or in Linen."""
    sown: set[tuple[type, str]] = set()

    def note(kind: type | str, name: str) -> None:
        if isinstance(kind, str):
            kind = nnx.variable_type_from_name(kind, allow_register=True)
        if not issubclass(kind, nnx.Param | nnx.BatchStat):
            sown.add((kind, name))

    def in_linen(module: linen.Module, col: str, name: str, *_: Any, **__: Any) -> None:
        if module.scope is not None and not module.has_variable(col, name):
            note(col, name)

    def in_nnx(module: nnx.Module, variable_type: Any, name: str, *_: Any, **__: Any) -> None:
        if not hasattr(module, name):
            note(variable_type, name)

    with _observing(linen.Module, "sow", in_linen), _observing(nnx.Module, "sow", in_nnx):
        yield sown


def remove_sown(model: nnx.Module, sown: set[tuple[type, str]]) -> set[str]:
    """Delete the variables that `noting_sown` has collected. Returns their arrays' paths."""
    before = {path for path, _, _ in graph.leaves(model)}
    nodes = dict(nnx.iter_graph(model))
    for parts, node in nodes.items():
        if parts and (type(node), parts[-1]) in sown:
            if isinstance(owner := nodes[parts[:-1]], dict):
                del owner[parts[-1]]
            else:
                delattr(owner, str(parts[-1]))
    return before - {path for path, _, _ in graph.leaves(model)}
