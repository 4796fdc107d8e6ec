"""The job as a drill runs it. `python -m raytrain.drill.job SPEC` is one launch's driver."""

import dataclasses
import json
import math
import os
import sys
from collections.abc import Sequence

from raytrain.config.checkpoint import JitConfig, ObjectStoreConfig
from raytrain.config.cluster import ClusterConfig, ModelParallelConfig
from raytrain.config.core.lazy import lazy
from raytrain.config.job import JobConfig
from raytrain.config.notify import NotifyConfig
from raytrain.config.observe import ProfilingConfig, StragglerDetectionConfig, TrackersConfig
from raytrain.config.recovery import RecoveryConfig
from raytrain.config.root import Config
from raytrain.data.length import in_steps
from raytrain.drill.callback import DrillCallback
from raytrain.driver.launch import launch
from raytrain.errors import ConfigError, RaytrainError
from raytrain.jobfile.loading import load_config

HOSTS = 2
MOST_DEVICES = 4
"""A host gets up to this many CPU devices, to keep the job's tensor and context axes."""
_DEVICE_VARIABLES = ("JAX_PLATFORMS", "XLA_FLAGS", "LIBTPU_")


@dataclasses.dataclass(frozen=True)
class DrillJob:
    """The job file with its overrides, and the settings of one run of a drill."""

    path: str
    overrides: Sequence[str]
    steps: int
    folder: str
    """The drill's scratch folder."""
    name: str = "undisturbed"
    elastic: bool = False
    address: str | None = None

    @property
    def fault_step(self) -> int:
        """Early enough to leave room for a regrowth, and between two checkpoints."""
        return self.steps * 2 // 5

    @property
    def run_dir(self) -> str:
        return os.path.join(self.folder, "runs", "drill", os.path.basename(self.folder), self.name)

    @property
    def flags(self) -> str:
        return os.path.join(self.folder, "flags", self.name)

    def config(self) -> Config:
        """The job's model or loop, its data and its callbacks, on two CPU hosts and in scratch."""
        config = in_steps(load_config(self.path, self.overrides))
        root, project, group, name = self.run_dir.rsplit(os.sep, 3)
        parallel = _parallel(config)
        env = {k: v for k, v in config.cluster.env.items() if not k.startswith(_DEVICE_VARIABLES)}
        kept = {"snapshot_budget", "standbys", "store_executables", "freeze_timeout"}
        kept |= {"keep_previous_state", "overlap_snapshots", "rescue_timeout"}
        kept |= {"scale_accumulation", "non_finite", "max_skips", "spike_factor"}
        callback = lazy(DrillCallback, flags=self.flags, step=self.fault_step, hosts=HOSTS)
        config = config.replace(
            job=JobConfig(root=root, project=project, group=group, name=name),
            cluster=ClusterConfig(
                hosts=HOSTS,
                min_hosts=1 if self.elastic else None,
                accelerator="cpu",
                devices_per_host=parallel.expert * parallel.context * parallel.tensor,
                env=env,
            ),
            model_parallel=parallel,
            trainer=config.trainer.replace(
                max_iter=self.steps,
                logging_iter=1,
                validation_iter=None if config.loop else self.steps // 2,
                max_val_iter=None if config.loop else 2,
                timeout_period=None,
                callbacks={**config.trainer.callbacks, "drill": callback},
                straggler_detection=StragglerDetectionConfig(),
                profiling=ProfilingConfig(),
                trackers=TrackersConfig(),
            ),
            checkpoint=config.checkpoint.replace(
                save_iter=self.steps // 4,
                save_minutes=None,
                save_to_object_store=ObjectStoreConfig(),
                load_training_state=False,
                only_load_scheduler_state=False,
                keep_best=0,
                jit=JitConfig(),
            ),
            recovery=RecoveryConfig(grow_delay=0, **config.recovery.model_dump(include=kept)),
            notify=NotifyConfig(),
            upload_reproducible_setup=False,
        )
        config.validate()
        return config


def _parallel(config: Config) -> ModelParallelConfig:
    """The job's kinds of sharding, at a size that fits a laptop."""
    theirs = config.model_parallel
    sharded = theirs.fsdp != 1 or config.trainer.distributed_parallelism == "fsdp"
    sizes = {axis: getattr(theirs, axis) for axis in ("expert", "context", "tensor")}
    sizes = {axis: 2 if size == -1 else size for axis, size in sizes.items()}
    if math.prod(sizes.values()) > MOST_DEVICES:
        sizes = {axis: 2 - size % 2 for axis, size in sizes.items()}
    if math.prod(sizes.values()) > MOST_DEVICES:
        sizes["context"] = 1
    return ModelParallelConfig(fsdp=-1 if sharded else 1, rules=theirs.rules, **sizes)


def main() -> None:
    job = DrillJob(**json.loads(sys.argv[1]))
    try:
        launch(job.config(), job.address)
    except RaytrainError as error:
        print(error)
        sys.exit(2 if isinstance(error, ConfigError) else 1)


if __name__ == "__main__":
    main()
