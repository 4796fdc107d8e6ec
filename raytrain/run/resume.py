"""Where a launch starts from, and the launches that are refused before any cluster starts."""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar

from loguru import logger

from raytrain.config.compare import training_changes
from raytrain.config.job import tidy_url
from raytrain.config.root import Config
from raytrain.errors import ConfigError, RaytrainError, StorageError
from raytrain.records.history import read_metrics, under_default_root
from raytrain.records.summary import Saved, Summary, load_summary, rebuild_summary
from raytrain.run import checkpoint_paths, checkpoints, ownership
from raytrain.run.checkpoints import Damaged
from raytrain.run.leases import written_folders
from raytrain.storage.kvstore import check_scheme
from raytrain.storage.location import Location

T = TypeVar("T")


class RescuedStep(NamedTuple):
    """A snapshot that the hosts have written to storage."""

    folder: Location
    meta: dict[str, Any]
    older: tuple[Location, ...] = ()
    """Others to fall back on, newest first."""

    @property
    def step(self) -> int:
        return self.meta["step"]


@dataclass(frozen=True)
class Resumption:
    """What a launch has found of its run."""

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    checkpoint: Location | None = None
    """The run's newest checkpoint that has all of its files."""
    meta: dict[str, Any] = field(default_factory=dict)
    """What that checkpoint holds beside the arrays."""
    rescue: RescuedStep | None = None
    """A later step than that."""
    logged: int = 0
    """With a `rescue`: the history is whole before this step."""

    @property
    def step(self) -> int:
        return self.meta.get("step", 0)

    @property
    def saved(self) -> Saved | None:
        found = self.checkpoint
        return Saved(step=self.step, folder=str(found.parent)) if found else None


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


def _none_left(damage: dict[Location, str]) -> NoReturn:
    """Raise, because every step is damaged. Starting again from 0 would hide the loss."""
    lines = "".join(f"\n  {step}: {reason}" for step, reason in damage.items())
    raise Damaged(
        f"No whole checkpoint is among these, and nothing was changed:{lines}\n"
        "Put back a good copy, name another checkpoint, or start again under another job.name."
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


def _meta(step: Location) -> dict[str, Any]:
    """The meta of a step that has all of its files. Plain Orbax's checkpoints have none."""
    return {} if checkpoints.is_tree(step) else checkpoints.inspect(step)["meta"]


def _source(
    config: Config, setting: str, path: str, foreign: bool = False
) -> tuple[Location, dict[str, Any]]:
    try:
        location = locate(config, path)
        check_scheme(location)
        return first_whole(checkpoint_paths.find_candidates(location, foreign), _meta)[:2]
    except RaytrainError as error:
        raise ConfigError(f"{setting}: {error}") from None


def check_launch(
    config: Config,
    resume: str | None,
    allow_changes: bool,
    find_rescue: Callable[[str, int], RescuedStep | None] = lambda run_id, after: None,
) -> Resumption:
    """Refuse a launch that could not load what it names, would continue a different run, or would
    start its run over."""
    check_scheme(checkpoints.checkpoints_location(config))
    run = Location(config.job.run_dir)
    try:
        own, summary = own_candidates(config), load_summary(run)
        run_id = _run_id(config, summary)
        saved = summary.saved if summary.run_id else rebuild_summary(run).saved
        step, meta, _ = first_whole(own, _meta) if own else (None, {}, None)
        rescue = find_rescue(run_id, meta.get("step", 0))
        if rescue and (last := config.trainer.max_iter) is not None and rescue.step > last:
            if meta.get("step", 0) <= last:
                raise ConfigError(
                    f"{run} is at step {rescue.step}, in a rescued snapshot, and trainer.max_iter "
                    f"is {last}. Raise that, or choose a new job.name. To give up the steps since "
                    f"step {meta.get('step', 0)}, delete {rescue.folder.parent}."
                )
            rescue = None  # The launch has nothing to train, and changes nothing.
        logged = _last_logged(run, rescue) if rescue else 0
    except StorageError as error:
        raise ConfigError(str(error)) from None

    if own or rescue:
        newest = rescue.meta if rescue else meta
        same_run = (
            newest.get("origin"),
            str(run),
            *(str(p) for s in own[:1] for p in (s.parent, s)),
        )
        if resume and (asked := str(locate(config, resume))) not in same_run:
            raise ConfigError(
                f"--resume: {run} already has checkpoints, and did not begin from {asked}. "
                "Choose a new job.name, or leave out --resume to continue that run."
            )
        _check_same_config(config, newest, allow_changes)
        check_none_lost(config, saved, own)
        return Resumption(run_id, step, meta, rescue, logged)
    if resume:
        step, meta = _source(config, "--resume", resume)
        is_own = checkpoints.owner(step) == checkpoints.run_name(config)  # Moved, say, by the user.
        check_none_lost(config, saved, [step] if is_own else [])
        _check_steps_remain(config, "--resume", meta)
        if changes := _changes(meta, config):
            logger.warning(f"The config differs from that of {locate(config, resume)}:{changes}")
    else:
        check_none_lost(config, saved, [])
        _check_starting_points(config)
    if summary.step and not saved:
        logger.warning(f"{run} reached step {summary.step} but saved nothing, so it starts over.")
    return Resumption(run_id)


def _last_logged(run: Location, rescue: RescuedStep) -> int:
    first = min((step for step, _ in rescue.meta["history"]), default=rescue.step)
    return max((record["step"] for record in read_metrics(run, after=first - 1)), default=0)


def check_none_lost(config: Config, saved: Saved | None, found: list[Location]) -> None:
    """Refuse to start over a run that has `saved`, and warn if its newest checkpoint is gone."""
    if saved is None:
        return
    run, folder = Location(config.job.run_dir), checkpoints.checkpoints_location(config)
    if not found:
        advice = "Put them back"
        if str(folder) != saved.folder:
            advice = (
                "Give the checkpoint.save_to_object_store settings that it had, or copy them over"
            )
        raise ConfigError(
            f"{run} saved checkpoints up to step {saved.step} in {saved.folder}, and this launch "
            f"finds none in {folder}. {advice}. To start afresh on purpose, choose a new job.name, "
            f"or delete the folder {run}."
        )
    steps = [int(step.name) for step in found if step.name.isdecimal()]
    if steps and max(steps) < saved.step:
        logger.warning(
            f"The checkpoint of step {saved.step} is gone from {saved.folder}. Resuming from the "
            f"newest that is left, {found[0]}, and training the steps after it again."
        )


def _run_id(config: Config, summary: Summary) -> str:
    """The run's id. A run folder that has trained nothing continues the run in its bucket."""
    run, *buckets = written_folders(config)
    for bucket in buckets:
        if checkpoints.candidates(bucket / "checkpoints"):
            if summary.step or summary.saved:
                ownership.check_owner(bucket, run)
            if run_id := ownership.owner_id(bucket):
                return run_id
    return summary.run_id or uuid.uuid4().hex


def _check_starting_points(config: Config) -> None:
    settings = config.checkpoint
    if settings.load_path:
        takes_step = settings.load_training_state or settings.only_load_scheduler_state
        _, meta = _source(config, "checkpoint.load_path", settings.load_path, not takes_step)
        if takes_step and "trainer" not in settings.keys_not_to_resume:
            _check_steps_remain(config, "checkpoint.load_path", meta)
    for module, source in settings.init.items():
        if isinstance(source, str):
            _source(config, f"checkpoint.init[{module!r}]", source.partition("#")[0], foreign=True)


def _check_steps_remain(config: Config, setting: str, meta: dict[str, Any]) -> None:
    last, step = config.trainer.max_iter, meta.get("step", 0)
    if last is not None and step >= last:
        raise ConfigError(
            f"{setting} starts the run at step {step}, so trainer.max_iter={last} leaves nothing "
            f"to train. It counts from step 0: for {last} more steps, set it to {step + last}."
        )


def _changes(meta: dict[str, Any], config: Config) -> str:
    changes = training_changes(meta["config"], config.to_dict()) if "config" in meta else []
    return "".join(f"\n  {change}" for change in changes)


def _check_same_config(config: Config, meta: dict[str, Any], allow_changes: bool) -> None:
    run = Location(config.job.run_dir)
    if changes := _changes(meta, config):
        if not allow_changes:
            raise ConfigError(
                f"{run} was trained with a different config:{changes}\n"
                "Choose a new job.name, or pass --allow-changes to continue it with these changes."
            )
        if config.trainer.max_iter is None or meta.get("step", 0) < config.trainer.max_iter:
            logger.warning(f"Continuing {run} with a changed config:{changes}")
