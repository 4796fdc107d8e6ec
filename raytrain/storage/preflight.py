"""Checks, before step 1, that every host reaches the same storage as the driver and can write."""

import contextlib
import os
import socket
import uuid
from collections.abc import Iterable

from raytrain.errors import ConfigError, StorageError, StorageTimeout, StorageUnavailable
from raytrain.storage import fence, outages
from raytrain.storage.kvstore import kvstore_spec, transfer
from raytrain.storage.location import Location

_FOLDER = ".probe"
_SECONDS = 60


def write_probe(locations: Iterable[Location]) -> str:
    """Leave a token for the hosts to find, in place of any that a killed launch left."""
    token = uuid.uuid4().hex
    for location in locations:
        with contextlib.suppress(StorageError), outages.without_waiting():
            (location / _FOLDER).delete()
        try:
            (probe_folder(location, token) / "driver").write_bytes(token.encode())
        except StorageTimeout:
            raise
        except StorageError as error:
            raise ConfigError(str(error)) from None
    return token


def check_probe(locations: Iterable[Location], token: str, rank: int) -> None:
    """On a host, read the driver's token in each location, and write beside it."""
    host = f"Rank {rank} on {socket.gethostname()}"
    for location in locations:
        folder = probe_folder(location, token)
        try:
            (folder / "driver").read_bytes()
            (folder / rank).write_bytes(b"")
            if not location.is_local and location.name == "checkpoints":
                _write_as_arrays_are_written(folder, rank)
        except FileNotFoundError:
            cause = (
                "That path is a different disk on each host. Set job.root to a file system that "
                "they all share, or to an s3:// or gs:// URL."
                if location.is_local
                else "Its settings lead to another server: compare the endpoint on both."
            )
            raise ConfigError(
                f"{host} does not see what the driver wrote in {location}. {cause}"
            ) from None
        except StorageError as error:
            kind = StorageTimeout if isinstance(error, StorageTimeout) else ConfigError
            raise kind(f"{host} cannot use the run's storage. {error}") from None


def _write_as_arrays_are_written(folder: Location, rank: int) -> None:
    """Write through TensorStore, as Orbax does. It may be refused where fsspec was not."""
    import tensorstore as ts

    def write() -> None:
        base = kvstore_spec(folder / f"{rank}.array")
        try:
            store = ts.KvStore.open({"driver": "ocdbt", "base": base}).result(_SECONDS)
            store.write("key", b"probe").result(_SECONDS)
        except TimeoutError:
            raise StorageUnavailable(
                f"A write to {folder} got no answer in {_SECONDS} s."
            ) from None

    transfer("write arrays to", folder.parent.parent, write, writes=True)
    with contextlib.suppress(StorageError):
        (folder / f"{rank}.array").delete()


def remove_probe(locations: Iterable[Location]) -> None:
    """Remove every token, and a checkpoints folder that was made only to hold one."""
    for location in locations:
        # A few stray bytes are no reason to end a run, or to hold it up.
        with contextlib.suppress(StorageError), outages.without_waiting():
            (location / _FOLDER).delete()
        if location.is_local and location.name == "checkpoints":
            with contextlib.suppress(OSError, StorageError), outages.without_waiting():
                fence.check(location.url)
                os.rmdir(location.url)


def probe_folder(location: Location, token: str) -> Location:
    """Where the driver and the hosts write. A launch ignores and removes whatever is left there."""
    return location / _FOLDER / token
