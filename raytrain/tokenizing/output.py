"""The driver's side of the output folder: what is there already, and its manifest at the end."""

import collections
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.data.corpus.encoder import RETOKENIZED
from raytrain.data.files import DataFile
from raytrain.data.split import SIDES
from raytrain.data.token_shards.folder import FORMAT, MANIFEST, PLAN, SHARD_NAME, TOKENIZER
from raytrain.data.tokenizer_files import TEMPLATE, TOOL_TEMPLATE
from raytrain.errors import ConfigError, StorageError
from raytrain.redaction import without_secrets
from raytrain.storage.location import PARTIAL, Location, in_parallel
from raytrain.tokenizing.plan import Job, Part, describe_file, digest
from raytrain.tokenizing.receipts import RECEIPTS, Receipt


def begin(job: Job, inputs: Sequence[DataFile], parts: Sequence[Part]) -> list[Receipt]:
    """Take the folder for this job, and return how far each part has got."""
    if job.folder.is_local and os.path.isfile(job.folder.url):
        raise ConfigError(f"-o: {job.folder} is a file. Name a new or empty folder.")
    folder, present = job.folder, job.folder.files()
    plan = {"settings": job.settings, "inputs": list(map(describe_file, inputs))}
    if PLAN in present:
        _check_same_corpus(folder, plan, present)
    elif other := next((name for name in present if not name.startswith(".")), None):
        raise ConfigError(f"-o: {folder} holds other files, such as {other}. Name a new folder.")

    def load(part: Part) -> Receipt:
        place, empty = Receipt.place(job, part), Receipt(part.key(job))
        if f"{RECEIPTS}/{place.name}" not in present:
            return empty
        receipt = Receipt.load(job, part)
        if receipt != empty and receipt.files(job).items() <= present.items():
            return receipt
        place.delete()  # Before its shards are written over.
        return empty

    receipts = in_parallel(load, parts)
    if MANIFEST in present and not all(receipt.is_done for receipt in receipts):
        (folder / MANIFEST).delete()
    _write_if_changed(folder / PLAN, _as_json(plan))
    files = job.tokenizer.files()
    if files and job.recipe.chat_template:  # An export of the trained model takes these files.
        files = {name: files[name] for name in files if name != TOOL_TEMPLATE}
        files[TEMPLATE] = job.recipe.chat_template.encode()
    for name in {name for name in present if name.startswith(f"{TOKENIZER}/")}:
        if name.removeprefix(f"{TOKENIZER}/") not in files:  # Of a first try that wrote no shard.
            (folder / name).delete()
    for name, content in files.items():
        _write_if_changed(folder / TOKENIZER / name, content)
    return receipts


def finish(job: Job, receipts: Sequence[Receipt]) -> dict[str, Any]:
    """Write the manifest, once every file that it names is seen to be there."""
    folder, present = job.folder, job.folder.files()
    wanted = {name: size for receipt in receipts for name, size in receipt.files(job).items()}
    if missing := next((name for name in wanted if present.get(name) != wanted[name]), None):
        raise StorageError(
            f"{folder / missing} was written, but is not there. Do all nodes share the folder?"
        )
    if (folder / PLAN).read_json()["settings"] != job.settings:
        raise StorageError(f"Another `raytrain tokenize`, with other settings, has taken {folder}.")
    manifest = _manifest(job, receipts)
    if not manifest["train"]["tokens"] + manifest["validation"]["tokens"]:
        raise ConfigError("The inputs are empty, or no record has anything to predict.")
    stale = [name for name in present.keys() - wanted.keys() if _is_leftover(name, len(receipts))]
    in_parallel(lambda name: (folder / name).delete(), stale)
    _write_if_changed(folder / MANIFEST, _as_json(manifest))
    return manifest


def _is_leftover(name: str, parts: int) -> bool:
    """Whether a file that no receipt names is from older inputs, or from a killed worker."""
    if receipt := re.fullmatch(rf"{RECEIPTS}/(\d+)\.json", name):
        return int(receipt[1]) >= parts
    return bool(re.fullmatch(SHARD_NAME, name)) or name.rpartition("/")[2].startswith(PARTIAL)


def _manifest(job: Job, receipts: Sequence[Receipt]) -> dict[str, Any]:
    counts = sum((collections.Counter(r.counts) for r in receipts), collections.Counter())
    del counts[RETOKENIZED]
    shards = {name: shard for receipt in receipts for name, shard in receipt.shards.items()}
    manifest = {
        "format": FORMAT,
        "kind": job.recipe.kind,
        "tokenizer": job.tokenizer.name and without_secrets(job.tokenizer.name),
        "tokenizer_digest": job.settings["tokenizer"],
        "vocab_size": job.tokenizer.vocab_size,
        "dtype": job.tokenizer.dtype.name,
        "loss_mask": job.has_mask,
        "validation_fraction": job.validation_fraction,
        "digest": digest([shard["checksum"] for shard in shards.values()]),
        "counts": dict(sorted(counts.items())),
    }
    for side in SIDES:
        own = {name: shard for name, shard in shards.items() if name.startswith(side)}
        totals = ("tokens", "documents", "predicted")
        manifest[side] = {
            total: sum(shard[total] for shard in own.values()) for total in totals
        } | {"shards": {name: shard["tokens"] for name, shard in own.items()}}
    return manifest


def _check_same_corpus(
    folder: Location, plan: Mapping[str, Any], present: Mapping[str, int]
) -> None:
    """Refuse to write over finished work. In an unfinished folder, inputs may be mended."""
    try:
        stored = (folder / PLAN).read_json()
        settings, before = dict(stored["settings"]), {row[0]: row for row in stored["inputs"]}
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{folder / PLAN} is damaged. Delete the folder.") from None
    now, is_finished = {row[0]: row for row in plan["inputs"]}, MANIFEST in present
    if not is_finished and not any(re.fullmatch(SHARD_NAME, name) for name in present):
        return
    changed = [name for name, value in plan["settings"].items() if settings.get(name) != value]
    other = next((name for name in before | now if before.get(name) != now.get(name)), None)
    if changed:
        difference = f"other settings ({', '.join(changed)})"
    elif other and (is_finished or not before.keys() & now.keys()):
        how = "has changed" if other in before and other in now else "is not in both"
        difference = f"other inputs ({other} {how})"
    elif is_finished and list(before) != list(now):
        difference = "these inputs in another order"
    else:
        return
    state = "holds" if is_finished else "holds a part of"
    raise ConfigError(
        f"-o: {folder} {state} a corpus with {difference}. Name another folder, or delete this one."
    )


def _write_if_changed(file: Location, content: bytes) -> None:
    """Write a file unless it has this content already. A run may be reading the folder."""
    if not file.exists() or file.read_bytes() != content:
        file.write_bytes(content)


def _as_json(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"
