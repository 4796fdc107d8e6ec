"""`evaluate`: scores a checkpoint on a job's validation sets, on its hosts or in this process."""

import math
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from loguru import logger

from raytrain.cluster.connect import (
    check_devices_are_free,
    check_local_or_address,
    connect,
    prepare_environment,
)
from raytrain.config.root import Config, require_model
from raytrain.driver.local import start_devices
from raytrain.errors import ConfigError, RaytrainError
from raytrain.jobfile.bundle import CodeBundle, dump_config
from raytrain.protocol.hosts import Host, attempt_environments
from raytrain.protocol.link import Link
from raytrain.records.formatting import printable
from raytrain.run.checkpoint_search import absolute_path, find_steps


def evaluate(
    config: Config,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    ema: bool | str | None = None,
    address: str | None = None,
    local: bool = False,
) -> dict[str, float]:
    """The `val/...` metrics of a checkpoint: a step, a run, or by default the job's newest.

    It scores the weights that validation does. `ema` chooses others: False for the plain ones, or
    an average's name. It runs where `launch` would, and changes nothing in the run.
    """
    require_model(config, "evaluate")
    check_local_or_address(local, address)
    config = config.replace(trainer=config.trainer.replace(run_validation=True))
    config.validate(to_train=False)
    if not config.validation_sets:
        raise ConfigError("The job has no dataloader_val, so there is no data to score.")
    path = absolute_path(checkpoint)
    find_steps(config, path)  # A wrong path shows before any host is asked for.
    if local:
        devices = start_devices(config)
        import jax

        from raytrain.trainer.scoring import score

        with jax.default_device(devices[0]):
            return score(config, path, ema, Link(lambda message: None, lambda: None), devices)
    prepare_environment(address)
    check_devices_are_free(config, address)
    job = pickle.dumps(CodeBundle.collect(config)), dump_config(config)
    with connect(config, address):
        return _score_on_ray(config, *job, path, ema)


def _score_on_ray(
    config: Config, code: bytes, pickled: bytes, path: str | None, ema: bool | str | None
) -> dict[str, float]:
    from raytrain.cluster.inspectors import classified, take_hosts
    from raytrain.host import runtime
    from raytrain.host.scorer import ScoreTask, score_on_host

    cluster, flags = config.cluster, tuple(config.trainer.cudnn.xla_flags())
    with (
        take_hosts(cluster, cluster.wait_timeout or math.inf, logger.info) as site,
        site.with_devices(hosts := site.hosts) as workers,
    ):
        ports = {hosts[0]: cluster.coordinator_port}
        calls: dict[Host, Any] = {h: (h, dict(cluster.env), ports.get(h)) for h in hosts}
        started = workers.call(runtime.prepare, calls, config.recovery.deadlines.start)
        coordinator = hosts[0].address, _results(hosts, started)[0][1]
        task = ScoreTask(code, pickled, os.getcwd(), flags, path, ema, coordinator, len(hosts))
        environments = attempt_environments(hosts, cluster.megascale_port)
        calls = {host: (task, host, rank, environments[rank]) for rank, host in enumerate(hosts)}
        scores = _results(hosts, workers.call(classified(score_on_host), calls, math.inf, [hosts]))
    for rank, each in enumerate(scores):
        for line in each.output:
            if line.level is None:
                print(printable(f"[rank {rank}] " * bool(rank) + line.text), file=sys.stderr)
            elif rank == 0 or line not in scores[0].output:
                logger.log(line.level, line.text)
    return scores[0].metrics


def _results(hosts: Sequence[Host], answers: Mapping[Host, Any]) -> list[Any]:
    """Each rank's result. Raises for the first that failed."""
    from raytrain.cluster.inspectors import FailedCheck

    # A rank that hung says less than the one that missed it.
    for rank, host in sorted(
        enumerate(hosts), key=lambda at: getattr(answers.get(at[1]), "kind", "") == "hang"
    ):
        if isinstance(failure := answers.get(host), FailedCheck):
            if issubclass(failure.error_class, ConfigError):
                raise ConfigError(failure.cause)
            said = (failure.detail or failure.cause).strip()
            raise RaytrainError(f"Rank {rank} on {host.address} failed. {said}")
    return [answers[host] for host in hosts]
