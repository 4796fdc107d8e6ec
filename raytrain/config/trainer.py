"""How the loop runs: its length, precision, logging, validation and callbacks."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from raytrain.config.core.lazy import Lazy
from raytrain.config.core.markers import BuiltIns
from raytrain.config.observe import ProfilingConfig, StragglerDetectionConfig, TrackersConfig
from raytrain.config.section import Section

BUILT_IN_CALLBACKS = (
    "jit_export",
    "profiling",
    "progress_bar",
    "straggler_detection",
    "tensorboard",
    "throughput",
    "wandb",
)


class CudnnConfig(Section):
    """How GPU kernels are chosen. CPUs and TPUs are always deterministic."""

    deterministic: bool = False
    """Use deterministic kernels only, so that a recovered run reaches the same bits."""
    benchmark: bool = True
    """Time the candidate kernels when compiling. Deterministic mode turns this off."""

    def xla_flags(self) -> list[str]:
        """The flags to set before the backend starts."""
        flags = ["--xla_gpu_deterministic_ops=true"] if self.deterministic else []
        if self.deterministic or not self.benchmark:
            flags.append("--xla_gpu_autotune_level=0")
        return flags


class GradScalerConfig(Section):
    """Dynamic loss scaling. An overflow skips the update; the step and the schedule advance."""

    enabled: bool = False
    """Scale the loss, so that small float16 gradients do not round to zero."""
    init_scale: float = Field(default=65536.0, ge=1)
    """The first scale."""
    growth_factor: float = Field(default=2.0, gt=1)
    """Multiplies the scale after `growth_interval` steps without an overflow."""
    backoff_factor: float = Field(default=0.5, gt=0, lt=1)
    """Multiplies the scale after an overflow, down to 1."""
    growth_interval: PositiveInt = 2000
    """Steps between increases."""


class TrainerConfig(Section):
    """The training loop. An iteration, or step, is one optimizer update."""

    refused_fields: ClassVar[Mapping[str, str]] = {
        "ddp": "JAX graphs are static and state is one global array; use model_parallel.",
        "memory_format": "XLA chooses tensor layouts; remove it.",
    }

    max_iter: PositiveInt | None = None
    """The last step. Without it and `max_epochs`, the run goes on until it is stopped."""
    max_epochs: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The run's length in passes over the training data, in place of `max_iter`. The driver opens
    the data to count it."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the weights, the order of the data and each step's random keys."""
    grad_accum_iter: PositiveInt = 1
    """Micro-batches that each batch is split into."""
    compute_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type that the model computes in. The weights keep their own."""
    grad_scaler_args: GradScalerConfig = Field(default_factory=GradScalerConfig)
    """Dynamic loss scaling, for float16."""
    distributed_parallelism: Literal["ddp", "fsdp"] = "ddp"
    """Whether spare devices replicate the state or shard it, where `model_parallel` is silent."""
    cudnn: CudnnConfig = Field(default_factory=CudnnConfig)
    """Deterministic mode and autotuning on GPUs."""
    logging_iter: PositiveInt = 100
    """Steps between logged metrics. The last step is logged too."""
    run_validation: bool = True
    """Validate on `dataloader_val`, every `validation_iter` steps and after the last one."""
    validation_iter: PositiveInt | None = None
    """Steps between validations."""
    max_val_iter: PositiveInt | None = None
    """Batches to take from each validation set; by default, all."""
    run_validation_on_start: bool = False
    """Validate at step 0 as well."""
    timeout_period: PositiveFloat | None = None
    """Seconds that a rank may spend on one step, hook, save or validation batch before it counts
    as stalled. By default the limit for steps is learned, and the rest use `recovery.deadlines`."""
    type: Lazy | Callable[..., Any] | None = None
    """A subclass of `rt.TrainStep`, or a lazy call of one, that replaces the step itself."""
    callbacks: Annotated[Mapping[str, Lazy | None], BuiltIns(BUILT_IN_CALLBACKS, "callback")] = {}
    """Lazy calls of `rt.Callback` subclasses, run in order after the built-in ones. An entry with
    a built-in's name replaces it, or removes it if None."""
    straggler_detection: StragglerDetectionConfig = Field(default_factory=StragglerDetectionConfig)
    """Finds the rank that slows the others."""
    profiling: ProfilingConfig = Field(default_factory=ProfilingConfig)
    """Traces and device memory snapshots."""
    trackers: TrackersConfig = Field(default_factory=TrackersConfig)
    """TensorBoard, and the peak speed for `perf/mfu`. For W&B, set `job.wandb_mode`."""
