"""Says which device the checks run on, or why there is none."""

import os
import platform
import sys

import jax

ADVICE = {
    "cuda": "pip install '.[cuda]'. It needs NVIDIA's driver 580 or later; see nvidia-smi.",
    "tpu": "pip install '.[tpu]'. Only one process at a time can hold a TPU.",
}


def first_device():
    """The device of the first platform in JAX_PLATFORMS. JAX would skip an absent GPU silently."""
    wanted = os.environ["JAX_PLATFORMS"].split(",")[0]
    try:
        return jax.devices(wanted)[0]
    except RuntimeError as error:
        advice = f" To install its plugin: {ADVICE[wanted]}" if wanted in ADVICE else ""
        sys.exit(f"{error}\nJAX cannot use a '{wanted}' device here.{advice}")


if __name__ == "__main__":
    device = first_device()
    runtime = " ".join(device.client.platform_version.split())
    print(f"Device: {device.device_kind} ({runtime})")
    print(f"JAX {jax.__version__}, Python {platform.python_version()}")
    if device.platform == "cpu":
        print("This is no accelerator: the sizes are tiny, and the kernels are interpreted.")
