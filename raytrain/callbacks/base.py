"""The callback interface: host hooks, traced hooks, and what each is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import jax

    from raytrain.config.root import Config
    from raytrain.protocol.messages import EngineMessage
    from raytrain.storage.location import Location

PyTree = Any


class Context(Protocol):
    """The one argument of every host hook."""

    config: "Config"
    mesh: "jax.sharding.Mesh"
    rank: int
    world_size: int
    node: str
    """The address of this rank's node."""
    step: int
    """Updates completed."""
    run_dir: str
    """The run folder, as a path or URL."""
    storage: "Location"
    """The run folder, to read and write files in, whether it is on a disk or in a bucket."""
    metrics: Mapping[str, float]
    """Metrics of the step just done, and `val/...` once it is validated. Reading one waits for
    the device."""
    batch: PyTree
    """This host's rows of the current batch, as NumPy arrays."""
    batch_fingerprint: int | None
    """A hash of the global batch of the step just done, the same on any mesh. Reading it waits for
    the device. With a `loop`, every rank must read it."""
    record: Mapping[str, Any]
    """In `on_log`: all that was logged for this step, `step` included."""
    checkpoint_step: int | None
    """In the checkpoint hooks: the step being loaded or saved."""
    requests: Mapping[str, Mapping[str, Any]]
    """Live requests that take effect at this step on every rank, by kind."""
    timings: Mapping[str, float]
    """Seconds that this rank's training thread has spent in each phase since its process began."""
    step_flops: float | None
    """Floating-point operations of one update over all devices, where known."""

    def model(self, ema: bool | str = False) -> PyTree:
        """The model in eval mode, valid during the hook. Every rank must make the same calls."""

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Record numbers, text and images (arrays of height x width [x channels]) at this step.

        Rank 0's values are kept. Another `loss` or `lr` than the step's is kept as `user/NAME`.
        """

    def report(self, kind: str, /, **fields: Any) -> None:
        """Add an event from this rank to the run's records. The fields must fit JSON.

        A kind that raytrain uses itself, or a field named `event` or `time`, gets `user/` in front.
        """

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON `value`, by rank, without using the devices. All ranks must call."""

    def request(self, kind: str) -> None:
        """Ask for a "save" or a "stop", from any rank. It happens within a few steps."""

    def finish(self, reason: str = "") -> None:
        """End the run for good, once this step's hooks are done. `raytrain status` shows `reason`.

        If only some ranks call it, outside a validation, all may end a few steps later.
        """


def tell_driver(ctx: Any, message: "EngineMessage") -> None:
    """Send one of raytrain's own messages. Only the built-in callbacks do."""
    ctx.engine.send(message)


@dataclass(frozen=True)
class StepContext:
    """The argument of a traced hook. Every field is a traced value, or None before it exists."""

    step: "jax.Array"
    """Updates completed before this one."""
    key: "jax.Array"
    params: PyTree
    """The trainable parameters; in `on_before_zero_grad`, the updated ones."""
    state: PyTree = None
    """What this callback's `init_state` made, as its hooks last left it."""
    batch: PyTree = None
    """The micro-batch, in the forward and backward hooks."""
    loss: "jax.Array | None" = None
    grads: PyTree = None


class Callback:
    """Subclass this and override the hooks you need.

    Host hooks run on every rank. They run again for redone steps, in a new process, so a callback
    keeps only what it returns from `state_dict`.

    Traced hooks are pure functions, compiled into the step. Each returns None, or
    `dataclasses.replace(ctx, ...)` with a new `state` or with the field that its docstring names.
    """

    def state_dict(self) -> Mapping[str, Any]:
        """What to keep in snapshots and checkpoints: JSON values and NumPy arrays."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back rank 0's `state_dict` after a restore. By default its keys are attributes."""
        vars(self).update(state)

    def on_optimizer_init_start(self, ctx: Context) -> None: ...
    def on_optimizer_init_end(self, ctx: Context) -> None: ...
    def on_load_checkpoint_start(self, ctx: Context) -> None: ...
    def on_load_checkpoint(self, ctx: Context) -> None: ...
    def on_load_checkpoint_end(self, ctx: Context) -> None: ...
    def on_train_start(self, ctx: Context) -> None: ...

    def on_before_dataloading(self, ctx: Context) -> None: ...
    def on_after_dataloading(self, ctx: Context) -> None: ...
    def on_training_step_start(self, ctx: Context) -> None: ...
    def on_training_step_batch_start(self, ctx: Context) -> None: ...
    def on_training_step_batch_end(self, ctx: Context) -> None: ...

    def on_save_checkpoint_start(self, ctx: Context) -> None: ...
    def on_save_checkpoint(self, ctx: Context) -> None: ...
    def on_save_checkpoint_end(self, ctx: Context) -> None: ...
    def on_save_checkpoint_success(self, ctx: Context) -> None:
        """The save is committed. Ranks may learn that at different steps: run no collective."""

    def on_training_step_end(self, ctx: Context) -> None: ...

    def on_validation_start(self, ctx: Context) -> None: ...
    def on_validation_step_start(self, ctx: Context) -> None: ...
    def on_validation_step_end(self, ctx: Context) -> None: ...
    def on_validation_end(self, ctx: Context) -> None: ...

    def on_log(self, ctx: Context) -> None:
        """`ctx.record` was just logged. This hook runs on rank 0 alone."""

    def on_out_of_memory(self, ctx: Context) -> None:
        """This rank ran out of device memory. The error is raised again afterwards."""

    def on_train_end(self, ctx: Context) -> None: ...
    def on_app_end(self, ctx: Context) -> None: ...

    def init_state(self, params: PyTree) -> PyTree:
        """The traced hooks' state. Parts shaped like `params` are sharded like them."""
        return None

    def on_before_forward(self, ctx: StepContext) -> StepContext | None:
        """Traced, for each micro-batch. May replace `batch`."""

    def on_after_forward(self, ctx: StepContext) -> StepContext | None:
        """Traced, for each micro-batch. May replace `loss`."""

    def on_before_backward(self, ctx: StepContext) -> StepContext | None:
        """Traced, for each micro-batch. May replace `loss`."""

    def on_after_backward(self, ctx: StepContext) -> StepContext | None:
        """Traced, for each micro-batch. May replace `grads`."""

    def on_before_optimizer_step(self, ctx: StepContext) -> StepContext | None:
        """Traced, once for each update. May replace `grads`."""

    def on_before_zero_grad(self, ctx: StepContext) -> StepContext | None:
        """Traced, once for each update, after it. May replace `params`."""
