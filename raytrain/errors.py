"""Errors that are shown to users as a message, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class RaytrainError(Exception):
    """A failure whose message says what happened and what to do. Trying again would not help."""


class ConfigError(RaytrainError, ValueError):
    """The input is invalid. The command line exits with status 2."""


class DevicesUnavailable(ConfigError):
    """One node's accelerators cannot be started. The run goes on if it can do without the node."""


class StorageError(RaytrainError):
    """Storage failed, even after retries."""


class StorageUnavailable(StorageError):
    """Storage failed in a way that may pass: a server error, throttling or a lost connection."""


class CredentialsNotFound(StorageUnavailable):
    """The lookup of credentials found none, as can happen on a node that has just started."""


class StorageTimeout(StorageError):
    """Storage stayed unavailable for all of `recovery.storage_timeout`."""


class StorageFull(StorageError):
    """The disk or the quota is used up."""


class LeaseLost(StorageError):
    """Another launch has taken over the run, so this one may write nothing more."""


class RunFailed(RaytrainError):
    """Training ended without reaching its last step. The command line exits with status 1."""


class HeadLost(RunFailed):
    """Ray's head has died, and the cluster with it."""


class RunStopped(RaytrainError):
    """The run saved and stopped on a signal. The command line exits with status 128 + signal."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.signal), vars(self)


class PeerLost(Exception):
    """Another host did not answer. That is a consequence of a fault, and not its cause."""


class SnapshotCorrupt(Exception):
    """A snapshot's bytes fail their checksums. That is a fault of a machine, not of the job."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice or, when none is near, all of them."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{purpose} needs the package '{module}': pip install 'raytrain[{extra}]'"
        ) from error
