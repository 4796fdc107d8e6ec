"""Which checkpoints a user's path stands for: a run, a folder, a step, `best`, or plain Orbax's."""

import contextlib
import os
import re

from raytrain.errors import ConfigError, did_you_mean
from raytrain.records.history import locate
from raytrain.records.summary import load_summary
from raytrain.run.checkpoints import (
    HEADER,
    MANIFEST,
    best_step,
    bucket_location,
    candidates,
    committed_steps,
    is_committed,
    is_from_orbax,
    is_step,
    is_tree,
    ranking,
    read_header,
    read_step_metrics,
)
from raytrain.run.ownership import check_owner
from raytrain.storage.location import Location

BEST = "best"
"""Stands for the best step in a path. Nothing of this name is stored."""


def find_folder(path: str | Location) -> Location:
    """The checkpoints folder of a run; anything else is returned as it is."""
    location = locate(path)
    inside = location / "checkpoints"
    if (bucket := _bucket_folder(location)) is None:
        return inside if inside.list() else location
    newest = load_summary(location).saved
    if newest and is_committed(inside / newest.step):
        return inside  # From before the run had a bucket, or copied from there.
    if inside.list() and not (bucket / "checkpoints").list():
        return inside
    check_owner(bucket, location)
    return bucket / "checkpoints"


def expected_folder(run: Location) -> Location:
    """Where a run saves its next checkpoint, by its `config.json`."""
    return (_bucket_folder(run) or run) / "checkpoints"


def _bucket_folder(run: Location) -> Location | None:
    """The run's folder in a bucket for checkpoints alone, if its `config.json` names one."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        saved = (run / "config.json").read_json()
        from raytrain.config.checkpoint import ObjectStoreConfig

        store = ObjectStoreConfig(**saved["checkpoint"]["save_to_object_store"])
        if store.enabled:
            if not os.path.isfile(os.path.expanduser(store.credentials)):
                store = store.replace(credentials="")  # Then the standard settings apply.
            return bucket_location(store) / "{project}/{group}/{name}".format(**saved["job"])
    return None


def find_candidates(
    path: str | os.PathLike[str] | Location, foreign: bool = False
) -> list[Location]:
    """The steps that a path to a step, a checkpoints folder or a run stands for, best first.

    With `foreign`, a path to what plain Orbax wrote gives the tree of weights in its newest step.
    """
    location = locate(path)
    if is_best_path(location):
        return [_find_best(location)]
    if _is_our_item(location):
        raise ConfigError(
            f"{location} is one item of a checkpoint, and cannot be verified alone. "
            f"Name the step: {location.parent}"
        )
    if is_step(location) or is_tree(location):
        steps = [location]
    elif not (steps := candidates(find_folder(location)) or _orbax_steps(location)):
        problem = "holds no committed checkpoint" if location.exists() else "does not exist"
        raise ConfigError(
            f"{location} {problem}. Name a run, its checkpoints folder or one step in that."
        )
    if not is_from_orbax(steps[0]):
        return steps
    if not foreign:
        raise ConfigError(
            f"{steps[0]} was not written by raytrain: it has no {MANIFEST}. checkpoint.load_path "
            "and checkpoint.init can take the weights alone from a checkpoint of plain Orbax."
        )
    return [_tree_of_weights(steps[0])]


def find_checkpoint(path: str | Location, foreign: bool = False) -> Location:
    """The step that `path` names, or the newest one below it."""
    return find_candidates(path, foreign)[0]


def is_best_path(location: Location) -> bool:
    """Whether a path names the best step of a folder, and no real folder that is called `best`."""
    return location.name == BEST and not location.list()


def _find_best(path: Location) -> Location:
    above = path.parent
    # A run that saves in a bucket has no checkpoints folder of its own.
    folder = find_folder(
        above.parent if above.name == "checkpoints" and not above.list() else above
    )
    if not (steps := committed_steps(folder)):
        raise ConfigError(f"{path} names no step: {above} holds no committed checkpoint.")
    if (best := best_step(folder)) is None:
        metric, logged = ranking(folder, steps)[0], read_step_metrics(folder / steps[-1])
        raise ConfigError(
            f"{path} names no step: none was saved with a value of '{metric}', the run's "
            f"checkpoint.best_metric. {did_you_mean(metric, logged) if logged else ''}".strip()
        )
    return folder / best


def _orbax_steps(folder: Location) -> list[Location]:
    """The finished steps of a `CheckpointManager`, named like `step_0010`, newest first."""
    named = [m for name in folder.list() if (m := re.fullmatch(r"([A-Za-z_]+_)?(\d+)", name))]
    if len({match[1] for match in named}) > 1:
        return []
    steps = [folder / match[0] for match in sorted(named, key=lambda match: -int(match[2]))]
    return [s for s in steps if is_from_orbax(s) and (s.is_local or is_committed(s))]


def _is_our_item(location: Location) -> bool:
    """Whether a folder is an item of a step that raytrain wrote, not a user's tree beside those."""
    if not is_tree(location) or (location / HEADER).exists():
        return False
    run, items = read_header(location.parent)
    return location.name in items if run else (location.parent / MANIFEST).exists()


def _tree_of_weights(step: Location) -> Location:
    """The one tree in a step of plain Orbax that can hold the weights."""
    if is_tree(step):
        return step
    trees = [name for name in step.list() if is_tree(step / name)]
    likely = [name for name in trees if name in ("default", "model", "params", "state")] or trees
    if len(likely) != 1:
        advice = f" Add one of its items to the path: {', '.join(trees)}." if trees else ""
        raise ConfigError(f"{step} has no single tree of arrays to take weights from.{advice}")
    return step / likely[0]
