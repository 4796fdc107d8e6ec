"""One launch's hold on its run folder: the lease, the records, the console and live requests."""

import contextlib
import hashlib
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from loguru import logger

from raytrain.config.root import Config
from raytrain.driver.incidents import KEPT_STEPS, Incidents
from raytrain.driver.requests import Requests
from raytrain.driver.signals import Interrupted, Signals
from raytrain.driver.terminal import log_line, logging_to
from raytrain.errors import ConfigError, RunFailed, RunStopped, StorageError
from raytrain.run.checkpoints import checkpoints_location
from raytrain.run.console import Console
from raytrain.run.lease import Lease
from raytrain.run.local_status import remove_local_status, write_local_status
from raytrain.run.outages import OutagePolicy, without_waiting
from raytrain.run.provenance import write_provenance
from raytrain.run.recorder import Recorder
from raytrain.run.records import read_object
from raytrain.run.requests import answer_request, pending_requests
from raytrain.run.storage import Location
from raytrain.train.link import Outcome

LOG_LINES = 20_000


class Session:
    """Takes the ranks' messages, whether they come over Ray or from this process."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.run = Location(config.job.run_dir)
        self.requests = Requests(config.checkpoint.save_minutes)
        self.signals = Signals(lambda: self.requests.add("stop"))
        self.incidents = Incidents(lambda **fields: self.event("incident", **fields))
        self.executables: dict[str, str] = {}
        self.checkpoint = 0
        """The newest step that this launch has saved."""
        self.has_trained = False
        self.outcome: Outcome | None = None
        self.exporter: Any = None
        """Is also told of `metrics(step, values)` and of each `event(kind, fields)`."""
        self._console, self._lease = Console(), Lease(self.run)
        self._name = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._digest = hashlib.sha256(json.dumps(config.to_dict()).encode()).hexdigest()
        self._output: deque[str] = deque(maxlen=LOG_LINES)
        self._warnings: deque[tuple[int, str]] = deque(maxlen=20)
        self._files: dict[str, bytes] = {}
        self._closing = threading.Event()
        self._hosts, self._journaled, self._written = 0, 0, ""
        timeout = config.recovery.storage_timeout
        self._outages = OutagePolicy(timeout, self._on_own_storage_wait, self._confirm_lease)
        self._storage_waits: dict[int | None, str] = {}
        """Why each rank is waiting for storage; under None, why the driver is."""
        self._storage_lock = threading.Lock()

    @contextlib.contextmanager
    def open(self, check: Callable[[], None], archive: bytes | None) -> Iterator[None]:
        """Hold the run. `check` refuses the launch, once no other can change the folder."""
        show = lambda level, text: self.print(log_line(level, None, text))  # noqa: E731
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.signals.handled())
            stack.enter_context(logging_to(show))
            stack.callback(self._console.close)
            try:
                self._recorder = Recorder(self.run)
            except StorageError as error:
                raise ConfigError(str(error)) from None
            chores = threading.Thread(target=self._do_chores, name="session", daemon=True)
            problem: BaseException | None = None
            try:
                self._lease.acquire()
                check()
                # Only now, so that a wrong endpoint or a lack of credentials fails promptly.
                stack.enter_context(self._outages)
                self._begin(archive)
                chores.start()
                yield
            except BaseException as error:
                problem = error
            self.signals.leaving = True
            self._closing.set()
            if problem:
                self._outages.give_up()
            if chores.is_alive():
                chores.join(30)
            self._end(problem)

    def _begin(self, archive: bytes | None) -> None:
        config = self.config
        place = str(checkpoints_location(config))
        trainer, hosts = config.trainer, config.cluster.hosts
        self.event("launch", max_iter=trainer.max_iter, hosts=hosts, checkpoints=place)
        write_provenance(self.run, config, archive)
        self.print(f"Run folder: {self.run}")
        left = read_object(self.run / "journal.json") or {}
        if left.get("config") == self._digest:
            self.incidents.journal = {int(s): tuple(e) for s, e in left["steps"].items()}
            self.incidents.open(
                left["time"],
                left["step"],
                kind="driver_lost",
                rank=None,
                step=left["step"],
                cause="The last launch ended without a word.",
            )

    def _end(self, problem: BaseException | None) -> None:
        step = self.outcome.step if self.outcome else self.incidents.step
        interrupted = isinstance(problem, Interrupted | KeyboardInterrupt)
        if not self._lease.held or (isinstance(problem, ConfigError) and not self.has_trained):
            self._lease.release()
            if self.has_trained or self._lease.lost:
                self._recorder.abandon()
            else:
                with without_waiting():
                    self._recorder.discard()
            raise problem or RunFailed(f"Another launch has taken over {self.run}.")
        if problem is None:
            self.incidents.close_all(time.time())
            state = "finished" if self.outcome and self.outcome.reason == "finished" else "stopped"
            message = (
                f"{'Finished' if state == 'finished' else 'Saved and stopped'} at step {step}."
            )
        elif interrupted:
            state, message = "stopped", "Stopped without saving."
        else:
            state, message = "failed", str(problem) or type(problem).__name__
        self.event("end", state=state, step=step, error=message if state == "failed" else None)
        self.requests.end(problem is None, message)
        if self._recorder.close():
            with contextlib.suppress(StorageError):
                self._write_files()
                (self.run / "journal.json").delete()
                self._remove_unused_executables()
            self._lease.release()
        else:
            self._lease.let_expire()
        if state == "stopped" and (self.signals.received or interrupted):
            raise RunStopped(f"{message} Launch it again to resume.", self.signals.received or 2)
        if problem:
            raise problem
        self._console.print(message)

    def event(self, event: str, /, **fields: Any) -> None:
        if event != "progress":
            self._recorder.event(event, **fields)
        self._console.show(event, fields)
        if self.exporter:
            self.exporter.event(event, fields)

    def print(self, text: str) -> None:
        self._output.append(text)
        self._console.print(text)

    def keep_log(self, name: str, content: bytes) -> None:
        """Put a process's own output in the run folder, without waiting."""
        self._files[f"logs/{self._name}/{name}.log"] = content

    def flush(self) -> None:
        """Make the history durable before a checkpoint is, and vouch for the lease."""
        self._recorder.flush()
        self._confirm_lease()

    def _confirm_lease(self) -> None:
        if not self._lease.confirm():
            raise StorageError(f"Another launch has taken over {self.run}.")

    @property
    def waits_for_storage(self) -> bool:
        return bool(self._storage_waits)

    def note_storage_wait(self, rank: int | None, reason: str | None) -> None:
        """Record why a rank, or else the driver, is waiting for storage; None when it is not."""
        with self._storage_lock:
            waits = self._storage_waits
            before = next(iter(waits.values()), None)
            if reason:
                waits[rank] = reason if rank is None else f"Rank {rank}: {reason}"
            else:
                waits.pop(rank, None)
            if (first := next(iter(waits.values()), None)) != before:
                self.event("storage_wait", reason=first)

    def _on_own_storage_wait(self, reason: str | None) -> None:
        self.note_storage_wait(None, reason)
        if reason is None:
            remove_local_status(self.run)
            return
        if self._closing.is_set() and self.signals.received:
            self._outages.give_up()
        summary = self._recorder.summary()
        summary.storage_wait, summary.step = reason, self.incidents.step or summary.step
        summary.touch(time.time())
        write_local_status(self.run, summary, self._lease.holder)

    def check_lease(self) -> None:
        if not self._lease.held:
            raise RunFailed(f"Another launch has taken over {self.run}.")

    def restored(self, step: int, source: str, hosts: int) -> None:
        """Training goes on from `step`. Nothing may be logged before this."""
        self._hosts = hosts
        self.signals.can_save = True
        self._recorder.rewind(step)
        self.event("restored", step=step, source=source)
        self.incidents.restored(step)
        self.requests.restarted(step)
        if source in ("checkpoint", "fresh"):
            self.checkpoint = step
            self.incidents.checkpointed(step)

    def take(self, kind: str, fields: Mapping[str, Any], rank: int, at: float) -> None:
        """Act on a message that a rank sent at time `at`."""
        match kind:
            case "journal":
                self.has_trained = True
                self.incidents.stepped(fields["steps"], self._hosts, at)
            case "metrics":
                self._recorder.metrics(fields["step"], fields["values"])
                if self.exporter:
                    self.exporter.metrics(fields["step"], fields["values"])
            case "report":
                self._report(fields["event"], {"rank": rank, "time": at, **fields["fields"]})
            case "log":
                self._log(fields["level"], rank, fields["text"])
            case "print":
                self.print(f"[rank {rank}] {fields['text']}" if rank else fields["text"])
            case "request":
                self.requests.add(fields["order"])
            case "saving":
                self.requests.saving(fields["step"])
            case "saved":
                self.requests.saved(fields["step"])
            case "executable":
                self.executables[fields["slot"]] = fields["key"]

    def _log(self, level: str, rank: int, text: str) -> None:
        """A warning that every rank gives is shown once."""
        if level == "INFO" or all(said != text or by == rank for by, said in self._warnings):
            self.print(log_line(level, rank, text))
            if level != "INFO":
                self._warnings.append((rank, text))

    def _report(self, event: str, fields: dict[str, Any]) -> None:
        if event == "request_done":
            self.requests.done(fields["id"], fields["ok"], fields["message"])
            return
        if event == "checkpoint":
            self.checkpoint = fields["step"]
            self.incidents.checkpointed(fields["step"])
            self.requests.saved(fields["step"])
        elif event == "save_failed":
            self.requests.saved(fields["step"], fields["error"])
        self.event(event, **fields)

    def _do_chores(self) -> None:
        """All that waits for storage, so that supervision never does."""
        seen: set[str] = set()
        period, due = (2.0 if self.run.is_local else 10.0), 0.0
        while not self._closing.wait(0.5 if self.run.is_local else 2.0):
            try:
                for request in pending_requests(self.run):
                    if request["id"] not in seen:
                        seen.add(request["id"])
                        self.requests.add(**request)
                self._answer_requests()
                if self._lease.held and time.monotonic() >= due:
                    due = time.monotonic() + period
                    self._write_journal()
                    self._write_files()
            except StorageError as error:
                logger.debug("Trying again later: {}", error)

    def _answer_requests(self) -> None:
        while answers := self.requests.answers:
            answer_request(self.run, *answers[0])
            answers.pop(0)

    def _write_files(self) -> None:
        self._answer_requests()
        if (output := "\n".join([*self._output.copy(), ""])) != self._written:
            self._written = output
            self.keep_log("output", output.encode(errors="replace"))
        for name, content in self._files.copy().items():
            (self.run / name).write_bytes(content)
            if self._files.get(name) is content:
                del self._files[name]

    def _write_journal(self) -> None:
        """What the next launch needs to check its redone steps, should this driver die."""
        step, journal = self.incidents.step, self.incidents.journal.copy()
        if self.has_trained and step != self._journaled:
            steps = {s: journal[s] for s in sorted(journal)[: KEPT_STEPS // 10]}
            left = {"config": self._digest, "step": step, "time": time.time(), "steps": steps}
            (self.run / "journal.json").write_bytes(json.dumps(left).encode())
            self._journaled = step

    def _remove_unused_executables(self) -> None:
        folder = self.run / "executables"
        if self.has_trained:
            for name in set(folder.list()) - set(self.executables.values()):
                (folder / name).delete()
