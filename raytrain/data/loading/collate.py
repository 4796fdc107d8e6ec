"""Reads examples and stacks them into batches that all have one structure, shape and dtype."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from raytrain.data.base import is_grain, reads_batches
from raytrain.errors import ConfigError

_SAME_SHAPE = "Pad or crop in the source, so that all examples have the same shapes."
_NUMBERS = "Examples hold only numbers and arrays of numbers: encode it, or leave it out."


class _Signature(NamedTuple):
    structure: Any
    fields: list[tuple[str, tuple[int, ...], np.dtype]]
    origin: str


def read(
    source: Any, indices: np.ndarray, label: str, reading: Callable[[str], None] | None = None
) -> Any:
    """The stacked examples at `indices`, which may lie in any epoch.

    `label` names the source in errors. `reading` is told the name of each example before it is
    read.
    """
    # Grain takes the epoch from the index, so that `random_map` differs from one to the next.
    if not is_grain(source):
        indices = indices % len(source)
    if reads_batches(source):
        if reading:
            reading(f"the batch with example {indices[0]} of {label}")
        return source.read_batch(indices)
    examples = []
    try:
        for index in indices.tolist():
            if reading:
                reading(f"example {index} of {label}")
            examples.append(source[index])
    except StopIteration as error:  # It would pass for the end of the data.
        raise RuntimeError(f"example {index} of {label} raised StopIteration") from error
    except Exception as error:
        error.add_note(f"Raised while reading example {index} of {label}.")
        raise
    return stack(examples, lambda row: f"{indices[row]} of {label}")


def stack(examples: list[Any], which: Callable[[int], str]) -> Any:
    """A batch of the examples. `which(row)` names one in an error, such as "7 of the source"."""
    return _stack(examples, "", which)


def copied(example: Any) -> Any:
    """The example in arrays of its own. What is no array of numbers is left for `stack` to name."""
    if isinstance(example, Mapping):
        return {key: copied(value) for key, value in example.items()}
    if isinstance(example, tuple):
        return getattr(example, "_make", tuple)(map(copied, example))
    try:
        array = np.array(example)
    except (ValueError, TypeError):
        return example
    return array if _numeric(array.dtype) else example


def _stack(values: list[Any], path: str, which: Callable[[int], str]) -> Any:
    """Stack one field of every example. Dicts and tuples nest; a list of numbers is an array."""
    first = values[0]
    if (keys := _keys(first)) is None:
        try:
            array = np.array(values)
        except (ValueError, TypeError):
            array = None
        if array is None or not _numeric(array.dtype):
            raise _find_fault(values, path, which)
        return array
    kind = Mapping if isinstance(first, Mapping) else (tuple, list)
    try:
        if not all(isinstance(value, kind) and len(value) == len(keys) for value in values):
            raise _find_fault(values, path, which)
        columns = [[value[key] for value in values] for key in keys]
    except KeyError:
        raise _find_fault(values, path, which) from None
    stacked = [_stack(c, f"{path}[{k!r}]", which) for k, c in zip(keys, columns, strict=True)]
    if kind is Mapping:
        return dict(zip(keys, stacked, strict=True))
    return first._make(stacked) if hasattr(first, "_make") else tuple(stacked)


def _keys(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return list(value)
    return list(range(len(value))) if isinstance(value, tuple) else None


def _numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or (dtype.kind == "V" and jax.dtypes.issubdtype(dtype, np.number))


def _find_fault(values: list[Any], path: str, which: Callable[[int], str]) -> ConfigError:
    """The error that names the example at fault, once stacking has failed. This is slow."""
    at = f" at {path}" if path else ""
    forms = []
    for row, value in enumerate(values):
        if value is None and not path:
            return ConfigError(
                f"Example {which(row)} is None. If that comes from Grain's `filter`: it leaves "
                "holes, and every index must give an example. Filter before indexing, for "
                "instance by making a list of the indices to keep."
            )
        if (keys := _keys(value)) is not None:
            forms.append(f"the fields {sorted(keys, key=str)}")
        else:
            try:
                array = np.asarray(value)
            except (ValueError, TypeError):
                return ConfigError(f"Example {which(row)} has a ragged list{at}. {_SAME_SHAPE}")
            if not _numeric(array.dtype):
                return ConfigError(
                    f"Example {which(row)} has the {type(value).__name__} {value!r:.40}{at}. "
                    f"{_NUMBERS}"
                )
            forms.append(f"shape {array.shape}")
        if forms[row] != forms[0]:
            return ConfigError(
                f"Example {which(row)} has {forms[row]}{at}, but example {which(0)} has "
                f"{forms[0]}. Every example needs the same fields. {_SAME_SHAPE}"
            )
    return ConfigError(f"The examples from {which(0)} on mix types{at}. {_NUMBERS}")


class Uniform:
    """Makes every batch match the first in structure, shapes and dtypes, as the step needs."""

    def __init__(self) -> None:
        self._signature: _Signature | None = None

    def __call__(self, batch: Any, first: str) -> Any:
        """`first` names the batch's first example in an error, such as "7 of the source"."""
        leaves, structure = jax.tree.flatten(batch)
        if self._signature is None:
            self._signature = _signature(batch, first)
        expected, fields, origin = self._signature
        if structure != expected:
            found = [path for path, _, _ in _signature(batch, first).fields]
            raise ConfigError(
                f"Example {first} has the fields {', '.join(found)}, but example "
                f"{origin} has {', '.join(f[0] for f in fields)}. Give all the same fields."
            )
        for i, (leaf, (path, shape, dtype)) in enumerate(zip(leaves, fields, strict=True)):
            if leaf.shape[1:] != shape:
                raise ConfigError(
                    f"Example {first} has shape {leaf.shape[1:]} at {path}, but "
                    f"example {origin} has shape {shape}. {_SAME_SHAPE}"
                )
            if leaf.dtype != dtype:
                leaves[i] = leaf.astype(dtype)
                if dtype.kind in "biu" and not np.array_equal(leaves[i], leaf):
                    raise ConfigError(
                        f"The batch with example {first} has {leaf.dtype} values at "
                        f"{path} that do not fit the {dtype} of example {origin}. Give the field "
                        "one NumPy dtype that holds them all (JAX keeps 32 bits by default)."
                    )
        return jax.tree.unflatten(structure, leaves)


def _signature(batch: Any, origin: str) -> _Signature:
    leaves, structure = jax.tree.flatten_with_path(batch)
    if not leaves:
        raise ConfigError(f"Example {origin} has no fields: give it at least one array.")
    fields = []
    for path, leaf in leaves:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("=")))
        fields.append((jax.tree_util.keystr(path) or "its top level", leaf.shape[1:], dtype))
    return _Signature(structure, fields, origin)


def interleave(batches: Sequence[Any], rows: Sequence[Any]) -> Any:
    """One batch in which each of `batches` fills its `rows`."""
    if len(batches) == 1:
        return batches[0]
    order = np.argsort(np.concatenate(rows))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[order], *batches)
