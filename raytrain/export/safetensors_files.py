"""Writes safetensors files a tensor at a time. The library itself needs a whole file in memory.

A file is the length of its header in eight bytes, the header in JSON, and the tensors' bytes.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from loguru import logger

from raytrain.errors import ConfigError
from raytrain.export.output import Output
from raytrain.models.hf_files import INDEX_SUFFIX, SAFETENSORS
from raytrain.models.serving import as_json

FILE_BYTES = 5 * 10**9
_CODES = {
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    "bool": "BOOL",
    "complex64": "C64",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
}


class Tensor(NamedTuple):
    """An array that is not read until it is written."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Any]


def write_shards(
    output: Output, tensors: Sequence[Tensor], dtype: str, metadata: Mapping[str, str], limit: int
) -> None:
    """One file, or files of at most `limit` bytes with an index, as `transformers` names them."""
    groups: list[list[Tensor]] = [[]]
    total = size = 0
    for tensor in tensors:
        if groups[-1] and size + _bytes(tensor, dtype) > limit:
            groups, size = [*groups, []], 0
        groups[-1].append(tensor)
        size, total = size + _bytes(tensor, dtype), total + _bytes(tensor, dtype)
    if len(groups) == 1:
        return write_file(output, SAFETENSORS, tensors, dtype, metadata)
    homes: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        filename = f"model-{number:05}-of-{len(groups):05}.safetensors"
        write_file(output, filename, group, dtype, metadata)
        homes |= {tensor.name: filename for tensor in group}
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    return output.write(SAFETENSORS + INDEX_SUFFIX, [as_json(index)])


def write_file(
    output: Output, name: str, tensors: Sequence[Tensor], dtype: str, metadata: Mapping[str, str]
) -> None:
    """Write one file, with its floating-point tensors in `dtype`."""
    # With the widest types first, every tensor is aligned.
    tensors = sorted(tensors, key=lambda tensor: -_file_type(tensor, dtype).itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for tensor in tensors:
        code, end = _CODES[_file_type(tensor, dtype).name], offset + _bytes(tensor, dtype)
        header[tensor.name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def pieces() -> Iterator[bytes | memoryview]:
        yield len(text).to_bytes(8, "little") + text
        for tensor in tensors:
            array = cast(np.asarray(tensor.read()), _file_type(tensor, dtype), tensor.name)
            assert array.shape == tensor.shape, tensor.name
            yield array.ravel().view(np.uint8).data
            del array

    output.write(name, pieces())


def cast(array: np.ndarray, dtype: Any, name: str) -> np.ndarray:
    """`array` in `dtype`, with a warning if that turns a finite value infinite."""
    with np.errstate(over="ignore"):
        result = np.asarray(array, dtype, order="C")
    if result.dtype != array.dtype and (np.isinf(result) & np.isfinite(array)).any():
        logger.warning(
            f"Values of {name} are too large for {result.dtype}, and are exported as infinite."
        )
    return result


def _file_type(tensor: Tensor, dtype: str) -> np.dtype:
    """The type that a tensor is written in: `dtype` for floats, and at least a byte for ints."""
    if jnp.issubdtype(tensor.dtype, jnp.floating):
        return jnp.dtype(dtype)
    if jnp.issubdtype(tensor.dtype, jnp.integer) and jnp.iinfo(tensor.dtype).bits < 8:
        return np.dtype(np.int8 if jnp.iinfo(tensor.dtype).min else np.uint8)
    if tensor.dtype.name not in _CODES:
        raise ConfigError(f"'{tensor.name}' is {tensor.dtype}, which safetensors cannot hold.")
    return tensor.dtype


def _bytes(tensor: Tensor, dtype: str) -> int:
    return math.prod(tensor.shape) * _file_type(tensor, dtype).itemsize
