"""A run's present state, folded from its events, so that reading it costs one small file."""

import contextlib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from raytrain.records.bests import Bests
from raytrain.records.encoding import FORMAT, check_format, read_object
from raytrain.records.goodput import Ledger
from raytrain.records.history import read_events, summary_file
from raytrain.storage.location import Location

MAX_ENTRIES = 1000
"""The newest incidents, stragglers, warnings and profiles that are kept. Events hold them all."""
MAX_DETAILS = 10
"""How many of the newest incidents keep their traceback or stacks."""
MAX_DETAIL_CHARACTERS = 20_000
MAX_METRICS = 500

_INCIDENT_KEYS = (
    *("kind", "rank", "node", "phase", "step", "cause"),
    *("steps_redone", "seconds_lost", "verified"),
)
_WARNINGS = ("skipped", "save_failed", "checkpoint_damaged")


class Launch(BaseModel):
    """One launch of the run: the time for which one driver ran it, and how that ended."""

    start: float
    end: float
    state: str = "running"
    attempts: int = 0


class Saved(BaseModel):
    """A checkpoint that the run is known to have had."""

    step: int
    folder: str | None


class Summary(BaseModel):
    """Everything that `raytrain status` shows, but for the lease and the checkpoints."""

    format: int = FORMAT
    run_id: str | None = None
    """Tells this run from others of the same name. Release 0.1.0 stored none."""
    launches: list[Launch] = []
    step: int = 0
    max_iter: int | None = None
    steps_per_second: float | None = None
    hosts: int | None = None
    nodes: Any = None
    checkpoints: str | None = None
    saved: Saved | None = None
    """The newest checkpoint. Release 0.1.0 has it only in the events."""
    waiting: str | None = None
    storage_wait: str | None = None
    """Why the driver or a worker is waiting for storage."""
    error: str | None = None
    finish_reason: str | None = None
    """Why the job's code has finished the run."""
    metrics: dict[str, Any] = {}
    bests: Bests = Field(default_factory=Bests)
    snapshots: dict[str, Any] | None = None
    incidents: list[dict[str, Any]] = []
    stragglers: list[dict[str, Any]] = []
    warnings: list[dict[str, Any]] = []
    profiles: list[dict[str, Any]] = []
    ledger: Ledger = Field(default_factory=Ledger)

    def apply(self, event: Mapping[str, Any]) -> None:
        """Take in the next event."""
        kind = event["event"]
        fields = {key: value for key, value in event.items() if key != "event"}
        if kind == "launch":
            self._launch(fields)
        elif self.launches:
            self.touch(fields["time"])
            self._advance(kind, fields)
            self._note(kind, fields)

    def touch(self, time: float) -> None:
        """Note that the driver was alive at `time`."""
        if self.launches and self.launches[-1].state == "running":
            self.launches[-1].end = max(self.launches[-1].end, time)

    def log(self, record: Mapping[str, Any]) -> None:
        """Take in a step's metrics."""
        self.step = max(self.step, record["step"])
        self.bests.log(record)
        for name, value in record.items():
            if isinstance(value, int | float) and name != "step":
                self.metrics[name] = value
        if len(self.metrics) > MAX_METRICS:
            kept = sorted(self.metrics, key=metric_priority)[:MAX_METRICS]
            self.metrics = {name: self.metrics[name] for name in kept}

    def settle(self) -> None:
        """Account for the time up to the driver's last sign of life."""
        if self.launches:
            self.ledger.settle(self.launches[-1].end, self.step)

    def lose_driver(self) -> None:
        """Mark the last launch as dead: it recorded no end, and its driver is gone."""
        self.settle()
        launch = self.launches[-1]
        launch.state, self.waiting, self.storage_wait = "dead", None, None
        cause = (
            "The driver ended without a last record: it was killed, or it lost its machine or "
            "the run folder's storage."
        )
        self._incident({"kind": "driver_lost", "step": self.step, "cause": cause})

    def _launch(self, fields: Mapping[str, Any]) -> None:
        if self.launches and self.launches[-1].state == "running":
            # The run was meant to go on, so the time without a driver is lost time.
            self.lose_driver()
            self.launches[-1].end = max(self.launches[-1].end, fields["time"])
            self.ledger.fault()
            self.settle()
        self.launches.append(Launch(start=fields["time"], end=fields["time"]))
        self.ledger.launch(fields["time"])
        self.max_iter, self.hosts = fields.get("max_iter"), fields.get("hosts")
        self.checkpoints = fields.get("checkpoints")
        self.run_id = fields.get("run_id", self.run_id)
        if fields.get("resumes"):
            self.saved = Saved(**fields["resumes"])
        self.error = self.waiting = self.storage_wait = self.steps_per_second = None
        self.finish_reason = None

    def _advance(self, kind: str, fields: Mapping[str, Any]) -> None:
        """Apply the events that move the clock or the step."""
        launch, step = self.launches[-1], fields.get("step")
        if launch.state != "running":
            return
        if kind in ("timings", "incident", "end") and isinstance(step, int):
            repeated = kind == "incident" and self._find_incident(fields) is not None
            self.step = self.step if repeated else max(self.step, step)
        if kind == "timings":
            self.ledger.timings(launch.end, step or 0, fields["seconds"])
            self.steps_per_second = self.ledger.recent_rate() or self.steps_per_second
        elif kind == "waiting":
            self.ledger.wait(launch.end, self.step)
            self.waiting = fields.get("message")
        elif kind == "storage_wait":
            self.storage_wait = fields.get("reason")
        elif kind == "attempt":
            self.ledger.attempt(launch.end, self.step, first=not launch.attempts)
            launch.attempts += 1
            self.hosts, self.nodes, self.waiting = fields.get("hosts"), fields.get("nodes"), None
        elif kind == "restored":
            self._restored(fields["step"])
        elif kind == "end":
            self.settle()
            launch.state, self.error = fields["state"], fields.get("error")
            self.finish_reason = fields.get("finish_reason")
            self.waiting = self.storage_wait = None

    def _restored(self, step: int) -> None:
        until, redone = self.launches[-1].end, self.ledger.rewind(step)
        for incident in reversed(self.incidents):
            # An estimate, for when the new driver knows too little to work out the cost.
            if incident["kind"] == "driver_lost" and incident["steps_redone"] is None:
                incident["steps_redone"] = max(incident["step"] - step, 0)
                incident["seconds_lost"], redone = redone + until - incident["time"], 0.0
            until = incident["time"]
        self.step = step
        self.bests.rewind(step)

    def _note(self, kind: str, fields: dict[str, Any]) -> None:
        """Apply the events that are kept for a person to read."""
        if kind == "incident":
            if self._find_incident(fields) is None:
                self.ledger.fault()
            self._incident(fields)
        elif kind == "checkpoint":
            self.saved = Saved(step=fields["step"], folder=self.checkpoints)
        elif kind == "straggler":
            self._straggler(fields)
        elif kind == "snapshots":
            self.snapshots = fields
        elif kind == "profile":
            self.profiles = [*self.profiles, fields][-MAX_ENTRIES:]
        elif kind in _WARNINGS:
            entry = {**fields, "kind": kind}
            if not any(_same(entry, other, "kind", "step") for other in self.warnings):
                self.warnings = [*self.warnings, entry][-MAX_ENTRIES:]

    def _find_incident(self, fields: Mapping[str, Any]) -> dict[str, Any] | None:
        wanted = {"id": fields.get("id"), "launch": len(self.launches)}
        if wanted["id"] is None:
            return None
        for incident in reversed(self.incidents):
            if _same(incident, wanted, *wanted):
                return incident
            # A new driver may report the loss of the last one, which its launch already implied.
            lost = incident["kind"] == fields.get("kind") == "driver_lost"
            if lost and "id" not in incident and incident["launch"] == len(self.launches) - 1:
                incident.update(wanted)
                return incident
        return None

    def _incident(self, fields: Mapping[str, Any]) -> None:
        incident = self._find_incident(fields)
        if incident is None:
            incident = {**dict.fromkeys(_INCIDENT_KEYS), "launch": len(self.launches)}
            incident["time"] = fields.get("time", self.launches[-1].end)
            self.incidents = [*self.incidents, incident][-MAX_ENTRIES:]
        incident.update({k: v for k, v in fields.items() if v is not None and k != "time"})
        if "detail" in incident:
            incident["detail"] = str(incident["detail"])[-MAX_DETAIL_CHARACTERS:]
        for old in self.incidents[:-MAX_DETAILS]:
            old.pop("detail", None)

    def _straggler(self, fields: dict[str, Any]) -> None:
        for entry in self.stragglers:
            if _same(entry, fields, "rank", "node", "section"):
                entry.update(fields, reports=entry["reports"] + 1)
                return
        entry = {**fields, "first_step": fields.get("step"), "reports": 1}
        self.stragglers = [*self.stragglers, entry][-MAX_ENTRIES:]


def metric_priority(name: str) -> int:
    """A sort key for when only so many metrics can be kept. The lowest are kept first."""
    if name in ("loss", "lr", "grad_norm", "val/loss"):
        return 0
    return 1 if name.startswith(("val/", "perf/")) else 2


def _same(one: Mapping[str, Any], other: Mapping[str, Any], *keys: str) -> bool:
    return all(one.get(key) == other.get(key) for key in keys)


def load_summary(run: Location) -> Summary:
    """The stored summary or, if that is missing or damaged, one rebuilt from the events."""
    if stored := read_object(summary_file(run)):
        check_format(run, stored)
        with contextlib.suppress(ValidationError):
            return Summary.model_validate(stored)
    return rebuild_summary(run)


def rebuild_summary(run: Location) -> Summary:
    """The summary that the events give. It has no metrics."""
    summary = Summary()
    for event in read_events(run):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            summary.apply(event)
    summary.bests.is_complete = not summary.launches
    return summary
