"""Gives a worker the devices that its keeper holds. Nothing here imports JAX."""

import ctypes
import os
import re
from collections.abc import Mapping, Sequence
from importlib import metadata, util

from raytrain.engine.allocator import ARENAS
from raytrain.errors import ConfigError, DevicesUnavailable
from raytrain.protocol.hosts import Host

_TPU_MASK = (
    "TPU_VISIBLE_CHIPS",
    "TPU_VISIBLE_DEVICES",
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_HOST_BOUNDS",
)
_NVIDIA_DEVICES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")
_TPU_RELEASE_SECONDS = 30


def installed_platform(accelerator: str) -> str | None:
    """JAX's name for the `gpu` or `tpu` platform, if its plugin is installed."""
    if accelerator == "tpu":
        return "tpu" if util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH") else None
    return next((platform for platform in ("cuda", "rocm") if platform in _plugin_names()), None)


def _plugin_names() -> str:
    return " ".join(plugin.name for plugin in metadata.entry_points(group="jax_plugins"))


def missing_plugin(accelerator: str) -> str:
    extra = "tpu" if accelerator == "tpu" else "cuda13"
    return f"JAX has no {accelerator.upper()} plugin on this machine: pip install 'jax[{extra}]'."


def worker_environment(host: Host, env: Mapping[str, str]) -> dict[str, str | None]:
    """What a worker sets before it imports JAX; None unsets. Call it in the host's keeper.

    Ray tells only the keeper which devices the host has. Workers reserve nothing, so that a
    standby can exist beside one, and would otherwise see all of the node's.
    """
    import ray

    held = ray.get_runtime_context().get_accelerator_ids().get(host.accelerator.upper(), [])
    variables: dict[str, str | None] = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": None}
    if host.accelerator == "gpu":
        platform = installed_platform("gpu") or "cuda"
        mask = "HIP_VISIBLE_DEVICES" if platform == "rocm" else "CUDA_VISIBLE_DEVICES"
        variables |= {"JAX_PLATFORMS": f"{platform},cpu", mask: ",".join(held)}
    elif host.accelerator == "tpu":
        variables["JAX_PLATFORMS"] = "tpu,cpu"
        variables |= {name: os.environ.get(name) for name in _TPU_MASK}
    if env.get("JAX_PLATFORMS", variables["JAX_PLATFORMS"]) == "cpu":
        variables["JAX_NUM_CPU_DEVICES"] = str(host.devices or len(held))
        variables[ARENAS] = os.environ.get(ARENAS, "1")
    return variables | dict(env)


def set_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def with_xla_flags(
    variables: Mapping[str, str | None], flags: Sequence[str]
) -> dict[str, str | None]:
    """`variables`, and this process's `XLA_FLAGS` with `flags` added."""
    joined = " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip()
    return {**variables, "XLA_FLAGS": joined or None}


def wait_for_devices(host: Host, *, has_trained: bool = False) -> None:
    """Return when the worker's backend can start, or say why it cannot.

    A missing plugin is a mistake in the image, unless the run `has_trained` on other nodes.
    """
    platform = os.environ.get("JAX_PLATFORMS", "").split(",")[0]
    if host.accelerator == "cpu" or platform == "cpu":
        return
    where = f"The node at {host.address} has {host.accelerator.upper()}s for Ray"
    if not installed_platform(host.accelerator):
        raise (DevicesUnavailable if has_trained else ConfigError)(
            f"{where}, but {missing_plugin(host.accelerator)} "
            "To train without them, set cluster.accelerator=cpu."
        )
    if platform == "cuda" and (problem := _cuda_problem()):
        raise DevicesUnavailable(f"{where}, but {problem}")
    if platform == "tpu":
        from raytrain.ray_internals import wait_for_tpu_vfio_ready

        # The kernel frees a killed worker's chips seconds later, and libtpu tries only once.
        wait_for_tpu_vfio_ready(_TPU_RELEASE_SECONDS)


def _cuda_problem() -> str | None:
    """What would keep CUDA from starting. JAX's plugin only logs it, or passes over CUDA."""
    if not any(map(os.path.exists, _NVIDIA_DEVICES)):
        return "no NVIDIA device. Was its container given the GPUs?"
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return (
            f"NVIDIA's driver does not load ({error}). Put its folder on LD_LIBRARY_PATH in the "
            "image or the pod, not in cluster.env. On GKE that is /usr/local/nvidia/lib64."
        )
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    supported = version.value // 1000
    needed = min(map(int, re.findall(r"cuda(\d+)", _plugin_names())), default=0)
    if supported < needed:
        return (
            f"its driver supports CUDA {supported}, and JAX's plugin is for CUDA {needed}. Install "
            f"a newer driver (580 or later for CUDA 13), or 'jax[cuda{supported}]'."
        )
    return None
