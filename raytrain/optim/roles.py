"""What a parameter is for, and the matrices or vectors that its axes hold."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax

from raytrain.axes import Spec

Shape = tuple[int, ...]
Kind = Literal["matrix", "embedding", "head", "vector"]

HEAD_NAME = re.compile(r"(.*_)?head|classifier|logits|unembed(ding)?|readout", re.IGNORECASE)
_EMBEDDING_NAME = re.compile(r"embed|(^|[/_])(emb|wte|wpe|pos|positions?)($|[/_])", re.IGNORECASE)
_VECTOR_NAME = re.compile(r"(^|/)(bias|scale)$")


@dataclasses.dataclass(frozen=True)
class Role:
    """A parameter's purpose. Its axes are ordered: stacked layers, inputs, outputs."""

    kind: Kind
    stacked: int = 0
    """How many leading axes count independent layers."""
    inputs: int | None = None
    """How many axes after those are inputs. None is a tensor, such as a convolution's kernel:
    rules that need a matrix take its last axis as the output, and others keep its axes apart."""
    spec: Spec | None = dataclasses.field(default=None, repr=False)
    """How the parameter is sharded, if that is known. It changes where work is done, not what."""

    def layers(self, shape: Shape) -> int:
        """How many layers are stacked."""
        return math.prod(shape[: self.stacked])

    def flat(self, shape: Shape) -> Shape:
        """One layer's shape as a vector or as an (inputs, outputs) matrix."""
        own = shape[self.stacked :]
        if self.kind == "vector" or len(own) < 2:
            return (math.prod(own),)
        split = self.inputs or len(own) - 1
        return (math.prod(own[:split]), math.prod(own[split:]))

    def axes(self, shape: Shape) -> Shape:
        """One layer's shape: as `flat`, except that a tensor keeps its axes."""
        flat = self.flat(shape)
        return shape[self.stacked :] if self.inputs is None and len(flat) == 2 else flat


Roles = Mapping[str, Role] | Callable[[str, Shape], Role]
"""Roles by path, where those left out are guessed, or a function of the path and shape."""


def guess_role(path: str, shape: Shape, stacked: int = 0) -> Role:
    """The role that a parameter's name and shape suggest."""
    stacked = min(stacked, len(shape))
    if sum(size > 1 for size in shape[stacked:]) < 2 or _VECTOR_NAME.search(path):
        return Role("vector", stacked)
    if any(HEAD_NAME.fullmatch(name) for name in path.split("/")[-2:]):
        return Role("head", stacked)
    return Role("embedding" if _EMBEDDING_NAME.search(path) else "matrix", stacked)


def role_of(roles: Roles | None, path: str, shape: Shape) -> Role:
    """The role that `roles` gives a parameter, or else a guess."""
    if callable(roles):
        return roles(path, shape)
    return (roles or {}).get(path) or guess_role(path, shape)


def path_of(keys: jax.tree_util.KeyPath) -> str:
    """A leaf's path, written `layers/0/kernel` whether or not an NNX variable wraps the leaf."""
    if keys and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def map_roles(fn: Callable[..., Any], roles: Roles | None, tree: Any, *rest: Any) -> Any:
    """`jax.tree.map`, with each leaf's role as the first argument."""
    return jax.tree.map_with_path(
        lambda keys, x, *others: fn(role_of(roles, path_of(keys), jax.numpy.shape(x)), x, *others),
        tree,
        *rest,
    )
