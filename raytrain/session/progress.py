"""What a launch has achieved so far, kept up to date from its ranks' messages."""

from typing import assert_never

from loguru import logger

from raytrain.config.root import Config
from raytrain.errors import ConfigError, RunFailed
from raytrain.protocol import messages
from raytrain.records.encoding import plain
from raytrain.records.summary import Saved
from raytrain.run.checkpoint_search import own_candidates
from raytrain.run.checkpoints import checkpoints_location
from raytrain.run.resume import RescuedStep, check_none_lost
from raytrain.session.incidents import Incidents
from raytrain.session.reporter import Reporter
from raytrain.session.requests import Requests


class LaunchProgress:
    """Takes the messages that outlast an attempt, whether from Ray or from this process."""

    def __init__(
        self, config: Config, reporter: Reporter, incidents: Incidents, requests: Requests
    ) -> None:
        self.has_restored = self.has_trained = False
        self.checkpoint = 0
        """The newest step that this launch has saved, or has restored from storage."""
        self.executables: dict[str, str] = {}
        """The keys of the stored programs that this launch has used, by slot."""
        self.saved: Saved | None = None
        """The newest checkpoint that the run is known to have."""
        self._config, self._reporter = config, reporter
        self._incidents, self._requests = incidents, requests
        self.saved_in: int | None = None
        """The last attempt that has saved."""
        self.rescue: RescuedStep | None = None
        """A rescued snapshot that is newer than every checkpoint."""
        self.logged = 0
        """The history is whole before this step."""
        self._hosts = self._attempt = 0

    @property
    def rescue_folders(self) -> tuple[str, ...]:
        folders = (self.rescue.folder, *self.rescue.older) if self.rescue else ()
        return tuple(folder.url for folder in folders)

    @property
    def stored(self) -> int:
        """The newest step in storage."""
        return self.rescue.step if self.rescue else self.checkpoint

    def restored(
        self, step: int, source: str, hosts: int, attempt: int = 0, history: messages.History = ()
    ) -> None:
        """Training goes on from `step`, so the history after it is void."""
        if self.rescue and step < self.rescue.step:  # It was damaged.
            logger.warning(f"Going on from step {step}, not from the rescued {self.rescue.step}.")
            self.rescue = None
        if source in ("checkpoint", "fresh"):
            self._check_none_lost(step)
            self.checkpoint = step
            self._incidents.checkpointed(step)
        self._hosts, self._attempt, self.has_restored = hosts, attempt, True
        self._reporter.recorder.rewind(step)
        for logged, values in history:  # What a dead host or driver never passed on.
            if logged >= self.logged:
                self._reporter.recorder.metrics(logged, values)
        self.logged = step
        self._reporter.event("restored", step=step, source=source, attempt=attempt)
        self._incidents.restored(step)
        self._requests.restarted(step)

    def _check_none_lost(self, step: int) -> None:
        """A worker has found nothing newer than `step` in storage. Do not start over in silence."""
        if self.has_trained and self.saved and step < self.saved.step:
            try:
                check_none_lost(self._config, self.saved, own_candidates(self._config))
            except ConfigError as error:
                raise RunFailed(str(error)) from None

    def take(self, message: messages.RunMessage, rank: int, at: float) -> None:
        """Act on a message that a rank sent at time `at`."""
        reporter, requests, sender = self._reporter, self._requests, {"rank": rank, "time": at}
        match message:
            case messages.StepsDone(steps):
                self.has_trained = True
                self._incidents.stepped(steps, self._hosts, at)
            case messages.Metrics(step, values):
                self.logged = step
                reporter.metrics(step, values)
            case messages.UseTracker(name):
                reporter.use_tracker(name, self._incidents.step)
            case messages.UserEvent(kind, fields):
                reporter.event(kind, **{**sender, **fields})
            case messages.Observation():
                reporter.event(message.event, **sender, **plain(vars(message)))
            case messages.Printed(text, str(level)):
                reporter.log(level, rank, text, at)
            case messages.Printed(text):
                reporter.printed(rank, text, at)
            case messages.Request(kind, options):
                requests.add(kind, **options)
            case messages.RequestDone(id, ok, text):
                requests.done(id, ok, text)
            case messages.SaveStarted(step):
                requests.saving(step)
            case messages.Saved(step, details):
                requests.saved(step)
                if details is not None:
                    self.checkpoint, self.rescue, self.saved_in = step, None, self._attempt
                    self.saved = Saved(step=step, folder=str(checkpoints_location(self._config)))
                    self._incidents.checkpointed(step)
                    reporter.event("checkpoint", **{**sender, "step": step, **details})
            case messages.SaveFailed(step, error):
                requests.saved(step, error)
                reporter.event("save_failed", **sender, step=step, error=error)
            case messages.ExecutableStored(slot, key):
                self.executables[slot] = key
            case _:
                assert_never(message)
