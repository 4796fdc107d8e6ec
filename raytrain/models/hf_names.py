"""The names that a model's arrays have in Hugging Face's files."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

_STACKED_LAYERS = re.compile(r"(^|/)layers/(?!\d+/)")
_STACKED_EXPERTS = re.compile(r"(^|/)experts/(?=(gate|up|down)_proj/kernel$)")
_IN_EXPERT_LAYER = re.compile(r"(^|\.)mlp\.(gate\.|experts\.)")


def stacked_axes(path: str, shape: tuple[int, ...]) -> int:
    """How many leading axes of the array at `path` count layers and experts."""
    return len(_stacks(path, shape))


def _stacks(path: str, shape: tuple[int, ...]) -> list[re.Pattern[str]]:
    found = [_STACKED_LAYERS] if _STACKED_LAYERS.search(path) else []
    has_experts = _STACKED_EXPERTS.search(path) and len(shape) == len(found) + 3
    return [*found, _STACKED_EXPERTS] if has_experts else found


def module_names(path: str, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], str]]:
    """For each layer and expert that an array stacks: its index, and its module's dotted name."""
    patterns = _stacks(path, shape)
    for index in np.ndindex(shape[: len(patterns)]):
        numbered = path
        for pattern, number in zip(patterns, index, strict=True):
            numbered = pattern.sub(rf"\g<0>{number}/", numbered, count=1)
        yield index, numbered.rpartition("/")[0].replace("/", ".")


def tensor_name(module: str, leaf: str) -> str:
    """PyTorch calls a layer's main array `weight`, whatever the layer."""
    return f"{module}.{'weight' if leaf in ('kernel', 'embedding', 'scale') else leaf}".strip(".")


def in_family(name: str, tensor_names: Mapping[str, str]) -> str:
    """A tensor's name in a family that has its own words for the parts of an expert layer."""
    if not _IN_EXPERT_LAYER.search(name):
        return name
    return ".".join(tensor_names.get(part, part) for part in name.split("."))
