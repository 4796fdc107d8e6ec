"""Starts an engine's checkpoints, and tells the driver and the client how they end."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from raytrain.checkpoint.manager import EngineInputs
from raytrain.checkpoint.matching import ModelPaths
from raytrain.checkpoint.start import Start
from raytrain.distributed.shards import by_path
from raytrain.engine.backend import Backend
from raytrain.engine.log import user_event
from raytrain.engine.phases import Phases
from raytrain.errors import StorageError
from raytrain.protocol import messages
from raytrain.snapshot.capture import Loan, Snapshotter

Meta = dict[str, Any]


class Items:
    """How a state is divided into a checkpoint's items. By default all of it is `model`."""

    model_paths = ModelPaths()
    first_weights: Mapping[str, Any] = {}
    """Defaults for `checkpoint.init`."""
    derive: Callable[[Any], Mapping[str, Any]] | None = None
    """From a loaded `model`, first values for the items that are not loaded."""

    def model_files(self) -> bytes | None:
        """A zip file to keep in each checkpoint. It is asked for on rank 0, in the background."""
        return None

    def split(self, state: Any) -> dict[str, Any]:
        return {"model": state}

    def join(self, items: dict[str, Any], step: int) -> Any:
        return items["model"]


class Observer:
    """What an engine's client may do around snapshots and saves. By default, nothing."""

    def before_storing(self) -> None:
        """Raise if the state must not be stored. This may wait for the devices."""

    def on_save_start(self, step: int) -> None: ...
    def on_save_started(self, step: int) -> None: ...
    def on_saved(self, step: int) -> None:
        """Ranks may learn that a save is committed at different steps."""


class Saves:
    """One rank's checkpoints, on the training thread."""

    def __init__(self, backend: Backend, phases: Phases, items: Items, observer: Observer) -> None:
        self._backend, self._link, self._phases = backend, backend.link, phases
        self._items, self._observer = items, observer
        self.checkpointer = backend.checkpointer(items.first_weights, self._report)
        self.checkpointer.engine_inputs = EngineInputs(
            items.model_paths, items.model_files, self._link.rescues, self._borrow
        )
        self.snapshots: Snapshotter | None = None
        """If set, saves are written from its memory."""
        self.is_resumed = False
        """Whether the state came from one of this run's own checkpoints, or from its rescue."""
        self.last: int | None = None
        """The last step that was restored from a checkpoint, or whose save was started."""
        self._secured: int | None = None
        """A committed step whose save the observer has not heard of."""
        self._amended: list[int] = []
        self._writing: tuple[int, list[jax.Array]] | None = None
        self._reported: int | None = None

    def start(self, init: Callable[[], Any], like: Any) -> tuple[Any, Start]:
        """The state from the run's checkpoints, or from wherever else the config starts it."""
        items, checkpointer = self._items, self.checkpointer
        start = checkpointer.start(
            items.split(like), lambda: items.split(init()), self._link.resume, items.derive
        )
        self.is_resumed = (start.source or "").startswith(f"{checkpointer.location}/")
        self.last = start.meta.get("step") if self.is_resumed else None
        self.is_resumed |= start.source in self._link.rescues
        return items.join(start.items, start.meta.get("step", 0)), start

    def save(self, step: int, state: Any, meta: Callable[[], Meta]) -> None:
        """Start a checkpoint. Of a secured step, only the meta is written again."""
        self._observer.on_save_start(step)
        with self._phases.during("save"):
            if self._link.rank == 0:
                self._link.send(messages.SaveStarted(step))
            if self._secured == step:
                self._backend.gather(None)  # No rank's observer has raised.
                self.checkpointer.amend(step, meta())
                self._amended.append(step)
                self._reported = None
            else:
                self._write(step, state, meta())
        self._observer.on_save_started(step)

    def secure(self, step: int, state: Any, meta: Callable[[], Meta]) -> None:
        """Commit a checkpoint now. A failure counts as any other save's, and does not raise."""
        with self._phases.during("save"), contextlib.suppress(StorageError):
            if self.last != step:
                self._write(step, state, meta())
            self.checkpointer.wait()
            self._secured = step

    def amend(self, step: int, changes: Meta) -> None:
        """Add to the meta of a committed step, and wait until that is stored."""
        with self._phases.during("save"):
            self.checkpointer.amend(step, changes)
            self.checkpointer.wait()

    def announce(self) -> None:
        """Tell of the saves that have been committed. Raises once too many have failed."""
        steps = [step for step in self.checkpointer.poll() if step != self._secured]
        steps, self._amended = steps + self._amended, []
        for step in steps:
            if self._link.rank == 0 and step != self._reported:
                self._link.send(messages.Saved(step, None))
            self._observer.on_saved(step)

    def _write(self, step: int, state: Any, meta: Meta) -> None:
        self._writing = step, jax.tree.leaves(state)
        try:
            self.checkpointer.save(step, self._items.split(state), meta | self._settings)
        finally:
            self._writing = None
        self.last = step

    def _borrow(self) -> Loan | None:
        return self.snapshots.lend(*self._writing) if self.snapshots and self._writing else None

    def describe(self, like: Any) -> tuple[list[tuple[str, str]], Meta]:
        """What makes a snapshot readable as a checkpoint: each leaf's item and path, and meta."""
        leaves, structure = jax.tree.flatten(like)
        items = self._items.split(jax.tree.unflatten(structure, range(len(leaves))))
        names = {n: (item, path) for item in items for path, n in by_path(items[item]).items()}
        meta = self._settings | self._items.model_paths.meta
        return [names[number] for number in range(len(leaves))], meta

    @functools.cached_property
    def _settings(self) -> Meta:
        config = self._backend.config
        return {"ema": list(config.emas), "config": config.to_dict()}

    def _report(self, kind: str, /, **fields: Any) -> None:
        message = as_message(kind, fields)
        if isinstance(message, messages.Saved):
            self._reported = message.step
        self._link.send(message)


def as_message(kind: str, fields: dict[str, Any]) -> messages.RunMessage:
    """The message for a checkpointer's event. A user's subclass may report any kind."""
    match kind, fields:
        case "checkpoint", {"step": step, **details}:
            return messages.Saved(step, user_event(kind, details).fields)
        case "save_failed", {"step": step, "error": error}:
            return messages.SaveFailed(step, str(error))
        case "checkpoint_damaged", {"step": step, "error": error}:
            return messages.CheckpointDamaged(step, str(error))
    return user_event(kind, fields)
