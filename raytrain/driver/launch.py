"""`launch`: from a config to a finished run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from raytrain.cluster.connect import (
    check_devices_are_free,
    check_local_or_address,
    connect,
    prepare_environment,
)
from raytrain.config.root import Config
from raytrain.data.length import in_steps
from raytrain.driver.local import start_devices, train_here
from raytrain.errors import ConfigError
from raytrain.jobfile.bundle import CodeBundle, dump_config
from raytrain.run.checkpoint_search import absolute_path
from raytrain.run.checkpoints import checkpoints_location
from raytrain.run.resume import check_launch
from raytrain.session.session import Session


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    step: int
    metrics: Mapping[str, float]
    """Those of the last step, and the latest `val/...`."""
    run_dir: str
    checkpoint: str
    """The checkpoint of the last step, as a path or URL."""


@dataclass(frozen=True)
class InSweep:
    """What a launch knows of the sweep that it is part of."""

    id: str
    code_digest: str
    """It is recorded, so that a later sweep can tell whether the job's code has changed."""


def launch(
    config: Config,
    address: str | None = None,
    *,
    local: bool = False,
    resume: str | os.PathLike[str] | None = None,
    allow_changes: bool = False,
) -> Result:
    """Train, or resume if the run has checkpoints, and return when the last step is saved.
    A run that has finished is left as it is.

    It joins the Ray cluster at `address`, or the one that it runs under; else it starts a private
    one. With `local` it trains in this process instead. `resume` names a checkpoint or run to
    continue in full, and `allow_changes` lets a run continue under a changed config.

    Raises `ConfigError` for invalid input, `RunStopped` after a signal, and `RunFailed` or another
    `RaytrainError` when training cannot go on.
    """
    if not isinstance(config, Config):
        raise ConfigError(f"launch takes an rt.Config, not a {type(config).__name__}.")
    check_local_or_address(local, address)
    config.validate()
    if local and config.trainer.max_epochs:
        start_devices(config)  # Opening the data to count it may start JAX, with other devices.
    elif not local:
        prepare_environment(address)
        check_devices_are_free(config, address)
    config = in_steps(config)
    code = CodeBundle.collect(config) if not local or config.upload_reproducible_setup else None
    return drive(config, code, address, local, absolute_path(resume), allow_changes)


def drive(
    config: Config,
    code: CodeBundle | None,
    address: str | None,
    local: bool,
    resume: str | None,
    allow_changes: bool,
    sweep: InSweep | None = None,
) -> Result:
    """Be the driver of one launch, of a config that has been checked and is `in_steps`."""
    session = Session(config)
    session.files.code_digest = sweep.code_digest if sweep else None
    pickled = b"" if local else dump_config(config)
    archive = code.archive(session.webhook) if code and config.upload_reproducible_setup else None
    check = partial(check_launch, config, resume, allow_changes, session.rescues.find_at_launch)
    with session.open(check, archive):
        if session.earlier_outcome:
            outcome = session.earlier_outcome
        elif local or code is None:
            outcome = train_here(session, resume)
        else:
            with connect(config, address):
                from raytrain.driver.on_ray import train_on_ray

                outcome = train_on_ray(session, code, pickled, resume, sweep.id if sweep else None)
        session.outcome = outcome
    checkpoint = checkpoints_location(config) / outcome.step
    if session.found.checkpoint and session.found.step == outcome.step and not checkpoint.exists():
        checkpoint = session.found.checkpoint
    return Result(outcome.step, outcome.metrics, config.job.run_dir, checkpoint.url)
