"""Saves and restores an item's arrays with Orbax. No other module imports Orbax.

raytrain calls Orbax's handlers and not its `Checkpointer`, which commits a step by itself: that
deletes what is in its way without asking the lease, and waits in barriers for a rank that has
failed. The three functions in `WRAPPED` get what Orbax has no option for. They act only on the
folders of this module, so a user's own calls to Orbax in the same process are unchanged.

Importing Orbax takes a while, so import this module only once there are arrays to move.
"""

import asyncio
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from orbax.checkpoint import type_handlers
from orbax.checkpoint._src.arrays.subchunking import choose_chunk_shape
from orbax.checkpoint._src.futures.future import signals_namespace
from orbax.checkpoint._src.metadata.step_metadata_serialization import serialize
from orbax.checkpoint._src.serialization import (
    jax_array_handlers,
    replica_slices,
    tensorstore_utils,
)

from raytrain.distributed import shards
from raytrain.distributed.deadline import Deadline
from raytrain.run.checkpoints import TREE
from raytrain.snapshot.capture import HeldArray
from raytrain.storage.kvstore import kvstore_spec
from raytrain.storage.location import Location

CHUNK_BYTES = 16 * 2**20
"""Shards are cut into chunks of about this size, so that another mesh reads little extra."""
_FILE_BYTES = 128 * 2**20
_INDEX = "manifest.ocdbt"
_IN_MEMORY = {"driver": "memory", "path": "index/"}
_BUCKET = "/bucket"
_COALESCE_READS = {
    "experimental_read_coalescing_threshold_bytes": 2**20,
    "experimental_read_coalescing_merged_bytes": 64 * 2**20,
    "experimental_read_coalescing_interval": "1ms",
}


class _Folder(str):
    """A `Location` in the form of a path, for Orbax. In a bucket its text is a placeholder."""

    location: Location

    def __new__(cls, location: Location) -> "_Folder":
        folder = super().__new__(cls, location.url if location.is_local else _BUCKET)
        folder.location = location
        return folder

    def __truediv__(self, name: str) -> "_Folder":
        return _Folder(self.location / name)

    def as_posix(self) -> str:
        return self

    @property
    def name(self) -> str:
        return self.location.name

    def exists(self) -> bool:
        return self.location.exists()

    def read_text(self) -> str:
        return self.location.read_bytes().decode()

    def glob(self, pattern: str) -> list["_Folder"]:
        return [self / name for name in self.location.list() if name.startswith(pattern[:-1])]

    @functools.cached_property
    def _bucket_spec(self) -> dict[str, Any]:
        return kvstore_spec(self.location)

    def redirect(self, files: dict[str, Any]) -> dict[str, Any]:
        """Orbax's spec for files below this folder, turned to its bucket and credentials."""
        if self.location.is_local:
            return files
        below = files["path"].removeprefix(_BUCKET).lstrip("/")
        return self._bucket_spec | {"path": self._bucket_spec["path"] + below}


class _Outbox:
    """The path that `async_save` is given. It holds what Orbax would write, until that is safe."""

    tree_file: str
    arrays: tuple[Sequence[Any], Sequence[Any], Callable[..., Coroutine[Any, Any, Any]]]
    """This host's slices of each array, their `ParamInfo`s, and Orbax's function to write them."""

    def __truediv__(self, name: str) -> "_Outbox":
        return self

    def as_posix(self) -> str:
        return "/outbox"

    def unlink(self) -> None:
        """Orbax calls this before `write_text`."""

    def write_text(self, text: str) -> None:
        self.tree_file = text


def _build_kvstore_tspec(original: Any, directory: str, *args: Any, **options: Any) -> Any:
    """Build TensorStore's spec with our bucket and credentials, and with the index in memory.

    The index is the one file with a fixed name. `_publish` stores it.
    """
    if not isinstance(directory, _Folder):
        return original(directory, *args, **options)
    if writing := options.get("ocdbt_write_options"):
        # With values in files of their own, hashing a few small files checks all the rest.
        options["ocdbt_write_options"] = dataclasses.replace(
            writing,
            target_data_file_size=_FILE_BYTES,
            store_ocdbt_metadata_and_values_separately=True,
        )
        if writing.mode is tensorstore_utils.OcdbtWriteMode.WRITE:
            options["ocdbt_process_spec"] = None  # The folder is this host's already.
    spec = original(directory, *args, **options)
    if spec["driver"] != "ocdbt":
        return directory.redirect(spec)
    spec["base"] = directory.redirect(spec["base"])
    spec["manifest"] = _IN_MEMORY if "config" in spec else directory.redirect(spec["manifest"])
    return spec if directory.location.is_local else spec | _COALESCE_READS


async def _serialize_slices(original: Any, values: Any, infos: Any, args: Any, **how: Any) -> Any:
    """Put the host copy into the outbox, unwritten, so that a failed write can be repeated."""
    if not isinstance(outbox := infos[0].parent_dir, _Outbox):
        return await original(values, infos, args, **how)
    outbox.arrays = values, infos, functools.partial(original, **how)
    return []


def _check_array_values(original: Any, values: Any, infos: Any, *args: Any, **options: Any) -> None:
    """Skip Orbax's check for our saves: it refuses empty arrays, which a model may have."""
    if not isinstance(infos[0].path if infos else None, _Outbox):
        original(values, infos, *args, **options)


WRAPPED = (
    (tensorstore_utils, "build_kvstore_tspec", _build_kvstore_tspec),
    (jax_array_handlers, "_async_serialize_replica_slices", _serialize_slices),
    (jax_array_handlers, "check_array_values", _check_array_values),
)
for _module, _name, _wrapper in WRAPPED:
    setattr(_module, _name, functools.partial(_wrapper, getattr(_module, _name)))
_write_slices = getattr(*WRAPPED[1][:2])


class _ArrayHandler(type_handlers.ArrayHandler):
    """Orbax's handler of JAX arrays, which records them as NumPy's."""

    def typestr(self) -> str:
        return "np.ndarray"  # So that plain Orbax can read it without the mesh or a target.


class _HeldArrayHandler(_ArrayHandler):
    """Takes the blocks that are on the host already, in place of Orbax's own copy."""

    def __init__(self, primary_host: int) -> None:
        super().__init__(primary_host=primary_host)
        self.primary_host = primary_host

    def memory_size(self, values: Sequence[Any]) -> Sequence[tuple[int, int]]:
        sizes = [sum(block.nbytes for block in value.blocks.values()) for value in values]
        return list(zip(sizes, sizes, strict=True))

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        slices = [
            replica_slices.ReplicaSlices(
                global_shape=value.like.shape,
                local_shape=value.like.sharding.shard_shape(value.like.shape),
                sharding=value.like.sharding,
                dtype=value.like.dtype,
                is_on_host=True,
                replica_slices=[
                    replica_slices.ReplicaSlice(shards.slices(region), block, None)
                    for region, block in value.blocks.items()
                ],
            )
            for value in values
        ]
        await _write_slices(
            slices,
            infos,
            args,
            primary_host=self.primary_host,
            metadata_key=None,
            array_metadata_store=None,
            enable_replica_parallel_separate_folder=False,
            use_replica_parallel=False,
            ext_metadata={},
        )
        return []


class ItemSave:
    """One rank's part in saving one item. Once it is made, the arrays may be donated."""

    def __init__(self, tree: Any, is_leader: bool) -> None:
        primary = jax.process_index() if is_leader else -1  # Rank 0 need not be process 0.
        arrays = _ArrayHandler(
            primary_host=primary,
            enable_write_sharding_file=False,
            # Replicas take turns, array by array. Slicing each among them would compile.
            use_replica_parallel=False,
            balance_arrays_across_replicas=True,
        )
        handler = ocp.PyTreeCheckpointHandler(
            handler_impl=ocp.BasePyTreeCheckpointHandler(
                use_compression=False,  # Weights barely compress, and trying is slow.
                multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=primary),
                type_handler_registry=type_handlers.create_type_handler_registry(
                    (jax.Array, arrays), (HeldArray, _HeldArrayHandler(primary_host=primary))
                ),
            )
        )
        self._outbox = _Outbox()

        async def copy() -> Any:
            with signals_namespace("raytrain"):  # Or it would wait for a user's own saves.
                what = ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=0)
                return await handler.async_save(self._outbox, args=what)

        with ThreadPoolExecutor(1) as thread:  # A notebook's thread has an event loop already.
            self._futures = thread.submit(asyncio.run, copy()).result()

    def describe(self) -> list[tuple[str, dict[str, Any]]]:
        """Each array's path and `_entry`, once Orbax has filled the outbox."""
        while self._futures:
            self._futures.pop().result()
        return [
            (shards.path_name(info.keypath), _entry(info.name, value.global_shape, value.dtype))
            for value, info in zip(*self._outbox.arrays[:2], strict=True)
        ]

    def blocks(self) -> Iterator[dict[shards.Region, np.ndarray]]:
        """For each array, the blocks that this host writes."""
        for value in self._outbox.arrays[0]:
            parts, shape = value.replica_slices, value.global_shape
            yield {shards.region_of(part.index, shape): part.data() for part in parts}

    def write(self, folder: Location, deadline: Deadline) -> None:
        """Write this host's blocks as a database of its own. After a failure, call it again."""
        values, infos, write = self._outbox.arrays
        path, context = _Folder(folder), type_handlers.get_ts_context()
        infos = [info.replace(parent_dir=path, ts_context=context) for info in infos]
        work = write(list(map(_as_storable, values)), infos, list(map(_chunking, values)))
        asyncio.run(_until(deadline, work))
        _publish(folder, context, deadline)

    def release(self) -> None:
        """Free the host copy."""
        vars(self._outbox).pop("arrays", None)

    @property
    def tree_file(self) -> bytes:
        """On the leader, the content of the item's `_METADATA`."""
        return self._outbox.tree_file.encode()


def _entry(name: str, shape: tuple[int, ...], dtype: np.dtype) -> dict[str, Any]:
    """An array as `raytrain.json` lists it, by its `name` in storage."""
    size = math.prod(shape) * dtype.itemsize
    return {"name": name, "shape": shape, "dtype": dtype.name, "bytes": size}


def _as_storable(value: Any) -> Any:
    """The slices to write. A type that TensorStore lacks, such as uint4, is viewed as its bits."""
    if hasattr(ts, value.dtype.name):
        return value
    bits = np.dtype(f"u{value.dtype.itemsize}")
    parts = [
        dataclasses.replace(part, unsliced_data=part.data().view(bits))
        for part in value.replica_slices
    ]
    return dataclasses.replace(value, dtype=bits, replica_slices=parts)


def _chunking(value: Any) -> Any:
    """The `SaveArgs` that cut an array into chunks of about `CHUNK_BYTES`.

    Chunks must divide a shard, so one of prime length would get tiny ones. It is left whole.
    """
    chunk = choose_chunk_shape(value.global_shape, value.local_shape, value.dtype, CHUNK_BYTES)
    is_tiny = math.prod(chunk) * value.dtype.itemsize < CHUNK_BYTES // 64
    return ocp.SaveArgs(chunk_byte_size=None if is_tiny else CHUNK_BYTES)


async def _until(deadline: Deadline, work: Coroutine[Any, Any, Any]) -> None:
    """Cancel `work` at the deadline, so that a write that hangs does not keep its memory."""
    deadline.check()
    task = asyncio.ensure_future(work)
    while not (await asyncio.wait([task], timeout=1))[0]:
        deadline.check()
    task.result()


def _publish(folder: Location, context: ts.Context, deadline: Deadline) -> None:
    """Store a database's index through the fence. A host that wrote nothing has none.

    TensorStore would write it at the end of a long transfer, by when another launch may have
    saved the same step. All of its other files have random names.
    """
    deadline.check()
    if index := ts.KvStore.open(_IN_MEMORY, context=context).result().read(_INDEX).result().value:
        (folder / _INDEX).write_bytes(index)


def merge(item: Location, deadline: Deadline) -> None:
    """Write the item's index, which points into the databases of all hosts."""
    context = type_handlers.get_ts_context()
    work = type_handlers.merge_ocdbt_per_process_files(
        _Folder(item),
        context,
        use_zarr3=False,
        enable_validation=False,  # It takes an array with no elements for a lost one.
    )
    asyncio.run(_until(deadline, work))
    _publish(item, context, deadline)


def step_header(items: Iterable[str], run: str, began: float, committed: bool) -> dict[str, Any]:
    """A step's `_CHECKPOINT_METADATA`, which names the run that wrote it."""
    header = ocp.metadata.StepMetadata(
        item_handlers=dict.fromkeys(items, ocp.StandardCheckpointHandler.typestr()),
        init_timestamp_nsecs=int(began * 1e9),
        commit_timestamp_nsecs=time.time_ns() if committed else None,
        custom_metadata={"raytrain_run": run},
    )
    return serialize(header)


class ItemReader:
    """Reads arrays of one item by name. Reading to NumPy starts no JAX backend."""

    def __init__(self, folder: Location, is_foreign: bool) -> None:
        self._folder = _Folder(folder)
        stored = (folder / TREE).read_json() if is_foreign else {}
        self._options = {
            "parent_dir": self._folder,
            "ts_context": type_handlers.get_ts_context(),
            "use_zarr3": stored.get("use_zarr3", False),
            "is_ocdbt_checkpoint": not is_foreign or (folder / _INDEX).exists(),
            # Early releases of Orbax left out the chunks that hold only zeros.
            "raise_array_data_missing_error": not is_foreign
            or stored.get("store_array_data_equal_to_fill_value", False),
        }

    def describe(self) -> dict[str, dict[str, Any]]:
        """Each array's `_entry`, by path."""
        handler = ocp.BasePyTreeCheckpointHandler(
            enable_pinned_host_transfer=False,
            type_handler_registry=type_handlers.create_type_handler_registry(
                (jax.Array, type_handlers.ArrayHandler()),
                (np.ndarray, type_handlers.NumpyHandler()),
                (int, type_handlers.ScalarHandler()),
                (str, type_handlers.StringHandler()),
            ),
        )
        return {
            path: _entry(leaf.name, leaf.shape or (), leaf.dtype)
            for path, leaf in shards.by_path(handler.metadata(self._folder).tree).items()
            if getattr(leaf, "dtype", None) is not None
        }

    def chunks(self, name: str) -> Iterator[tuple[shards.Region, np.ndarray]]:
        """An array's stored chunks. The next one is read while the caller handles this one."""
        info = type_handlers.ParamInfo(name=name, **self._options)
        spec = tensorstore_utils.build_array_read_spec(
            info, use_ocdbt=True, metadata_key=None, raise_array_data_missing_error=True
        )
        array = ts.open(ts.Spec(spec.json), open=True, context=info.ts_context).result()
        chunk = (side or 1 for side in array.chunk_layout.read_chunk.shape or ())
        sides = zip(array.shape, chunk, strict=True)
        spans = ([(at, min(at + n, size)) for at in range(0, size, n)] for size, n in sides)
        reads: list[tuple[shards.Region, Any]] = []
        for region in (*itertools.product(*spans), None):
            if region is not None:
                reads.append((region, array[shards.slices(region)].read()))
            if reads and (region is None or len(reads) > 1):
                done, future = reads.pop(0)
                yield done, future.result()

    def read(self, names: Sequence[str], likes: Sequence[Any] | None) -> list[Any]:
        """The arrays in their stored types. With `likes` they are on the devices, with those
        shardings, and cut or padded to those shapes. Without, they are whole and in NumPy."""
        infos = [type_handlers.ParamInfo(name=n, **self._options) for n in names]
        if likes is None:
            work = type_handlers.NumpyHandler().deserialize(infos)
        else:
            how = [
                ocp.ArrayRestoreArgs(sharding=like.sharding, global_shape=like.shape, strict=False)
                for like in likes
            ]
            work = type_handlers.ArrayHandler().deserialize(infos, how)
        try:
            with jax.enable_x64(True):  # Or 64-bit arrays would be rounded before they are checked.
                return list(asyncio.run(work))
        except Exception as error:
            raise error.__cause__ or error from None  # Orbax's wrapper quotes the credentials.
