"""The `attention` function, and which implementation it runs."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import jax
import jax.numpy as jnp

from raytrain.accelerators import AMPERE
from raytrain.errors import ConfigError, did_you_mean
from raytrain.models import hardware
from raytrain.models.attention import blockwise, dense, kernels
from raytrain.models.attention.mask import checked_mask
from raytrain.models.layers import axis_size

# The first platform of each mechanism is its default.
IMPLEMENTATIONS: dict[str, dict[str, Callable[..., jax.Array]]] = {
    "vanilla": {"jax": dense.vanilla},
    "sdpa": {"jax": dense.sdpa},
    "cudnn": {"jax": dense.cudnn},
    "flash_attn2": {
        "pallas": kernels.flash_tpu,
        "triton": kernels.flash_triton,
        "jax": blockwise.blockwise,
    },
    "splash": {"pallas": kernels.splash},
    "blockwise": {"jax": blockwise.blockwise},
    "ring": {"jax": blockwise.ring},
}
_stand_in: ContextVar[str | None] = ContextVar("stand_in", default=None)
_replaced_cudnn: ContextVar[list[bool] | None] = ContextVar("replaced_cudnn", default=None)


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    causal: bool = False,
    window: int | None = None,
    segment_ids: jax.Array | None = None,
    mechanism: str = "auto",
    platform: str | None = None,
    block_size: int = 512,
) -> jax.Array:
    """Self-attention, softmax(QKᵀ/√d)V, over arrays of (batch, length, heads, dim).

    `key` and `value` may have fewer heads than `query`; each then serves a run of query heads.
    With `segment_ids` of (batch, length), a position attends only to its own segment.
    With `causal`, query i sees the keys j <= i, and with a `window` too, only i - window < j <= i.
    """
    _check_shapes(query, key, value, segment_ids)
    mask = checked_mask(causal, window, query.shape[1])
    if (stand_in := _stand_in.get()) and mechanism not in ("vanilla", "sdpa", "blockwise"):
        mechanism, platform = stand_in, None
    backend = hardware.backend()
    if mechanism == "auto":
        if platform == "triton" and mask.window is not None:
            platform = None  # No Triton kernel has a window, so choose among all the others.
        mechanism = pick(backend, query.shape, query.dtype, platform)
    run = implementation(mechanism, platform, backend, windowed=mask.window is not None)
    if run is dense.cudnn and (replaced := _replaced_cudnn.get()) is not None:
        dense.check_cudnn_dtype(query)
        replaced.append(segment_ids is not None)
        run = blockwise.blockwise
    return run(query, key, value, segment_ids, mask=mask, block_size=block_size)


@contextlib.contextmanager
def without_kernels(stand_in: str) -> Iterator[None]:
    """Replace hardware-specific mechanisms with `stand_in`, to trace for another machine."""
    token = _stand_in.set(stand_in)
    try:
        yield
    finally:
        _stand_in.reset(token)


@contextlib.contextmanager
def without_cudnn() -> Iterator[list[bool]]:
    """Trace `blockwise` in place of `cudnn`, which compiles only where NVIDIA's driver is.

    Yields a list with an entry for each call that is replaced: whether it has segment ids.
    """
    replaced: list[bool] = []
    token = _replaced_cudnn.set(replaced)
    try:
        yield replaced
    finally:
        _replaced_cudnn.reset(token)


def pick(backend: str, shape: tuple[int, ...], dtype: jnp.dtype, platform: str | None) -> str:
    """The mechanism that `auto` stands for."""
    _, length, _, dim = shape
    if platform in ("pallas", "triton"):
        return "splash" if platform == "pallas" else "flash_attn2"
    if axis_size("context") > 1 and length % axis_size("context") == 0:
        return "ring"
    if backend == "tpu" and platform is None and length >= 512:
        return "splash"
    half = dtype in (jnp.bfloat16, jnp.float16)
    suits_cudnn = half and dim % 8 == 0 and dim <= 128 and length % 2 == 0
    if backend == "gpu" and suits_cudnn and (hardware.compute_capability() or (0, 0)) >= AMPERE:
        return "cudnn"
    return "sdpa" if length <= 2048 else "blockwise"


def implementation(
    mechanism: str, platform: str | None, backend: str, *, windowed: bool = False
) -> Callable[..., jax.Array]:
    """The function for a mechanism and platform. Refuses what JAX lacks on this backend."""
    if mechanism not in IMPLEMENTATIONS:
        advice = did_you_mean(mechanism, ["auto", *IMPLEMENTATIONS])
        raise ConfigError(f"attention: '{mechanism}' is not an attention mechanism. {advice}")
    platforms = IMPLEMENTATIONS[mechanism]
    if platform is None:
        on_gpu = mechanism == "flash_attn2" and backend == "gpu"
        platform = "triton" if on_gpu else next(iter(platforms))
    if reason := _obstacle(mechanism, platform, backend, windowed):
        offered = ", ".join(
            f"{name} ({kind})"
            for name, kinds in IMPLEMENTATIONS.items()
            for kind in kinds
            if not _obstacle(name, kind, backend, windowed)
        )
        raise ConfigError(
            f"attention: '{mechanism}' on the platform '{platform}' cannot run: {reason}. "
            f"On this {backend.upper()}, use 'auto' or one of: {offered}."
        )
    return platforms[platform]


def _obstacle(mechanism: str, platform: str, backend: str, windowed: bool) -> str | None:
    if platform not in IMPLEMENTATIONS[mechanism]:
        return "JAX has no such kernel"
    if mechanism == "cudnn" and backend != "gpu":
        return "it needs an NVIDIA GPU"
    if mechanism == "cudnn" and hardware.predates_ampere():
        return "it needs an A100 or a newer GPU"
    if (platform, backend) in (("pallas", "gpu"), ("triton", "tpu")):
        return f"that kernel is not written for a {backend.upper()}"
    if platform == "triton" and not importlib.util.find_spec(kernels.TRITON_MODULE):
        return f"JAX {jax.__version__} no longer has its Triton kernel"
    if windowed and mechanism == "flash_attn2" and platform != "jax":
        return "that kernel has no sliding window"
    return None


def _check_shapes(
    query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array | None
) -> None:
    if not (
        query.ndim == key.ndim == 4
        and key.shape == value.shape == (*query.shape[:2], key.shape[2], query.shape[3])
        and query.shape[2] % key.shape[2] == 0
    ):
        raise ConfigError(
            "attention takes arrays of (batch, length, heads, dim) that differ at most in heads, "
            f"the query's being a multiple; got {query.shape}, {key.shape} and {value.shape}."
        )
    if segment_ids is not None and segment_ids.shape != query.shape[:2]:
        raise ConfigError(
            f"segment_ids must be (batch, length) = {query.shape[:2]}; got {segment_ids.shape}."
        )
