"""Finds the checkpoints that a job can load, and falls back past those that are damaged.

`checkpoint_paths.py` resolves a path alone. This module adds what needs the job's config: its own
folders, and the credentials of its object stores.
"""

import os
from collections.abc import Callable
from typing import NoReturn, TypeVar

from loguru import logger

from raytrain.config.job import tidy_url
from raytrain.config.root import Config
from raytrain.errors import ConfigError
from raytrain.records.history import under_default_root
from raytrain.run import checkpoint_paths, checkpoints
from raytrain.run.checkpoints import Damaged
from raytrain.storage.location import Location

T = TypeVar("T")


def absolute_path(path: str | os.PathLike[str] | None) -> str | None:
    """A local path as the workers can find it, from any working directory."""
    if path is None:
        return None
    path = under_default_root(os.fspath(path))
    is_here = os.path.exists(path.removesuffix(f"/{checkpoint_paths.BEST}"))
    return os.path.abspath(path) if is_here else path


def locate(config: Config, path: str) -> Location:
    """A path to load from, with the credentials of the object store that it lies in."""
    load, save = config.checkpoint.load_from_object_store, config.checkpoint.save_to_object_store
    if load.enabled and "://" not in path and not path.startswith(("/", "~", "./", "../")):
        return checkpoints.bucket_location(load) / path
    location = Location(tidy_url(under_default_root(path)))
    for store in (load, save):
        if store.enabled and store.url.split("/")[:3] == location.url.split("/")[:3]:
            return checkpoints.bucket_location(store, location.url)
    return location


def own_candidates(config: Config) -> list[Location]:
    """This run's checkpoints, best first, where it saves and where it loads."""
    folders = [checkpoints.checkpoints_location(config)]
    if config.checkpoint.save_to_object_store.enabled:
        folders.append(Location(config.job.run_dir) / "checkpoints")  # From before the bucket.
    if (store := config.checkpoint.load_from_object_store).enabled:
        bucket = checkpoints.bucket_location(store)
        folders.append(bucket / checkpoints.run_name(config) / "checkpoints")
    lists = [found for found in map(checkpoints.candidates, dict.fromkeys(folders)) if found]
    if not lists and (aside := checkpoints.set_aside_steps(folders[0])):
        _none_left({folders[0] / name: "set aside earlier" for name in aside})
    if len(lists) == 1:
        return lists[0]
    return sorted((step for found in lists for step in found), key=lambda step: -int(step.name))


def find_steps(config: Config, path: str | None) -> list[Location]:
    """The steps that `path` stands for, or else the job's own, best first."""
    if path is not None:
        return checkpoint_paths.find_candidates(locate(config, path), foreign=True)
    if steps := own_candidates(config):
        return steps
    raise ConfigError(
        f"{Location(config.job.run_dir)} has no checkpoint. Launch the job first, give the "
        "overrides that name its run, or name a checkpoint."
    )


def first_whole(
    steps: list[Location], read: Callable[[Location], T], warn: bool = False
) -> tuple[Location, T, dict[Location, str]]:
    """The first step that `read` finds undamaged, its result, and the damage in those before."""
    damage: dict[Location, str] = {}
    for step in steps:
        try:
            return step, read(step), damage
        except Damaged as error:
            damage[step] = str(error)
            if warn:
                logger.warning(f"The checkpoint {step} is damaged: {error}")
    _none_left(damage)


def _none_left(damage: dict[Location, str]) -> NoReturn:
    """Raise, because every step is damaged. Starting again from 0 would hide the loss."""
    lines = "".join(f"\n  {step}: {reason}" for step, reason in damage.items())
    raise Damaged(
        f"No whole checkpoint is among these, and nothing was changed:{lines}\n"
        "Put back a good copy, name another checkpoint, or start again under another job.name."
    )
