"""One launch's hold on its run folder: takes the lease, begins the records, and ends them."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from loguru import logger

from raytrain.clock import Clock, in_background
from raytrain.config.root import Config
from raytrain.errors import ConfigError, RaytrainError, RunFailed, RunStopped, StorageError
from raytrain.protocol.messages import Outcome
from raytrain.records.history import summary_file
from raytrain.records.recorder import Recorder
from raytrain.records.summary import load_summary
from raytrain.redaction import keys_in_use
from raytrain.run.checkpoints import checkpoints_location
from raytrain.run.leases import Leases
from raytrain.run.mailbox import answer_request, pending_requests
from raytrain.run.resume import Resumption
from raytrain.run.status import remove_local_status, write_local_status
from raytrain.session.finished import earlier_outcome
from raytrain.session.incidents import Incidents
from raytrain.session.launch_files import LaunchFiles
from raytrain.session.notifier import Notifier, Outbox
from raytrain.session.progress import LaunchProgress
from raytrain.session.reporter import Reporter
from raytrain.session.requests import Requests
from raytrain.session.rescues import Rescues
from raytrain.session.signals import Interrupted, Signals
from raytrain.storage.fence import GRANT_SECONDS
from raytrain.storage.location import Location
from raytrain.storage.outages import OutagePolicy, without_waiting

TRACKER_SECONDS = 60.0
"""How long the end of a launch waits for each tracker, unless it was interrupted."""


class Session:
    """Holds the lease from the start of a launch to its end, and owns the parts that use it."""

    def __init__(self, config: Config, clock: Clock = time) -> None:
        self.config, self.clock = config, clock
        self.run = Location(config.job.run_dir)
        self._leases = Leases(config)
        self.files = LaunchFiles(config, self._leases)
        self.rescues = Rescues(config, self._leases.run)
        self.logs = self.files.logs
        self.reporter = Reporter(config, self.logs)
        self.webhook = config.notify.url_to_post_to()
        keys_in_use.update(filter(None, [self.webhook]))
        self._notifier: Notifier | None = None
        self.requests = Requests(config.checkpoint.save_minutes, clock)
        self.incidents = Incidents(partial(self.reporter.event, "incident"))
        self.progress = LaunchProgress(config, self.reporter, self.incidents, self.requests)
        stop = partial(self.requests.add, "stop")
        self.signals = Signals(stop, can_save=lambda: self.progress.has_restored)
        self.found = Resumption()
        self.earlier_outcome: Outcome | None = None
        """How the run ended, if it has nothing left to do. The launch then writes nothing."""
        self.outcome: Outcome | None = None
        """How training ended. Set it before the session closes."""
        self._has_begun, self._closing = False, threading.Event()
        self._outages = OutagePolicy(config.recovery.storage_timeout, self._on_own_storage_wait)

    @contextlib.contextmanager
    def open(self, check: Callable[[], Resumption], archive: bytes | None) -> Iterator[None]:
        """Hold the run. `check` may refuse the launch, once no other can change the folder."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.signals.handled())
            stack.enter_context(self.reporter.showing_log())
            try:
                load_summary(self.run)  # Refuses a newer format before its lease is touched.
            except StorageError as error:
                raise ConfigError(str(error)) from None
            chores = threading.Thread(target=self._do_chores, name="session", daemon=True)
            problem: BaseException | None = None
            try:
                self._leases.acquire()
                stack.enter_context(self._leases.fence)
                self._leases.cancel_late_writes()
                self.found = check()
                self.earlier_outcome = earlier_outcome(self.config, self.found)
                if self.earlier_outcome is None:
                    self.reporter.recorder = Recorder(self.run, self._leases.run.number)
                    self._has_begun = True
                    # Only now, so that a wrong endpoint or a lack of credentials fails promptly.
                    stack.enter_context(self._outages)
                    if self.webhook:
                        self._notifier = stack.enter_context(self._notifying())
                    self._begin(archive)
                    chores.start()
                yield
            except BaseException as error:
                problem = error
            self.signals.ignore()
            self._closing.set()
            if problem:
                self._outages.give_up()
            if chores.is_alive():
                chores.join(30)
            is_hurried = self._leases.loss or isinstance(problem, Interrupted | KeyboardInterrupt)
            self.reporter.close_trackers(2.0 if is_hurried else TRACKER_SECONDS)
            is_refused = isinstance(problem, ConfigError) and not self.progress.has_trained
            if self._has_begun and not is_refused:
                self._end(problem)
            else:
                self._withdraw(problem)

    @contextlib.contextmanager
    def _notifying(self) -> Iterator[Notifier]:
        """Its reviews have a thread of their own, since the chores wait for storage."""

        def review() -> None:
            while not self._closing.wait(1.0):
                notifier.review(self.incidents.step)

        with contextlib.closing(Outbox(self.webhook)) as outbox:
            notifier = Notifier(self.config, outbox.send, self.clock)
            with self.reporter.telling(notifier):
                in_background(review)
                yield notifier

    def _begin(self, archive: bytes | None) -> None:
        config, found, before = self.config, self.found, self.reporter.recorder.summary()
        progress = self.progress
        progress.saved, progress.rescue, progress.logged = found.saved, found.rescue, found.logged
        self.files.undo.will_write(summary_file(self.run))
        self.reporter.event(
            "launch",
            max_iter=config.trainer.max_iter,
            hosts=config.cluster.hosts,
            checkpoints=str(checkpoints_location(config)),
            run_id=found.run_id,
            resumes=found.saved and found.saved.model_dump(),
        )
        self.files.begin(found, archive)
        self.reporter.print(f"Run folder: {self.run}")
        if left := self.files.read_journal():
            self.incidents.journal = {int(s): tuple(e) for s, e in left["steps"].items()}
            if before.launches and left["time"] < before.launches[-1].start:
                # The last launch died too early to write one, so this is of an earlier launch.
                left |= {"time": before.launches[-1].end, "step": before.step}
            step = max(left["step"], found.rescue.step if found.rescue else 0)
            self.incidents.open(
                left["time"],
                step,
                kind="driver_lost",
                rank=None,
                step=step,
                cause="The last launch ended without recording why.",
            )

    def _withdraw(self, problem: BaseException | None) -> None:
        """End a launch that was refused or had nothing to do, and leave the run as it was."""
        if self._notifier and problem:
            self._notifier.end("failed", str(problem), {})
        is_undone, was_held = True, self._leases.run.held
        with without_waiting():
            try:
                if self._has_begun:
                    self.reporter.recorder.discard()
                    self.files.undo.restore_files()
            except StorageError as error:
                is_undone = False
                if not self._leases.loss:
                    logger.warning("Could not clear up {}: {}", self.run, error)
            self._leases.release(without_trace=is_undone)
        self.check_lease()
        if was_held:
            self.files.undo.remove_empty_folders()
        if isinstance(problem, Interrupted | KeyboardInterrupt):
            raise RunStopped("Stopped before anything was changed.", self.signals.received or 2)
        if problem:
            raise problem
        why, how = f"trainer.max_iter is {self.config.trainer.max_iter}", "Raise trainer.max_iter"
        if self.found.meta.get("finished"):
            why = self.found.meta.get("finish_reason", "it was finished for good")
            how = "Launch another run with --resume and this one's path"
        self.reporter.console.print(
            f"{self.run} is already finished: it is at step {self.found.step}, and {why}. Nothing "
            f"was trained, and no setting was changed. {how} to train on, or choose a new job.name."
        )

    def _end(self, problem: BaseException | None) -> None:
        reporter, progress = self.reporter, self.progress
        step = self.outcome.step if self.outcome else self.incidents.step
        interrupted = isinstance(problem, Interrupted | KeyboardInterrupt)
        why = self.outcome.finish_reason if self.outcome and not problem else None
        because = f": {why.rstrip('.')}" if why else ""
        if problem is None:
            self.incidents.close_all(time.time())
            state, message = "stopped", f"Saved and stopped at step {step}."
            if self.outcome and self.outcome.reason == "finished":
                state, message = "finished", f"Finished at step {step}{because}."
                if self.found.checkpoint and not progress.has_trained:
                    message += " That step was already saved, so this launch trained nothing."
        elif interrupted:
            state, message = "stopped", "Stopped without saving."
            if reporter.recorder.summary().snapshots and self.config.recovery.rescue_timeout:
                message += " The hosts write their last snapshot to storage by themselves."
        else:
            state, message = "failed", str(problem) or type(problem).__name__
        error = message if state == "failed" else None
        reporter.event("end", state=state, step=step, error=error, finish_reason=why)
        self.logs.add(None, f"error: {error}" if error else message, is_fault=bool(error))
        if self._notifier:
            self._notifier.end(state, message, self.outcome.metrics if self.outcome else {})
        self.requests.end(problem is None, message)
        if self._leases.loss:
            reporter.recorder.abandon()
            self._leases.release()
        elif reporter.recorder.close():
            with contextlib.suppress(StorageError):
                self._answer_requests()
                self.files.end(set(progress.executables.values()) if progress.has_trained else None)
                if problem is None or progress.saved_in is not None:
                    self.rescues.delete(progress.saved_in if problem else None)
            self._leases.release()
        else:
            self._leases.let_expire()
        self.check_lease()
        if state == "stopped" and (self.signals.received or interrupted):
            raise RunStopped(f"{message} Launch it again to resume.", self.signals.received or 2)
        if problem:
            raise problem
        self.reporter.console.print(message)

    def flush(self, records: bool = True, seconds: float = 0.0) -> None:
        """Store the `records`, as before a commit, and confirm the lease for `seconds`."""
        if records:
            self.reporter.recorder.flush()
        self._leases.confirm(seconds)

    def flush_soon(self, records: bool, answer: Callable[[str | None], None]) -> None:
        """Serve a worker's `Flush` on another thread. `answer` always gets an error or None."""
        threading.Thread(target=lambda: answer(self._try_flush(records)), daemon=True).start()

    def _try_flush(self, records: bool) -> str | None:
        try:
            self.flush(records, GRANT_SECONDS)
        except Exception as error:
            return str(error) if isinstance(error, RaytrainError) else repr(error)
        return None

    def _on_own_storage_wait(self, reason: str | None) -> None:
        self.reporter.storage_wait(None, reason)
        if reason is None:
            remove_local_status(self.run)
            return
        if self._closing.is_set() and self.signals.received:
            self._outages.give_up()
        summary = self.reporter.recorder.summary()
        summary.storage_wait, summary.step = reason, self.incidents.step or summary.step
        summary.touch(time.time())
        write_local_status(self.run, summary, self._leases.run.holder)

    def check_lease(self) -> None:
        """Raise if the lease is known to be lost. It costs no request."""
        if loss := self._leases.loss:
            raise RunFailed(f"{loss} This one has stopped, and changed nothing since.")

    def _do_chores(self) -> None:
        """All that waits for storage, so that supervision never does."""
        seen: set[str] = set()
        tidied = self.progress.saved
        period, due = (2.0 if self.run.is_local else 10.0), 0.0
        while not self._closing.wait(0.5 if self.run.is_local else 2.0):
            try:
                for request in pending_requests(self.run):
                    if request["id"] not in seen:
                        seen.add(request["id"])
                        self.requests.add(**request)
                self._answer_requests()
                if time.monotonic() >= due:
                    due = time.monotonic() + period
                    self.files.update(self.incidents if self.progress.has_trained else None)
                saved, attempt = self.progress.saved, self.progress.saved_in
                if attempt is not None and saved != tidied:
                    self.rescues.delete(attempt)
                    tidied = saved
            except StorageError as error:
                logger.debug("Trying again later: {}", error)

    def _answer_requests(self) -> None:
        while answers := self.requests.answers:
            self._leases.confirm()
            answer_request(self.run, *answers[0])
            answers.pop(0)
