"""Where a launch starts from, and the launches that are refused before any cluster starts."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loguru import logger

from raytrain.config.compare import training_changes
from raytrain.config.root import Config
from raytrain.errors import ConfigError, RaytrainError, StorageError
from raytrain.records.history import read_metrics
from raytrain.records.summary import Saved, Summary, load_summary, rebuild_summary
from raytrain.run import checkpoint_paths, checkpoints, ownership
from raytrain.run.checkpoint_search import first_whole, locate, own_candidates
from raytrain.run.leases import written_folders
from raytrain.storage.kvstore import check_scheme
from raytrain.storage.location import Location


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
    """What a launch resumes from: the run's id, its newest checkpoint, and any later rescue."""

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    checkpoint: Location | None = None
    """The run's newest checkpoint that has all of its files."""
    meta: dict[str, Any] = field(default_factory=dict)
    """What that checkpoint holds beside the arrays."""
    rescue: RescuedStep | None = None
    """A rescued snapshot that is newer than that checkpoint."""
    logged: int = 0
    """With a `rescue`: the history is whole before this step."""

    @property
    def step(self) -> int:
        return self.meta.get("step", 0)

    @property
    def saved(self) -> Saved | None:
        found = self.checkpoint
        return Saved(step=self.step, folder=str(found.parent)) if found else None


def _meta(step: Location) -> dict[str, Any]:
    """The meta of a step that has all of its files. Plain Orbax's checkpoints have none."""
    return {} if checkpoints.is_tree(step) else checkpoints.inspect(step)["meta"]


def _check_source(
    config: Config, setting: str, path: str, foreign: bool = False
) -> tuple[Location, dict[str, Any]]:
    """The step that `path` would load, and its meta. An error is blamed on `setting`."""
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
        logged = _last_logged_step(run, rescue) if rescue else 0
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
        step, meta = _check_source(config, "--resume", resume)
        is_own = checkpoints.owner(step) == checkpoints.run_name(config)  # Moved, say, by the user.
        check_none_lost(config, saved, [step] if is_own else [])
        _check_steps_remain(config, "--resume", meta)
        if changes := _describe_changes(meta, config):
            logger.warning(f"The config differs from that of {locate(config, resume)}:{changes}")
    else:
        check_none_lost(config, saved, [])
        _check_starting_points(config)
    if summary.step and not saved:
        logger.warning(f"{run} reached step {summary.step} but saved nothing, so it starts over.")
    return Resumption(run_id)


def _last_logged_step(run: Location, rescue: RescuedStep) -> int:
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
        _, meta = _check_source(config, "checkpoint.load_path", settings.load_path, not takes_step)
        if takes_step and "trainer" not in settings.keys_not_to_resume:
            _check_steps_remain(config, "checkpoint.load_path", meta)
    for module, source in settings.init.items():
        if isinstance(source, str):
            _check_source(
                config, f"checkpoint.init[{module!r}]", source.partition("#")[0], foreign=True
            )


def _check_steps_remain(config: Config, setting: str, meta: dict[str, Any]) -> None:
    last, step = config.trainer.max_iter, meta.get("step", 0)
    if last is not None and step >= last:
        raise ConfigError(
            f"{setting} starts the run at step {step}, so trainer.max_iter={last} leaves nothing "
            f"to train. It counts from step 0: for {last} more steps, set it to {step + last}."
        )


def _describe_changes(meta: dict[str, Any], config: Config) -> str:
    changes = training_changes(meta["config"], config.to_dict()) if "config" in meta else []
    return "".join(f"\n  {change}" for change in changes)


def _check_same_config(config: Config, meta: dict[str, Any], allow_changes: bool) -> None:
    run = Location(config.job.run_dir)
    if changes := _describe_changes(meta, config):
        if not allow_changes:
            raise ConfigError(
                f"{run} was trained with a different config:{changes}\n"
                "Choose a new job.name, or pass --allow-changes to continue it with these changes."
            )
        if config.trainer.max_iter is None or meta.get("step", 0) < config.trainer.max_iter:
            logger.warning(f"Continuing {run} with a changed config:{changes}")
