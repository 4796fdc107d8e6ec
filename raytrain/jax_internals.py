"""Everything that raytrain needs from JAX and JAX has no public name for.

No other module may use a private name of JAX or jaxlib; tests/test_jax_internals.py checks that.
Each name is looked up when it is needed, so a release that drops one costs only its feature.
"""

import copy
import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any

import jax
from loguru import logger

from raytrain.errors import RaytrainError


class MissingInternal(RaytrainError):
    """The installed JAX lacks a private name that raytrain uses."""

    def __init__(self, name: str, consequence: str) -> None:
        super().__init__(
            f"JAX {jax.__version__} has no {name}, so {consequence}. "
            "Install the JAX that raytrain's constraints files name."
        )


def _find(name: str, consequence: str) -> Any:
    """The object called `module:attribute`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise MissingInternal(name.replace(":", "."), consequence) from None


def coordination_client() -> Any:
    """The key-value store of `jax.distributed`, or None if that has not been started.

    Ranks agree on everything through it, so without it a run on several hosts ends with an error.
    """
    return _find("jax._src.distributed:global_state.client", "raytrain can train on one host only")


def cpu_client_factory(address: str) -> Callable[[], Any] | None:
    """Makes a CPU backend whose collectives listen on `address`. None, with a warning, if it can't.

    JAX's own CPU backend listens wherever the machine's name resolves to.
    """
    consequence = f"CPU collectives listen on the address of this machine's name, not on {address}"
    try:
        make_client = _find("jax._src.xla_bridge:make_cpu_client", consequence)
        make_collectives = _find("jaxlib._jax:make_gloo_tcp_collectives", consequence)
        store = coordination_client()
    except MissingInternal as error:
        logger.warning(str(error))
        return None
    return lambda: make_client(make_collectives(store, hostname=address))


def without_compiler_callbacks(compiled: jax.stages.Compiled) -> jax.stages.Compiled:
    """A copy to serialize, without the Python functions that XLA called while it compiled.

    JAX keeps those of `custom_partitioning` on the executable, and they cannot be pickled.
    Functions that the program calls as it runs are kept elsewhere, and stay.
    """
    try:
        bare: Any = copy.copy(compiled)
        executable = bare._executable = copy.copy(bare._executable)
        unloaded = executable._unloaded_executable
        executable._unloaded_executable = dataclasses.replace(unloaded, keepalive=[])
    except (AttributeError, TypeError):
        name = "Compiled._executable._unloaded_executable.keepalive"
        raise MissingInternal(name, "programs with custom partitioning are not stored") from None
    return bare


def started_accelerators() -> list[str]:
    """The platforms other than the CPU that this process holds. It starts none to find out."""
    try:
        started = _find("jax._src.xla_bridge:_backends", "a driver that holds devices goes unseen")
    except MissingInternal as error:
        logger.warning(str(error))
        return []
    return [platform for platform in started if platform != "cpu"]
