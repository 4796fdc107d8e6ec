"""JAX's Pallas attention kernels, behind the common layout. On a CPU they are interpreted."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from raytrain.models import hardware
from raytrain.models.attention.mask import Mask
from raytrain.models.layers import BATCH, axis_size, fit

Array = jax.Array
TRITON_MODULE = "jax.experimental.pallas.ops.gpu.attention"
_TILE = 128
_PADDING = jnp.iinfo(jnp.int32).min


def _kernel(padded_dim: Callable[[int], int]) -> Callable[..., Callable[..., Array]]:
    """Fit a kernel to any shape and mesh.

    Kernels want whole tiles, and XLA cannot partition them. So the length is padded with a segment
    of its own and the heads with zeros, and each device runs the kernel on its rows and heads.
    """

    def decorate(kernel: Callable[..., Array]) -> Callable[..., Array]:
        @functools.wraps(kernel)
        def run(
            q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, block_size: int
        ) -> Array:
            batch, length, _, dim = q.shape
            extra = -length % _TILE
            if extra and segments is None and not mask.causal:
                segments = jnp.zeros((batch, length), jnp.int32)
            if segments is not None:
                segments = segments.astype(jnp.int32)
                segments = jnp.pad(segments, ((0, 0), (0, extra)), constant_values=_PADDING)
            widths = ((0, 0), (0, extra), (0, 0), (0, padded_dim(dim) - dim))
            q, k, v = (jnp.pad(x, widths) for x in (q, k, v))
            sizes = range(_TILE, max(block_size, _TILE) + 1, _TILE)
            block = max(size for size in sizes if (length + extra) % size == 0)
            local: Any = functools.partial(kernel, mask=mask, scale=dim**-0.5, block=block)
            if axis_size(jax.sharding.get_abstract_mesh().axis_names) > 1:
                heads, rows = fit(k.shape, BATCH, None, "tensor", None), fit((batch,), BATCH)
                specs = (heads, heads, heads, rows)
                local = jax.shard_map(local, in_specs=specs, out_specs=heads, check_vma=False)
            return local(q, k, v, segments)[:, :length, :, :dim]

        return run

    return decorate


def _whole_tiles(dim: int) -> int:
    return dim + -dim % _TILE


def _interpreting() -> bool:
    return hardware.backend() == "cpu"


@_kernel(_whole_tiles)
def splash(
    q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, scale: float, block: int
) -> Array:
    """The sparse flash kernel for TPUs, which skips the blocks that the mask hides."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    _, length, heads, _ = q.shape
    of_head: Any
    if mask.window is None:
        of_head = (library.CausalMask if mask.causal else library.FullMask)((length, length))
    else:
        of_head = library.LocalMask((length, length), (mask.window - 1, 0), offset=0)
    blocks = ["q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"]
    sizes: dict[str, Any] = {f"block_{name}": block for name in blocks}
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([of_head] * heads),
        block_sizes=library.BlockSizes(**sizes),
        interpret=_interpreting(),
    )
    ids = None if segments is None else library.SegmentIds(segments, segments)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q * scale, k, v)), ids).swapaxes(1, 2)


@_kernel(_whole_tiles)
def flash_tpu(
    q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, scale: float, block: int
) -> Array:
    """FlashAttention 2 for TPUs."""
    from jax.experimental.pallas.ops.tpu import flash_attention as library

    blocks = ["q", "k_major", "k", "q_major_dkv", "k_major_dkv", "k_dkv", "q_dkv"]
    blocks += ["k_major_dq", "k_dq", "q_dq"]
    sizes = library.BlockSizes(block_b=1, **{f"block_{name}": block for name in blocks})

    def run(q: Array, k: Array, v: Array, segments: Array | None) -> Array:
        ids = None if segments is None else library.SegmentIds(segments, segments)
        return library.flash_attention(
            q, k, v, segment_ids=ids, causal=mask.causal, sm_scale=scale, block_sizes=sizes
        )

    q, k, v = (x.swapaxes(1, 2) for x in (q, *_one_for_each_query_head(q, k, v)))
    return (_interpreted(run) if _interpreting() else run)(q, k, v, segments).swapaxes(1, 2)


@_kernel(lambda dim: max(16, 1 << (dim - 1).bit_length()))
def flash_triton(
    q: Array, k: Array, v: Array, segments: Array | None, *, mask: Mask, scale: float, block: int
) -> Array:
    """FlashAttention 2 for GPUs, where JAX still has it. Its own block sizes fit shared memory."""
    mha = importlib.import_module(TRITON_MODULE).mha
    k, v = _one_for_each_query_head(q, k, v)
    return mha(q, k, v, segments, sm_scale=scale, causal=mask.causal, interpret=_interpreting())


def _one_for_each_query_head(q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    repeats = q.shape[2] // k.shape[2]
    return jnp.repeat(k, repeats, axis=2), jnp.repeat(v, repeats, axis=2)


def _interpreted(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """Interpret a kernel that has no `interpret` argument, in its backward pass too.

    That pass is traced later, outside any `with` block around the call.
    """
    from jax.experimental.pallas import tpu

    # True selects the plain interpreter. The default simulates a TPU with host callbacks, which
    # rematerialisation refuses.
    plain: Any = True
    interpret = functools.partial(tpu.force_tpu_interpret_mode, plain)

    @jax.custom_vjp
    def run(q: Array, k: Array, v: Array, segments: Array | None) -> Array:
        with interpret():
            return kernel(q, k, v, segments)

    def backward(inputs: Any, d_out: Array) -> Any:
        *arrays, segments = inputs
        with interpret():
            return (*jax.vjp(lambda *qkv: kernel(*qkv, segments), *arrays)[1](d_out), None)

    run.defvjp(lambda *inputs: (run(*inputs), inputs), backward)
    return run
