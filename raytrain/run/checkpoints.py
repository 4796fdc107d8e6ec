"""The checkpoints folder: which steps it holds, what they say, and how they are removed.

A step folder is an Orbax checkpoint with a manifest beside its items. Files appear in this order,
and are deleted in the reverse: `_CHECKPOINT_METADATA` (which names the run), the items, the
manifest, `commit_success.txt`. On a disk all of that happens under a temporary name.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raytrain.errors import ConfigError, RaytrainError
from raytrain.storage.location import PARTIAL, Location, in_parallel

if TYPE_CHECKING:
    from raytrain.config.checkpoint import ObjectStoreConfig
    from raytrain.config.root import Config

FORMAT = 1
HEADER = "_CHECKPOINT_METADATA"
TREE = "_METADATA"
MANIFEST = "raytrain.json"
COMMIT = "commit_success.txt"
METRICS = "metrics.json"
MODEL_FILES = "model-files.zip"
DAMAGE = "damaged.json"
VALUES = "ocdbt_data/"
"""The folder, in an item, of the files that hold the arrays' bytes."""
TEMPORARY = ".orbax-checkpoint-tmp"

_STEP = re.compile("0|[1-9][0-9]*")
_ITEM_FILE = re.compile(
    rf"(ocdbt\.process_\d+/)?({TREE}|{COMMIT}|{PARTIAL}\w+"
    r"|(manifest\.ocdbt|ocdbt_(data|meta)/[0-9a-f]{32})(\.__lock)?)"
)
"""The paths, inside an item's folder, of the files that a save writes."""


class Damaged(RaytrainError):
    """A checkpoint's files differ from what was written. Trying again will not help."""


def run_name(config: "Config") -> str:
    return f"{config.job.project}/{config.job.group}/{config.job.name}"


def bucket_location(store: "ObjectStoreConfig", url: str | None = None) -> Location:
    """The store's bucket, or another URL reached with its credentials."""
    options = {name: getattr(store, name) for name in ("credentials", "endpoint", "region")}
    return Location(url or store.url, {name: value for name, value in options.items() if value})


def checkpoints_location(config: "Config") -> Location:
    """Where the run saves."""
    store = config.checkpoint.save_to_object_store
    if store.enabled:
        return bucket_location(store) / run_name(config) / "checkpoints"
    return Location(config.job.run_dir) / "checkpoints"


def temporary_name(step: int | str) -> str:
    """A name under which a step is written on a disk. No other save has the same one."""
    return f"{step}.{uuid.uuid4().hex[:8]}{TEMPORARY}"


def is_step_name(name: str) -> bool:
    return bool(_STEP.fullmatch(name))


def numbered(folder: Location) -> list[int]:
    """The entries that are named like a step, committed or not, in order."""
    return sorted(int(name) for name in folder.list() if _STEP.fullmatch(name))


def is_committed(step: Location) -> bool:
    return (step / COMMIT).exists()


def committed_steps(folder: Location) -> list[int]:
    steps = numbered(folder)
    committed = in_parallel(is_committed, [folder / step for step in steps])
    return [step for step, whole in zip(steps, committed, strict=True) if whole]


def candidates(folder: Location) -> list[Location]:
    """The steps to try when restoring, best first. Some may turn out to be damaged."""
    committed = committed_steps(folder)
    unmarked = [
        step
        for step in numbered(folder)
        if step not in committed
        and (folder / step / MANIFEST).exists()
        and not (folder / step / DAMAGE).exists()
    ]
    # On a disk a step gets its name last, so one without the mark has lost it. In a bucket the
    # writer may have died just short of the mark: whole, but only a last resort.
    order = sorted(committed + unmarked) if folder.is_local else unmarked + committed
    return [folder / step for step in reversed(order)]


def set_aside_steps(folder: Location) -> list[str]:
    """The names of the steps that were found damaged."""
    return [
        name
        for name in folder.list()
        if re.fullmatch(r"\d+\.damaged(-\d+)?", name)
        or (_STEP.fullmatch(name) and (folder / name / DAMAGE).exists())
    ]


def is_step(location: Location) -> bool:
    return not {MANIFEST, HEADER, COMMIT}.isdisjoint(location.list())


def is_tree(location: Location) -> bool:
    """Whether a folder holds one tree of arrays, as an item does, rather than a step's items."""
    return (location / TREE).exists()


def best_step(folder: Location) -> int | None:
    """The committed step with the best `checkpoint.best_metric`, if any has that metric."""
    metric, mode = ranking(folder, committed_steps(folder))
    return next(iter(rank_steps(read_scores(folder, metric), mode)), None)


def ranking(folder: Location, steps: list[int]) -> tuple[str, str]:
    """`best_metric` and `best_mode`, as they were when the newest of `steps` was saved."""
    for step in reversed(steps):
        with contextlib.suppress(Damaged, KeyError):
            settings = read_meta(folder / step)["config"]["checkpoint"]
            return settings["best_metric"], settings["best_mode"]
    return "val/loss", "min"


def read_scores(folder: Location, metric: str) -> dict[int, float]:
    """The value of one metric for each committed step that has it."""
    steps = committed_steps(folder)
    found = in_parallel(read_step_metrics, [folder / step for step in steps])
    return {step: each[metric] for step, each in zip(steps, found, strict=True) if metric in each}


def rank_steps(scores: Mapping[int, float], mode: str) -> list[int]:
    """The steps whose score is a number, best first. Of equals the earlier wins."""
    sign = 1 if mode == "min" else -1
    ranked = sorted((sign * score, step) for step, score in scores.items() if not math.isnan(score))
    return [step for _, step in ranked]


def is_from_orbax(step: Location) -> bool:
    """Whether plain Orbax wrote it. A step of ours without its manifest is damaged instead."""
    if (step / MANIFEST).exists() or owner(step):
        return False
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return is_tree(step) or "item_handlers" in (step / HEADER).read_json()
    return False


def _digest(version: Any, content: Any) -> str:
    return hashlib.sha256(json.dumps([version, content]).encode()).hexdigest()


def write_manifest(step: Location, content: dict[str, Any]) -> None:
    content = json.loads(json.dumps(content))
    sealed = {"format": FORMAT, "sha256": _digest(FORMAT, content), "content": content}
    (step / MANIFEST).write_bytes(json.dumps(sealed).encode())


def read_manifest(step: Location) -> dict[str, Any]:
    """What the step holds: `step`, `time`, `meta`, `arrays` and `files`."""
    try:
        sealed = (step / MANIFEST).read_json()
        version, content, digest = sealed["format"], sealed.get("content"), sealed.get("sha256")
        # If the digest fits our format, only the number has changed, and that is damage.
        newer = version > FORMAT and digest != _digest(FORMAT, content)
    except FileNotFoundError:
        raise Damaged(f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} cannot be parsed") from None
    if newer:
        raise ConfigError(
            f"{step} has checkpoint format {version}, and this raytrain reads up to {FORMAT}. "
            "Upgrade raytrain."
        )
    if digest != _digest(version, content):
        raise Damaged(f"{MANIFEST} fails its checksum")
    return content


def inspect(step: Location) -> dict[str, Any]:
    """The manifest of a step that has all of its files, each of the right size."""
    manifest = read_manifest(step)
    present = step.files()
    if step.is_local and COMMIT not in present:
        raise Damaged(f"{COMMIT} is missing")
    for name, (size, _) in manifest["files"].items():
        if name not in present:
            raise Damaged(f"{name} is missing")
        if present[name] != size:
            raise Damaged(f"{name} has {present[name]} bytes instead of {size}")
    return manifest


def read_meta(step: Location) -> dict[str, Any]:
    """What was saved beside the arrays: the step, the data position, the config and so on."""
    try:
        return read_manifest(step)["meta"]
    except Damaged as damage:
        raise Damaged(f"The checkpoint {step} is damaged: {damage}.") from None


def read_step_metrics(step: Location) -> dict[str, float]:
    """The metrics that were logged at a saved step; none if they are missing or unreadable."""
    try:
        return {name: float(value) for name, value in (step / METRICS).read_json().items()}
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        return {}


def read_header(step: Location) -> tuple[str | None, list[str]]:
    """The run that wrote a step, and the step's items."""
    try:
        header = (step / HEADER).read_json()
        return header["custom_metadata"]["raytrain_run"], list(header["item_handlers"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None, []


def owner(step: Location) -> str | None:
    """The name of the run that wrote a step."""
    return read_header(step)[0]


def remove_step(step: Location, run: str) -> bool:
    """Delete a step if `run` wrote it. Whatever else was put in its folder stays."""
    written_by, items = read_header(step)
    if written_by != run or os.path.islink(step.url):
        return False
    files = step.files()
    for name in (COMMIT, MANIFEST, METRICS, MODEL_FILES):
        if name in files:
            (step / name).delete()
    for item in set(items).intersection(step.list()):
        inside = [name.partition("/")[2] for name in files if name.startswith(f"{item}/")]
        ours = [name for name in inside if _ITEM_FILE.fullmatch(name)]
        for place in [step / item] if ours == inside else [step / item / name for name in ours]:
            place.delete()
    (step / HEADER).delete()
    if not (step.list() if step.is_local else step.files()):  # Some buckets keep empty folders.
        step.delete()
    return True


def is_leftover(step: Location) -> bool:
    """Whether a folder is what remains of an interrupted save or deletion."""
    if step.name.endswith(TEMPORARY):
        return True
    return bool(_STEP.fullmatch(step.name)) and {COMMIT, MANIFEST, DAMAGE}.isdisjoint(step.list())


def move_aside(step: Location) -> Location:
    """Rename a step to `STEP.damaged`, or to the first free `STEP.damaged-N`."""
    taken = set(step.parent.list())
    names = (f"{step.name}.damaged{f'-{n}' if n else ''}" for n in range(len(taken) + 1))
    return step.move(next(name for name in names if name not in taken))


def set_aside(step: Location, reason: str) -> Location:
    """Make a damaged step stop counting. Returns where it now is.

    Moving is copying in a bucket, so there it waits until that step is saved again.
    """
    if step.is_local and os.path.isdir(step.url):
        step = move_aside(step)
    (step / DAMAGE).write_json({"reason": reason})
    if not step.is_local:
        (step / COMMIT).delete()
    return step
