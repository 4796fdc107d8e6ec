"""Writes and commits one step. Whenever a process is killed, readers see all of it or none."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from loguru import logger

from raytrain.checkpoint import orbax_adapter
from raytrain.config.compare import training_changes
from raytrain.distributed.agreement import Agreement
from raytrain.distributed.checksum import MODULUS, checksums
from raytrain.distributed.deadline import Deadline
from raytrain.errors import ConfigError, StorageFull
from raytrain.run import checkpoints
from raytrain.run.checkpoints import COMMIT, HEADER, TREE, VALUES, Damaged
from raytrain.snapshot.capture import Loan
from raytrain.storage.kvstore import transfer
from raytrain.storage.location import Location, in_parallel


class StepWriter:
    """One save, on one rank. Making it copies `items` off the devices, and `write` does the rest.

    An item whose arrays are all in the `loan` is not copied again.
    `before_change` may veto every commit and deletion by raising. `model_files` is called on rank
    0, for the content of one more file. So is `metrics`, at the last moment before the commit.
    """

    def __init__(
        self,
        folder: Location,
        step: int,
        items: Mapping[str, Any],
        *,
        run: str,
        was_restored: bool = False,
        ranks: Agreement,
        before_change: Callable[[], None],
        loan: Loan | None = None,
        model_files: Callable[[], bytes | None] = lambda: None,
        metrics: Callable[[], dict[str, float]] = dict,
    ) -> None:
        self._step, self._run, self._was_restored = step, run, was_restored
        self._ranks, self._before_change = ranks, before_change
        self._final = folder / step
        self._target = folder / checkpoints.temporary_name(step) if folder.is_local else self._final
        self._began, self._model_files, self._metrics = time.time(), model_files, metrics
        self._loan, held = loan, loan.arrays if loan else {}
        self._items: dict[str, orbax_adapter.ItemSave] = {}
        self._held: dict[str, Any] = {}
        """The items that Orbax has yet to see, which takes it a while for each array."""
        self._start = functools.partial(orbax_adapter.ItemSave, is_leader=ranks.rank == 0)
        for item, tree in items.items():
            leaves, structure = jax.tree.flatten(tree)
            if not all(id(leaf) in held for leaf in leaves):
                self._items[item] = self._start(tree)
            elif leaves:
                self._held[item] = jax.tree.unflatten(structure, [held[id(x)] for x in leaves])
        self._order = [item for item in items if item in self._items or item in self._held]

    def write(self, meta: dict[str, Any], deadline: Deadline) -> int | None:
        """Returns the bytes of arrays in the step, or None if it was committed already."""
        self._deadline = deadline
        try:
            self._items = {i: self._items.get(i) or self._start(self._held[i]) for i in self._order}
            self._entries = {item: _entries(item, save) for item, save in self._items.items()}
            if not (name := self._ranks.ask_leader(lambda: self._prepare(meta), deadline)):
                return None
            self._target = self._final.parent / name
            return self._ranks.combine(
                self._write_share, lambda shares: self._commit(shares, meta), deadline
            )
        finally:
            self._release()

    def _release(self) -> None:
        for save in self._items.values():
            save.release()
        loan, self._loan, self._held = self._loan, None, {}
        if loan:
            loan.release()

    def clean_up(self) -> None:
        """After a failure, on rank 0: give back the space, which a full disk needs most."""
        with contextlib.suppress(Exception):  # The next save that succeeds tries again.
            if checkpoints.is_leftover(self._target):
                with contextlib.suppress(StorageFull):  # The fence still guards the deletion.
                    self._before_change()
                checkpoints.remove_step(self._target, self._run)

    def _require_lease_and_time(self) -> None:
        """Raise unless the lease is still held and there is time left."""
        self._before_change()
        self._deadline.check()

    def _is_saved(self, meta: dict[str, Any]) -> bool:
        """Whether an earlier attempt has committed this very step.

        A step with another config does not count: a replaced launch wrote it, or it was copied.
        """
        present = self._final.list()
        if COMMIT not in present or checkpoints.DAMAGE in present:
            return False
        try:
            theirs = checkpoints.inspect(self._final)["meta"]
        except Damaged:
            return False
        return self._was_restored or not training_changes(
            theirs.get("config", {}), meta.get("config", {})
        )

    def _prepare(self, meta: dict[str, Any]) -> str | None:
        """Clear the way, and return the name to write under; None if there is nothing to write."""
        if self._is_saved(meta):
            return None
        folder = self._final.parent
        for name in fnmatch.filter(folder.list() if folder.is_local else (), f"{self._step}.*"):
            if checkpoints.is_leftover(folder / name):  # An earlier try at this step.
                self._require_lease_and_time()
                checkpoints.remove_step(folder / name, self._run)
        if self._final.list():
            self._require_lease_and_time()
            if checkpoints.is_leftover(self._final):
                checkpoints.remove_step(self._final, self._run)
            if self._final.list():  # Damaged or somebody else's, so not ours to delete.
                aside = checkpoints.move_aside(self._final)
                logger.warning(f"{self._final} was in the way of a save, and is now {aside.name}.")
        self._deadline.check()
        header = orbax_adapter.step_header(self._items, self._run, self._began, committed=False)
        (self._target / HEADER).write_json(header)
        return self._target.name

    def _write_share(self) -> dict[str, Any]:
        """Write this rank's blocks. Returns its files, and its part of each array's checksum."""
        folders = {item: self._target / item for item in self._items}
        if self._ranks.size > 1:
            folders = {i: at / f"ocdbt.process_{self._ranks.rank}" for i, at in folders.items()}
        # This waits for every write, so none is under way during a clean-up.
        in_parallel(lambda item: self._transfer(self._items[item].write, folders[item]), folders)
        # Only now: at the start of a save, this would compete with the next training step.
        sums = {
            item: [sum(checksums(blocks).values()) % MODULUS for blocks in save.blocks()]
            for item, save in self._items.items()
        }
        if self._loan:
            self._loan.verify()  # Or the checksums would vouch for what was corrupt all along.
        self._release()  # The memory is free before the slowest rank is done.
        return {"sums": sums, "files": self._inventory(folders.values())}

    def _transfer(self, write: Callable[[Location, Deadline], None], folder: Location) -> None:
        transfer("write", self._final, lambda: write(folder, self._deadline), writes=True)

    def _inventory(self, folders: Iterable[Location]) -> dict[str, list[Any]]:
        """The size of each file, and a hash of those that the arrays' checksums do not cover."""

        def one(folder: Location) -> dict[str, list[Any]]:
            prefix = folder.url[len(self._target.url) + 1 :]
            return {
                f"{prefix}/{name}": [size, None]
                if name.startswith(VALUES)
                else _fingerprint((folder / name).read_bytes())
                for name, size in folder.files().items()
                if not name.startswith("ocdbt.process_")
            }

        return {name: entry for part in in_parallel(one, folders) for name, entry in part.items()}

    def _commit(self, shares: list[dict[str, Any]], meta: dict[str, Any]) -> int:
        files = {name: entry for share in shares for name, entry in share["files"].items()}
        if len(shares) > 1:
            for item in self._items:
                self._transfer(orbax_adapter.merge, self._target / item)
            files |= self._inventory(self._target / item for item in self._items)

        header = orbax_adapter.step_header(self._items, self._run, self._began, committed=True)
        contents = {HEADER: json.dumps(header).encode()}
        contents |= {f"{item}/{TREE}": save.tree_file for item, save in self._items.items()}
        contents |= {f"{item}/{COMMIT}": b"" for item in self._items}
        if packed := self._model_files():
            contents[checkpoints.MODEL_FILES] = packed
        self._deadline.check()
        in_parallel(lambda name: (self._target / name).write_bytes(contents[name]), contents)
        files |= {name: _fingerprint(data) for name, data in contents.items()}

        for item, entries in self._entries.items():
            for number, entry in enumerate(entries.values()):
                entry["checksum"] = sum(share["sums"][item][number] for share in shares) % MODULUS
        manifest = {"step": self._step, "time": time.time(), "meta": meta}
        manifest |= {"arrays": self._entries, "files": files}

        self._require_lease_and_time()
        if metrics := self._metrics():
            (self._target / checkpoints.METRICS).write_json(metrics)
        checkpoints.write_manifest(self._target, manifest)
        self._deadline.check()
        (self._target / COMMIT).write_bytes(b"")
        if self._target != self._final:
            self._deadline.check()
            self._target.move(self._final.name)
        return sum(entry["bytes"] for item in self._entries.values() for entry in item.values())


def _entries(item: str, save: orbax_adapter.ItemSave) -> dict[str, dict[str, Any]]:
    """An item's arrays as the manifest lists them, by path."""
    arrays = save.describe()
    entries = dict(arrays)
    if len({entry["name"] for entry in entries.values()}) != len(arrays) or "" in entries:
        raise ConfigError(
            f"The arrays of '{item}' cannot be told apart by name. Keep them in a dict, and take "
            "'.' and '/' out of its keys."
        )
    return entries


def _fingerprint(data: bytes) -> list[Any]:
    return [len(data), hashlib.sha256(data).hexdigest()]
