"""Compact forms of a frozen kernel: 8-bit, NF4 and four sparse formats.

A codec turns a kernel of (inputs, outputs) into named arrays. `encode` takes NumPy or JAX arrays
and stays in that library, so that weights can be encoded on the host as they are read.
"""

import abc
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from raytrain.errors import ConfigError, did_you_mean
from raytrain.models.layers import Axis

Parts = Mapping[str, Any]
Shape = tuple[int, int]
SPARSE_FORMATS = ("bcoo", "bcsr", "coo", "csr")
NF4_BLOCK = 64
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0),
    ],
    np.float32,
)


class Codec(abc.ABC):
    """One way to store a kernel. A layer's variables are named after the parts."""

    @abc.abstractmethod
    def encode(self, kernel: Any) -> Parts:
        """The arrays to store."""

    @abc.abstractmethod
    def decode(self, parts: Parts, shape: Shape) -> Any:
        """The kernel that the parts stand for."""

    def axes(self, inputs: Axis, outputs: Axis) -> Mapping[str, tuple[Axis, ...]]:
        """Mesh axes of the parts, from the kernel's. Parts left out get the trainer's default."""
        return {}

    def multiply(self, x: jax.Array, parts: Parts, shape: Shape) -> jax.Array:
        """`x @ kernel`, in the type of `x`."""
        # Decode again in the backward pass: to keep the decoded kernel would undo the saving.
        product = jax.checkpoint(lambda x, parts: x @ self.decode(parts, shape).astype(x.dtype))
        return product(x, parts)


@dataclass(frozen=True)
class Plain(Codec):
    """The kernel as it is."""

    def encode(self, kernel: Any) -> Parts:
        return {"kernel": kernel}

    def decode(self, parts: Parts, shape: Shape) -> Any:
        return parts["kernel"]

    def axes(self, inputs: Axis, outputs: Axis) -> Mapping[str, tuple[Axis, ...]]:
        return {"kernel": (inputs, outputs)}


@dataclass(frozen=True)
class Int8(Codec):
    """One byte for each weight, and a scale for each row. The error is at most half a scale."""

    def encode(self, kernel: Any) -> Parts:
        xp = kernel.__array_namespace__()
        scales = abs(kernel).max(-1, keepdims=True) / 127
        codes = xp.round(kernel / xp.where(scales == 0, 1, scales))
        return {"int8_codes": codes.astype(xp.int8), "int8_scales": scales}

    def decode(self, parts: Parts, shape: Shape) -> Any:
        return parts["int8_codes"] * parts["int8_scales"]

    def axes(self, inputs: Axis, outputs: Axis) -> Mapping[str, tuple[Axis, ...]]:
        return {"int8_codes": (inputs, outputs), "int8_scales": (inputs, None)}


@dataclass(frozen=True)
class NF4(Codec):
    """Four bits for each weight, and a scale for each block of 64 along a row."""

    def encode(self, kernel: Any) -> Parts:
        xp = kernel.__array_namespace__()
        rows, columns = kernel.shape
        blocks = xp.pad(kernel, ((0, 0), (0, -columns % NF4_BLOCK))).reshape(rows, -1, NF4_BLOCK)
        scales = abs(blocks).max(-1, keepdims=True)
        unit = (blocks / xp.where(scales == 0, 1, scales)).reshape(rows, -1)
        borders = (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2
        levels: Any = sum((unit > border).astype(xp.uint8) for border in borders)
        return {"nf4_codes": levels[:, ::2] << 4 | levels[:, 1::2], "nf4_scales": scales[..., 0]}

    def decode(self, parts: Parts, shape: Shape) -> Any:
        codes = parts["nf4_codes"]
        xp = codes.__array_namespace__()
        levels = xp.stack([codes >> 4, codes & 15], -1).reshape(shape[0], -1, NF4_BLOCK)
        blocks = xp.asarray(NF4_LEVELS)[levels] * parts["nf4_scales"][..., None]
        return blocks.reshape(shape[0], -1)[:, : shape[1]]

    def axes(self, inputs: Axis, outputs: Axis) -> Mapping[str, tuple[Axis, ...]]:
        return {"nf4_codes": (inputs, outputs), "nf4_scales": (inputs, None)}


@dataclass(frozen=True)
class Sparse(Codec):
    """The largest weights only, as a matrix of `jax.experimental.sparse`.

    That matrix is the kernel's transpose, since only BCOO can stand on the right of a product.
    """

    format: str
    density: float

    def encode(self, kernel: Any) -> Parts:
        xp = kernel.__array_namespace__()
        inputs, outputs = kernel.shape
        flat = kernel.T.reshape(-1)
        count = max(1, round(self.density * flat.size))
        kept = xp.sort(xp.argsort(-abs(flat), stable=True)[:count]).astype(xp.int32)
        parts = {"sparse_values": flat[kept], "sparse_columns": kept % inputs}
        if self.format.endswith("coo"):
            return {**parts, "sparse_rows": kept // inputs}
        starts = xp.searchsorted(kept // inputs, xp.arange(outputs + 1))
        return {**parts, "sparse_row_starts": starts.astype(xp.int32)}

    def decode(self, parts: Parts, shape: Shape) -> Any:
        return self._matrix(parts, shape).todense().T

    def multiply(self, x: jax.Array, parts: Parts, shape: Shape) -> jax.Array:
        values = parts["sparse_values"].astype(x.dtype)
        matrix = self._matrix({**parts, "sparse_values": values}, shape)
        return (matrix @ x.reshape(-1, shape[0]).T).T.reshape(*x.shape[:-1], shape[1])

    def _matrix(self, parts: Parts, shape: Shape) -> Any:
        from jax.experimental import sparse

        values, columns = parts["sparse_values"], parts["sparse_columns"]
        if self.format == "bcoo":
            indices = jnp.stack([parts["sparse_rows"], columns], -1)
            return sparse.BCOO((values, indices), shape=shape[::-1], indices_sorted=True)
        if self.format == "coo":
            rows = parts["sparse_rows"]
            return sparse.COO((values, rows, columns), shape=shape[::-1], rows_sorted=True)
        kind = sparse.BCSR if self.format == "bcsr" else sparse.CSR
        return kind((values, columns, parts["sparse_row_starts"]), shape=shape[::-1])


def codec_of(parts: Collection[str]) -> Codec:
    """A codec that decodes the arrays of these names."""
    if "sparse_values" in parts:
        return Sparse("bcoo" if "sparse_rows" in parts else "bcsr", 1)
    return Int8() if "int8_codes" in parts else NF4() if "nf4_codes" in parts else Plain()


def make_codec(storage: str | None, density: float = 0.25) -> Codec:
    """The codec for "8bit", "nf4" or a sparse format, which keeps `density` of the weights."""
    if storage in SPARSE_FORMATS:
        if not 0 < density <= 1:
            raise ConfigError(f"density must be above 0 and at most 1; got {density}.")
        return Sparse(storage, density)
    dense = {"none": Plain(), "8bit": Int8(), "nf4": NF4()}
    name = (storage or "none").lower()
    if name not in dense:
        advice = did_you_mean(name, [*dense, *SPARSE_FORMATS])
        raise ConfigError(f"'{storage}' is not a way to store frozen weights. {advice}")
    return dense[name]
