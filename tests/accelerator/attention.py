"""Measures how far each attention kernel, in bfloat16, is from `vanilla` in float32 on the CPU."""

import functools
import json
import sys
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from raytrain.errors import ConfigError
from raytrain.models.attention import attention, choose
from tests.accelerator.describe import first_device

KERNELS = [
    (mechanism, platform)
    for mechanism, platforms in choose.IMPLEMENTATIONS.items()
    for platform in platforms
]
CASES = ("causal", "packed", "window", "packed-window")
"""Whole blocks under a causal mask, and packed sequences whose length and heads need padding.

Each comes with a sliding window too, which cuDNN is given in a different way for each.
"""
# Length, the width of a head, the block size, and the window.
SHAPES = {
    "causal": (1024, 128, 512, None),
    "packed": (650, 64, 256, None),
    "window": (1024, 128, 256, 200),
    "packed-window": (650, 64, 256, 20),
}
CPU_SHAPES = {
    "causal": (128, 8, 64, None),
    "packed": (22, 8, 8, None),
    "window": (22, 8, 4, 4),
    "packed-window": (22, 8, 4, 4),
}


def inputs(length, width, packed):
    """Query, key and value with grouped heads, the output's gradient, and the segment ids."""
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(2, length, heads, width)) for heads in (4, 2, 2, 4)]
    segments = np.sort(rng.integers(0, 3, (2, length), dtype=np.int32)) if packed else None
    return [array.astype(jnp.bfloat16) for array in arrays], segments


def output_and_gradients(device, arrays, segments, **options):
    @jax.jit
    def both(arrays, segments):
        *qkv, d_out = arrays
        function = functools.partial(attention, causal=True, segment_ids=segments, **options)
        out, backward = jax.vjp(function, *qkv)
        return out, *backward(d_out)

    results = both(*jax.device_put((arrays, segments), device))
    assert results[0].devices() == {device}
    return [np.asarray(result, np.float32) for result in results]


def relative_error(actual, expected):
    """The greater of two measures: one sees a few wrong values, and one many small errors."""
    difference = actual - expected
    worst = np.abs(difference).max() / np.abs(expected).max()
    return float(np.maximum(worst, np.linalg.norm(difference) / np.linalg.norm(expected)))


def obstacle(mechanism, platform, device, window):
    """Why this kernel is not meant for this device, if it is not."""
    try:
        choose.implementation(mechanism, platform, device.platform, windowed=window is not None)
    except ConfigError as error:
        return str(error).partition(" On this ")[0]
    needs_ampere = device.platform == "gpu" and (mechanism == "cudnn" or platform == "triton")
    if needs_ampere and float(device.compute_capability) < 8:
        return "It needs compute capability 8.0."
    return None


def main(result):
    device, found = first_device(), {}
    on_cpu = device.platform == "cpu"
    for case, (length, width, block, window) in (CPU_SHAPES if on_cpu else SHAPES).items():
        arrays, segments = inputs(length, width, "packed" in case)
        exact = [array.astype(np.float32) for array in arrays]
        expected = output_and_gradients(
            jax.devices("cpu")[0], exact, segments, mechanism="vanilla", window=window
        )
        for mechanism, platform in KERNELS:
            name = f"{mechanism}-{platform}-{case}"
            if reason := obstacle(mechanism, platform, device, window):
                found[name] = {"skipped": reason}
                continue
            options = {"mechanism": mechanism, "platform": platform, "block_size": block}
            try:
                actual = output_and_gradients(device, arrays, segments, window=window, **options)
            except Exception:  # One kernel's failure does not hide the results of the others.
                found[name] = {"failed": traceback.format_exc()}
                continue
            errors = map(relative_error, actual, expected)
            found[name] = {"errors": dict(zip(("out", "dq", "dk", "dv"), errors, strict=True))}
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
