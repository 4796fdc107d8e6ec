"""The hardware that a model is being traced for: the current mesh's devices, else JAX's default.

It need not be this machine's. `raytrain plan --compile` traces for TPUs and GPUs on a CPU.
"""

import re

import jax

from raytrain.accelerators import AMPERE, device_specs


def backend() -> str:
    """`cpu`, `gpu` or `tpu`."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def predates_ampere() -> bool:
    """Whether the device is an NVIDIA GPU older than the A100."""
    return (compute_capability() or AMPERE) < AMPERE


def compute_capability() -> tuple[int, int] | None:
    """The generation of an NVIDIA GPU, or None for any other device."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    present = jax.local_devices()[0]
    if device is not None and device.device_kind != present.device_kind:
        specs = device_specs(device.device_kind)
        return specs.compute_capability if specs else None
    # AMD's GPUs give a name here, such as gfx942.
    version = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(present, "compute_capability", "")))
    return (int(version[1]), int(version[2])) if version else None
