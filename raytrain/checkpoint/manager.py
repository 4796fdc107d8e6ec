"""`rt.Checkpointer`: chooses the starting state, and saves in the background."""

import contextlib
import dataclasses
import json
import numbers
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from loguru import logger

from raytrain.checkpoint.assembly import Assembly
from raytrain.checkpoint.matching import ModelPaths
from raytrain.checkpoint.retention import Retention, is_between_validations
from raytrain.checkpoint.start import Start, Starter
from raytrain.config.root import Config
from raytrain.distributed.agreement import Agreement
from raytrain.distributed.deadline import Deadline
from raytrain.errors import RaytrainError, StorageError, did_you_mean
from raytrain.run import checkpoints
from raytrain.snapshot.capture import Loan
from raytrain.storage.failures import DISK_FULL
from raytrain.storage.kvstore import kvstore_spec
from raytrain.storage.location import Location

if TYPE_CHECKING:
    from raytrain.checkpoint.writer import StepWriter


@dataclasses.dataclass(frozen=True)
class EngineInputs:
    """What the engine tells a `Checkpointer` beyond the arguments that subclasses pass on."""

    model_paths: ModelPaths = dataclasses.field(default_factory=ModelPaths)
    model_files: Callable[[], bytes | None] = lambda: None
    """Gives a zip file of what an export needs beside the weights."""
    rescues: tuple[str, ...] = ()
    """The folders of rescued snapshots to start from, newest first."""
    borrow: Callable[[], Loan | None] = lambda: None
    """During `save`: gives the state in a snapshot's memory, if the run takes snapshots."""


class Checkpointer:
    """Saves and restores the train state. Every rank makes the same calls in the same order.

    A subclass in `checkpoint.type` can add to what a run saves or starts from. It must keep the
    format, since launch checks, commands and `load_params` read the folder without it.

    `report(kind, **fields)` records an event.
    `before_commit()` is called on rank 0 before a step becomes visible and before anything is
    deleted; if it raises, neither happens.
    """

    engine_inputs = EngineInputs()
    """Set by the engine before `start`. It is no part of the public interface."""

    def __init__(
        self,
        config: Config,
        *,
        rank: int,
        report: Callable[..., None],
        before_commit: Callable[[], None],
    ) -> None:
        self.config, self.rank = config, rank
        self.location = checkpoints.checkpoints_location(config)
        self._settings, self._run = config.checkpoint, checkpoints.run_name(config)
        self._report, self._before_commit = report, before_commit
        self._retention = Retention(self.location, self._run, self._settings, before_commit)
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._written = threading.Event()
        self._written.set()
        self._committed: list[int] = []
        self._failures: list[str] = []
        """The errors of the saves that have failed since the last one that succeeded."""
        self._stored: int | None = None
        """The last step that was loaded, or whose save was started."""
        self._resumed: int | None = None
        """The step of this folder that was restored, and so is known to be whole."""
        self._has_made_room = False
        self._unsaved_metrics: tuple[int, Mapping[str, Any]] | None = None
        """A step that has not been saved yet, with its metrics."""
        self._saved_metrics: dict[str, float] = {}
        """Those of the last save. They are committed with it, so that no fault parts the two."""
        self._has_checked_metric = self._has_read_scores = False
        self._scores: dict[int, float] = {}
        """The `best_metric` of the steps that are saved, or are being saved."""
        if self.location.scheme == "gs":
            kvstore_spec(self.location)  # The first caller's identity is the one that can write.

    def start(
        self,
        abstract_items: Mapping[str, Any],
        initialize: Callable[[], Mapping[str, Any]],
        resume: str | None = None,
        derive: Callable[[Any], Mapping[str, Any]] | None = None,
    ) -> Start:
        """The state to train from. `initialize` is called only if some of its result is needed.

        `derive` is a pure function from the model item to fresh values of the other items, for
        those that are not loaded. Without it, only the EMA follows the loaded weights.
        """
        inputs = self.engine_inputs
        assembly = Assembly(abstract_items, initialize, derive, inputs.model_paths)
        ranks = Agreement(self.rank)
        starter = Starter(self.config, ranks, assembly, self._report, self._before_commit)
        rescues = [Location(folder, self.location.options) for folder in inputs.rescues]
        start = starter.start(resume, rescues)
        self._stored = start.meta.get("step")
        if start.source == str(self.location / str(self._stored)):
            self._resumed = self._stored
        return start

    def save(self, step: int, items: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
        """Returns when the arrays may be donated. Waits first for the save before, if need be."""
        from raytrain.checkpoint.writer import StepWriter  # It imports Orbax, which is slow.

        self._written.wait()
        self._raise_if_too_many_failures()
        began = time.monotonic()
        frozen_meta = json.dumps({**meta, **self.engine_inputs.model_paths.meta})
        noted_step, noted = self._unsaved_metrics or (None, {})
        self._saved_metrics = _numbers(noted) if noted_step == step else {}
        writer = StepWriter(
            self.location,
            step,
            items,
            run=self._run,
            was_restored=step == self._resumed,
            ranks=Agreement(self.rank),
            before_change=self._before_commit,
            loan=self.engine_inputs.borrow(),
            model_files=self.engine_inputs.model_files,
            metrics=self._saved_metrics.copy,
        )
        self._stored = step
        self._written.clear()
        self._submit(lambda: self._save(step, writer, json.loads(frozen_meta), began))
        if self._unsaved_metrics:
            self.note_metrics(*self._unsaved_metrics)
        if not self._settings.dcp_async_mode_enabled:
            self._jobs.join()
            self._raise_if_too_many_failures()

    def amend(self, step: int, meta: Mapping[str, Any]) -> None:
        """Update a committed step's meta atomically. If that fails, the step stays as it was."""
        changes, folder = json.loads(json.dumps(meta)), self.location / step

        def write() -> None:
            self._before_commit()
            if checkpoints.is_committed(folder):
                manifest = checkpoints.read_manifest(folder)
                checkpoints.write_manifest(folder, manifest | {"meta": manifest["meta"] | changes})

        if self.rank == 0:
            self._submit(lambda: self._deadline(f"Completing step {step}").run(write))

    def poll(self) -> list[int]:
        """The steps committed since the last call. Raises once too many saves have failed."""
        self._raise_if_too_many_failures()
        return [self._committed.pop(0) for _ in range(len(self._committed))]

    def note_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        """Keep a step's metrics with its checkpoint, whether that is saved before or after."""
        if self._unsaved_metrics and self._unsaved_metrics[0] == step:
            values = {**self._unsaved_metrics[1], **values}
        self._unsaved_metrics = None if step == self._stored else (step, values)
        if self.rank == 0 and step == self._stored:
            self._saved_metrics.update(numeric := _numbers(values))
            if self._settings.best_metric in numeric:
                self._scores[step] = numeric[self._settings.best_metric]
            self._submit(lambda: self._write_metrics(step, numeric))

    def would_keep(self, step: int, values: Mapping[str, Any]) -> bool:
        """Whether a checkpoint with these metrics would be among the best. For rank 0 to ask."""
        settings = self._settings
        if not isinstance(score := values.get(settings.best_metric), numbers.Real):
            self._check_metric_once(step, values)
            return False
        if not self._has_read_scores:
            stored = checkpoints.read_scores(self.location, settings.best_metric)
            self._scores, self._has_read_scores = stored | self._scores, True
        scores = {s: each for s, each in self._scores.copy().items() if s < step}
        ranked = checkpoints.rank_steps(scores | {step: float(score)}, settings.best_mode)
        return step in ranked[: settings.keep_best]

    def wait(self) -> None:
        """Wait until nothing is being written. Raises if the last save failed."""
        self._jobs.join()
        if self._failures:
            raise StorageError(self._failures[-1])

    def close(self) -> None:
        """Wait for the save under way to succeed or fail, and stop the background thread."""
        if self._thread:
            self._jobs.put(None)
            self._thread.join()
            self._thread = None

    def _raise_if_too_many_failures(self) -> None:
        if (count := len(self._failures)) >= self._settings.max_failures:
            raise StorageError(
                f"Giving up after {count} failed save(s) in a row (checkpoint.max_failures). "
                f"Earlier checkpoints are untouched. {self._failures[-1]}"
            )

    def _submit(self, job: Callable[[], None]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="checkpoint", daemon=True)
            self._thread.start()
        self._jobs.put(job)

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception as error:  # Only housekeeping gets here. The next save repeats it.
                logger.warning(f"Could not tidy up {self.location}: {error}")
            finally:
                del job
                self._jobs.task_done()
        self._jobs.task_done()

    def _deadline(self, task: str) -> Deadline:
        return Deadline(self._settings.timeout, task)

    def _save(self, step: int, writer: "StepWriter", meta: dict[str, Any], began: float) -> None:
        if self.rank == 0 and not self._has_made_room:
            self._has_made_room = True
            with contextlib.suppress(Exception):  # The tidying after the save reports it.
                self._tidy(self._resumed)
        try:
            size = writer.write(meta, self._deadline(f"Writing {self.location / step}"))
        except Exception as error:
            reason = str(error) if isinstance(error, RaytrainError) else repr(error)
            if DISK_FULL in reason and self.rank == 0:
                reason += f" {self._retention.room_advice()}"
            message = f"The save of step {step} failed. {reason}"
            try:
                if self.rank == 0:
                    logger.warning(message)
                    self._report("save_failed", step=step, error=reason)
            finally:
                self._failures = [*self._failures, message]
                self._written.set()
            if self.rank == 0:
                # By the wall clock: this is not worth waiting out an outage for.
                limit = Deadline(min(self._settings.timeout, 30), "Cleaning up", time.monotonic)
                with contextlib.suppress(StorageError):
                    limit.run(writer.clean_up)
            return
        self._failures = []
        self._committed.append(step)
        self._written.set()
        if self.rank == 0 and size is not None:
            seconds = time.monotonic() - began
            self._report("checkpoint", step=step, seconds=seconds, bytes=size)
            if self._settings.verbose:
                logger.info(
                    f"Saved step {step} to {self.location / step} "
                    f"({size / 1e6:,.1f} MB in {seconds:.1f} s)"
                )
        if self.rank == 0:
            self._tidy(step)

    def _check_metric_once(self, step: int, values: Mapping[str, Any]) -> None:
        metric = self._settings.best_metric
        if is_between_validations(values, metric):
            return
        if self._settings.keep_best and metric not in values and not self._has_checked_metric:
            logger.warning(
                f"Step {step} has no '{metric}', so checkpoint.keep_best cannot rank it. Save on "
                "steps that log it, or change checkpoint.best_metric. "
                + did_you_mean(metric, values)
            )
        self._has_checked_metric = True

    def _write_metrics(self, step: int, values: dict[str, float]) -> None:
        if self._failures:  # The step was not saved.
            self._scores.pop(step, None)
            return
        self._check_metric_once(step, values)

        def write() -> None:
            if checkpoints.is_committed(folder := self.location / step):
                merged = checkpoints.read_step_metrics(folder) | values
                (folder / checkpoints.METRICS).write_json(merged)

        self._deadline(f"Writing the metrics of step {step}").run(write)
        if self._settings.keep_best:
            self._tidy(step)

    def _tidy(self, newest: int | None) -> None:
        self._deadline("Deleting old checkpoints").run(lambda: self._retention.tidy(newest))


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items() if isinstance(value, numbers.Real)}
