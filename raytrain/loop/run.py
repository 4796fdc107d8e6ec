"""`rt.Run`: what a user's own loop is given."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from raytrain.errors import ConfigError
from raytrain.loop.jit import LoopJit
from raytrain.tracebacks import at_users_line, users_line

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from raytrain.config.root import Config
    from raytrain.loop.stepper import Stepper

_Thing = TypeVar("_Thing")
_Tree = TypeVar("_Tree")


class Run:
    """One rank's handle on a run. Every rank makes the same calls, in the same order.

    The loop's function is called again after each recovery, in a new process. It gets back what it
    gave to `commit` and to `track`, and nothing else.
    """

    config: "Config"
    mesh: "Mesh"
    """All ranks' devices, with the axes data, fsdp, expert, context and tensor."""
    rank: int
    world_size: int
    run_dir: str
    """The run folder, as a path or URL."""

    def __init__(self, stepper: "Stepper") -> None:
        self._stepper, self._engine = stepper, stepper.engine
        self.config, self.mesh = self._engine.config, self._engine.mesh
        self.rank, self.world_size = self._engine.rank, self._engine.world_size
        self.run_dir = self.config.job.run_dir

    @property
    def step(self) -> int:
        """Steps committed."""
        return self._engine.step

    def track(self, name: str, thing: _Thing, *, per_rank: bool = True) -> _Thing:
        """Store a Python object with the state, and have `restore` load it. Returns `thing`.

        It needs `state_dict` and `load_state_dict`, or `get_state` and `set_state`, over JSON
        values, bytes and arrays. NumPy's and Python's random generators work as they are. With
        `per_rank=False` every rank gets rank 0's back, so the number of hosts may change.
        """
        cluster = self.config.cluster
        if self._stepper.tree:
            raise _misuse(
                f"'{name}' is tracked after run.restore, which loads it. Track it before."
            )
        if not isinstance(name, str):
            raise _misuse("run.track takes a name, and then the object.")
        if per_rank and (cluster.min_hosts or cluster.hosts) < cluster.hosts:
            raise _misuse(
                f"'{name}' has a state for each rank, so the number of hosts cannot change. Remove "
                "cluster.min_hosts or, if it is the same on every rank, pass per_rank=False."
            )
        with _naming_the_line:
            self._engine.track(name, thing, per_rank=per_rank)
        return thing

    def restore(self, init: Callable[[], _Tree], shardings: Any = None) -> _Tree:
        """The state: from a snapshot, else from a checkpoint, else from `init()`.

        `init` is always traced, as by `jax.jit`. `shardings` is a `PartitionSpec`, or a tree of
        them for any parts of the state. The rest is sharded as a model's weights would be.
        """
        if self._stepper.tree:
            raise _misuse("run.restore was called before. Put all of the state into one tree.")
        if not callable(init):
            raise _misuse(
                f"run.restore takes a function that makes the state, not a {type(init).__name__}. "
                "Write run.restore(lambda: ...)."
            )
        with _naming_the_line:
            return self._stepper.restore(init, shardings)

    def jit(self, fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`jax.jit` under the mesh. After a recovery it traces `fn`, but does not compile it.

        A result that looks like the state, or like a part of it, has the state's shardings.
        """
        return LoopJit(self._engine, self._stepper.timer, lambda: self._stepper.tree, fn, options)

    def steps(self) -> Iterator[Any]:
        """Each remaining step's global batch, on the devices, or None without a data loader."""
        self._require_state("steps")
        return self._stepper.steps(users_line())

    def commit(
        self, state: Any, values: Mapping[str, Any] | None = None, /, **metrics: Any
    ) -> None:
        """End the step with this state. The metrics are logged every `trainer.logging_iter` steps.

        An ordinary step does not wait for the devices. When the run is to stop or to resize, this
        raises a `BaseException`, which the loop must let pass.
        """
        self._require_state("commit")
        with _naming_the_line:
            if values is not None and not isinstance(values, Mapping):
                raise ConfigError(
                    "run.commit takes the state as one tree, and then metrics by name, as in "
                    "run.commit((params, opt_state), loss=loss)."
                )
            self._stepper.commit(state, {**values, **metrics} if values else metrics)

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Record numbers, text and images at `step`, now. Rank 0's values are kept."""
        self._require_state("log")
        with _naming_the_line:
            self._stepper.ctx.log(values, **more)

    def finish(self, reason: str = "") -> None:
        """End the run for good at the last committed step, and save it. `steps` yields no more.

        `raytrain status` shows `reason`.
        """
        self._require_state("finish")
        with _naming_the_line:
            self._stepper.end(users_line(), str(reason) or "the loop called run.finish()")

    def _require_state(self, method: str) -> None:
        if not self._stepper.tree:
            raise _misuse(
                f"run.{method} needs a state. Call `state = run.restore(init)` before it."
            )


def _misuse(message: str) -> ConfigError:
    return ConfigError(at_users_line(message))


class _NamingTheLine:
    """Puts the user's line before the message of a `ConfigError`. A class costs a step least."""

    def __enter__(self) -> None: ...

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if type(error) is ConfigError:
            error.args = (at_users_line(str(error)),)


_naming_the_line = _NamingTheLine()
