"""Where a launch starts from, and the launches that are refused before any cluster starts."""

import os
from typing import TYPE_CHECKING, Any, NoReturn

from loguru import logger

from raytrain.config.changes import training_changes
from raytrain.errors import ConfigError, RaytrainError, StorageError
from raytrain.run import checkpoints
from raytrain.run.checkpoints import Damaged
from raytrain.run.kvstore import check_scheme
from raytrain.run.storage import Location

if TYPE_CHECKING:
    from raytrain.config.root import Config


def absolute_path(path: str | os.PathLike[str] | None) -> str | None:
    """A local path as the workers can find it, from any working directory."""
    if path is None:
        return None
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(path)


def locate(config: "Config", path: str) -> Location:
    """A path to load from, with the credentials of the object store that it lies in."""
    load, save = config.checkpoint.load_from_object_store, config.checkpoint.save_to_object_store
    if load.enabled and "://" not in path and not path.startswith(("/", "~", "./", "../")):
        return checkpoints.bucket_location(load) / path
    location = Location(path)
    for store in (load, save):
        if store.enabled and store.url.split("/")[:3] == location.url.split("/")[:3]:
            return checkpoints.bucket_location(store, location.url)
    return location


def own_candidates(config: "Config") -> list[Location]:
    """This run's checkpoints, best first, where it saves and where it loads."""
    folders = [checkpoints.checkpoints_location(config)]
    if config.checkpoint.save_to_object_store.enabled:
        folders.append(Location(config.job.run_dir) / "checkpoints")  # From before the bucket.
    if (store := config.checkpoint.load_from_object_store).enabled:
        folders.append(
            checkpoints.bucket_location(store) / checkpoints.run_name(config) / "checkpoints"
        )
    lists = [
        found for folder in dict.fromkeys(folders) if (found := checkpoints.candidates(folder))
    ]
    if not lists and (aside := checkpoints.set_aside_steps(folders[0])):
        none_left({str(folders[0] / name): "set aside earlier" for name in aside})
    if len(lists) == 1:
        return lists[0]
    return sorted((step for found in lists for step in found), key=lambda step: -int(step.name))


def none_left(damage: dict[str, str]) -> NoReturn:
    """Stop: starting again from step 0 would hide the loss, and in time overwrite the evidence."""
    lines = "".join(f"\n  {step}: {reason}" for step, reason in damage.items())
    raise Damaged(
        f"No whole checkpoint is left, and nothing was changed:{lines}\n"
        "Put back a good copy, or start again under another job.name."
    )


def _first_meta(steps: list[Location]) -> dict[str, Any]:
    damage = {}
    for step in steps:
        try:
            return checkpoints.inspect(step)["meta"]
        except Damaged as error:
            damage[str(step)] = str(error)
    none_left(damage)


def _source_meta(config: "Config", field: str, path: str) -> dict[str, Any]:
    try:
        location = locate(config, path)
        check_scheme(location)
        return _first_meta(checkpoints.find_candidates(location))
    except RaytrainError as error:
        raise ConfigError(f"{field}: {error}") from None


def check_launch(config: "Config", resume: str | None, allow_changes: bool) -> None:
    """Refuse a launch that could not load what it names, or would continue a different run."""
    folder = checkpoints.checkpoints_location(config)
    check_scheme(folder)
    try:
        own = own_candidates(config)
    except StorageError as error:
        raise ConfigError(str(error)) from None

    if own:
        _check_continuation(config, own, resume, allow_changes)
    elif resume:
        meta = _source_meta(config, "--resume", resume)
        if changes := _changes(meta, config):
            logger.warning(f"The config differs from that of {locate(config, resume)}:{changes}")
    else:
        if config.checkpoint.load_path:
            _source_meta(config, "checkpoint.load_path", config.checkpoint.load_path)
        for module, source in config.checkpoint.init.items():
            if isinstance(source, str):
                _source_meta(config, f"checkpoint.init[{module!r}]", source.partition("#")[0])


def _changes(meta: dict[str, Any], config: "Config") -> str:
    changes = training_changes(meta["config"], config.to_dict()) if "config" in meta else []
    return "".join(f"\n  {change}" for change in changes)


def _check_continuation(
    config: "Config", own: list[Location], resume: str | None, allow_changes: bool
) -> None:
    meta = _first_meta(own)
    run = Location(config.job.run_dir)
    if resume:
        asked = str(locate(config, resume))
        if asked not in (meta.get("origin"), str(run), str(own[0].parent), str(own[0])):
            raise ConfigError(
                f"--resume: {run} already has checkpoints, and did not begin from {asked}. "
                "Choose a new job.name, or leave out --resume to continue that run."
            )
    if changes := _changes(meta, config):
        if not allow_changes:
            raise ConfigError(
                f"{run} has checkpoints of a different config:{changes}\n"
                "Choose a new job.name, or pass --allow-changes to continue it with these changes."
            )
        logger.warning(f"Continuing {run} with a changed config:{changes}")
