"""When and where checkpoints are saved, which are kept, and what a run starts from."""

import re
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

import pydantic

from raytrain.config.core.lazy import Lazy
from raytrain.config.job import tidy_url
from raytrain.config.section import Section


class ObjectStoreConfig(Section):
    """A bucket for checkpoints alone. They go to `BUCKET/project/group/name/checkpoints`."""

    enabled: bool = False
    """Use this bucket."""
    bucket: str = ""
    """`s3://name`, `gs://name` or a bare name, which means S3. A folder may follow the name."""
    credentials: str = ""
    """The name of a file that the driver and every host can read: for S3, AWS's format or JSON;
    for Google, a service account's JSON. Empty: the standard AWS or Google settings."""
    endpoint: str = ""
    """The URL of an S3 server other than Amazon's. Empty: `AWS_ENDPOINT_URL`."""
    region: str = ""
    """The S3 bucket's region. Empty: the standard AWS settings."""

    @property
    def url(self) -> str:
        """The bucket as a URL, or the empty text."""
        url = self.bucket if "://" in self.bucket else f"s3://{self.bucket}"
        return tidy_url(url) if self.bucket else ""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.enabled and not self.bucket:
            raise ValueError("bucket is empty: name one, or set enabled=False")
        if self.bucket and not self.enabled and "enabled" not in self.model_fields_set:
            raise ValueError("bucket is set, but would not be used: set enabled=True")
        if self.bucket and not re.fullmatch(r"(s3|gs)://[\w.-]+(/[^?]*)?", self.url):
            raise ValueError("bucket must be s3://name, gs://name or a bare S3 bucket's name")
        if re.search(r"[\n{]", self.credentials):
            raise ValueError("credentials must be the name of a file, not its contents")
        if self.endpoint and not re.fullmatch(r"https?://[^@?\s]+", self.endpoint):
            raise ValueError("endpoint must be an http:// or https:// URL without a password")
        if self.url.startswith("gs://") and (self.endpoint or self.region):
            raise ValueError("endpoint and region are for S3: leave them empty with gs://")
        return self


class JitConfig(Section):
    """A `jax.export` program of the model's forward pass, written at each save."""

    refused_fields: ClassVar[Mapping[str, str]] = {
        "strict": "It concerns TorchScript only. Remove it.",
    }

    enabled: bool = False
    """Export the program, with EMA weights if there are any."""
    input_shape: tuple[pydantic.PositiveInt, ...] | None = None
    """The shape of the model's input, batch dimension included."""
    device: Literal["cpu", "cuda", "rocm", "tpu"] | None = None
    """The platform that the program is for. None: the one that trains."""
    dtype: str = "bfloat16"
    """The type of the model's input, such as `float32`, or `int32` for tokens."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.enabled and self.input_shape is None:
            raise ValueError("input_shape is needed to export: set it, for example to (1, 128)")
        return self


class CheckpointConfig(Section):
    """Saving, keeping and loading checkpoints. A run always saves when it ends or is stopped."""

    refused_fields: ClassVar[Mapping[str, str]] = {
        "broadcast_via_filesystem": "Each host reads its own shards. Remove it.",
        "enable_gcs_patch_in_boto3": "Use a gs:// URL in job.root or as the bucket.",
    }

    type: Lazy | None = None
    """`rt.lazy` of a `Checkpointer` subclass, to replace the built-in one."""
    save_iter: pydantic.PositiveInt | None = None
    """Save every this many steps. None: only by the clock, and at the end."""
    save_minutes: pydantic.PositiveFloat | None = 30.0
    """Save when this many minutes have passed since the last save. None: never by the clock."""
    dcp_async_mode_enabled: bool = True
    """Write in the background. False: training waits until each save is committed."""
    timeout: pydantic.PositiveFloat = 600.0
    """Seconds that one save, or one restore, may take before it counts as failed."""
    max_failures: pydantic.PositiveInt = 3
    """The run ends when this many saves in a row have failed."""

    keep_last: pydantic.PositiveInt | None = None
    """Keep this many of the newest checkpoints and delete the rest. None: keep them all, or only
    the newest if `keep_every` or `keep_best` is set."""
    keep_every: pydantic.PositiveInt | None = None
    """Also keep the steps that are multiples of this."""
    keep_best: pydantic.NonNegativeInt = 0
    """Also keep this many checkpoints with the best `best_metric`. A validation that ranks
    among them is saved."""
    best_metric: str = "val/loss"
    """The metric that ranks checkpoints, as logged at the step that was saved, and runs."""
    best_mode: Literal["min", "max"] = "min"
    """Whether the lowest or the highest `best_metric` is best."""

    save_to_object_store: ObjectStoreConfig = ObjectStoreConfig()
    """Save checkpoints in this bucket instead of the run folder."""
    load_from_object_store: ObjectStoreConfig = ObjectStoreConfig()
    """Also look for this run's checkpoints in this bucket, and find relative paths to load in
    it. Nothing is written there."""

    load_path: str = ""
    """A step, a checkpoints folder or a run to start from, while this run has no checkpoint."""
    load_training_state: bool = False
    """Take everything from `load_path`, and go on from its step. False: only the weights."""
    only_load_scheduler_state: bool = False
    """Take the weights and the schedule from `load_path`, and go on from its step."""
    keys_not_to_resume: tuple[Literal["model", "optim", "scheduler", "trainer"], ...] = ()
    """Parts to leave out of `load_path`. `model` includes the EMA; `trainer` is the step, the data
    position, the loss scale and the callbacks' state."""
    strict_resume: bool = True
    """Refuse weights whose names differ from the model's. False: load those that match, keep the
    initial values of the rest, and list both."""
    dcp_allow_mismatched_size: bool = False
    """Copy the overlap of an array whose shape differs into its initial values."""
    load_ema_to_reg: bool = False
    """Load the first EMA of `load_path` as the ordinary weights."""
    init: Mapping[str, str | Lazy] = {}
    """Initial weights by submodule path ("" is the whole model), on a fresh start only: the path
    of a checkpoint, `PATH#submodule` for a part of one, or `rt.lazy` of a loader of arrays."""

    verbose: bool = True
    """Log each save and deletion. Loads and failures are always logged."""
    jit: JitConfig = JitConfig()
    """Export the forward pass at each save."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        parts = ("load_training_state", "only_load_scheduler_state", "keys_not_to_resume")
        for name in (*parts, "load_ema_to_reg"):
            if getattr(self, name) and not self.load_path:
                raise ValueError(f"{name} applies to load_path, which is empty: set load_path")
        return self
