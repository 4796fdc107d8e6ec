"""Runs a job undisturbed and then through each fault, in a scratch folder, and compares them."""

import dataclasses
import math
import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from raytrain.cluster.local_cluster import LocalCluster
from raytrain.drill.callback import FINGERPRINT
from raytrain.drill.faults import FAULTS, DrillRun
from raytrain.drill.job import DrillJob
from raytrain.errors import ConfigError, RaytrainError, did_you_mean
from raytrain.records.history import read_events, read_metrics
from raytrain.run.checkpoint_paths import find_checkpoint
from raytrain.run.checkpoints import read_manifest
from raytrain.run.status import read_status
from raytrain.session.incidents import RESIZED_TOLERANCE, is_same_value

FEWEST_STEPS = 20
IDENTICAL, CLOSE, DIVERGED = "bit-identical", "same data, numerically close", "diverged"
SKIPPED = "skipped"


@dataclasses.dataclass(frozen=True)
class History:
    """What a finished run left."""

    records: Sequence[Mapping[str, Any]]
    checksums: Mapping[str, int]
    """Of each array of the last checkpoint, and of each object that a loop tracks."""
    loop_metrics: Sequence[str] | None = None
    """The names that a loop of the user's commits. None for the built-in trainer."""
    per_rank: Sequence[str] = ()
    """The tracked objects that have a state on each rank."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How a disturbed run compares with the undisturbed one, and where they first differ."""

    verdict: str
    first_step: int | None = None
    differs: str | None = None
    """"batch" or "state"."""
    explanation: str | None = None


def run_drill(
    path: str,
    overrides: Sequence[str],
    faults: Sequence[str],
    steps: int,
    say: Callable[[str], None],
) -> list[dict[str, Any]]:
    """One row for each fault: its name, what it cost, and the fields of a `Comparison`."""
    for fault in faults:
        if fault not in FAULTS:
            raise ConfigError(f"--only: there is no fault '{fault}'. {did_you_mean(fault, FAULTS)}")
    if steps < FEWEST_STEPS:
        raise ConfigError(f"--steps must be at least {FEWEST_STEPS}, to leave room for the faults.")
    with tempfile.TemporaryDirectory(prefix="raytrain-drill-") as folder:
        job = DrillJob(path, list(overrides), steps, folder)
        job.config()  # A mistake in the input shows before any cluster starts.
        with LocalCluster() as cluster:
            job = dataclasses.replace(job, address=cluster.address)
            executables = Path(job.run_dir, "executables")
            say(f"Running {steps} steps undisturbed, on two CPU hosts")
            DrillRun(job, cluster).run(None, executables)
            reference = _history(job)
            rows = []
            for fault in dict.fromkeys(faults or FAULTS):
                if fault == "resize" and reference.per_rank:
                    why = (
                        f"'{reference.per_rank[0]}' is tracked on each rank, so the number of "
                        "hosts cannot change."
                    )
                    rows.append(_row(fault, Comparison(SKIPPED, explanation=why), []))
                    continue
                say(f"Running them again, with the fault '{fault}' at step {job.fault_step}")
                disturbed = dataclasses.replace(job, name=fault, elastic=fault == "resize")
                try:
                    DrillRun(disturbed, cluster).run(FAULTS[fault], executables)
                    comparison, incidents = _judge(disturbed, reference)
                except RaytrainError as error:
                    comparison, incidents = Comparison("failed", explanation=str(error)), []
                rows.append(_row(fault, comparison, incidents))
            return rows


def _row(fault: str, comparison: Comparison, incidents: list[dict[str, Any]]) -> dict[str, Any]:
    costs = {
        name: sum(each[name] or 0 for each in incidents) if incidents else None
        for name in ("seconds_lost", "steps_redone")
    }
    return {"fault": fault, **costs, **dataclasses.asdict(comparison)}


def _history(job: DrillJob) -> History:
    manifest = read_manifest(find_checkpoint(job.run_dir))
    arrays, meta = manifest["arrays"], manifest["meta"]
    checksums = {
        f"{item}/{name}": entry["checksum"]
        for item, entries in arrays.items()
        for name, entry in entries.items()
    }
    tracked = meta.get("tracked", {})
    checksums |= {f"the tracked '{n}'": zlib.crc32(str(s).encode()) for n, s in tracked.items()}
    return History(
        list(read_metrics(job.run_dir)),
        checksums,
        list(meta["metrics"]) if "loop" in meta else None,
        [name for name, state in tracked.items() if isinstance(state, list)],
    )


def _judge(job: DrillJob, reference: History) -> tuple[Comparison, list[dict[str, Any]]]:
    """How a disturbed run compares with the undisturbed one, and its incidents."""
    incidents = read_status(job.run_dir)["incidents"]
    sizes = [event["hosts"] for event in read_events(job.run_dir) if event["event"] == "attempt"]
    if not incidents or (job.elastic and min(sizes) == sizes[-1]):
        raise RaytrainError("The run ended before the fault had run its course. Raise --steps.")
    return compare(reference, _history(job), job.fault_step, job.elastic), incidents


def compare(reference: History, run: History, fault_step: int, resized: bool) -> Comparison:
    """Compare batches, the step's own metrics and the final state, but not what callbacks log."""
    theirs = {record["step"]: record for record in run.records}
    tolerance = RESIZED_TOLERANCE * resized
    changed = [n for n, checksum in reference.checksums.items() if run.checksums.get(n) != checksum]
    names: Sequence[str] = ("loss",) if resized else ("loss", "grad_norm", "lr")
    advice = (
        "Look in the model, the loss and the callbacks for the clock, an unseeded generator, or "
        "state that is kept outside the train state."
    )
    if reference.loop_metrics is not None:
        # A loop may commit a time. So its other metrics only show where its state went astray.
        names = [n for n in reference.loop_metrics if "loss" in n or (changed and not resized)]
        advice = (
            "Look in the loop for the clock, an unseeded generator, or state that is given to "
            "neither run.commit nor run.track."
        )
    for expected in (record for record in reference.records if FINGERPRINT in record):
        step = expected["step"]
        found = theirs.get(step, {})
        early = " That is before the fault, so any two runs differ." * (step <= fault_step)
        if found.get(FINGERPRINT) != expected[FINGERPRINT]:
            why = (
                f"The batch of step {step} differed. An example must follow from its place: "
                "look in the data source for an unseeded generator, the clock, or state that "
                "changes as it is read."
            )
            return Comparison(DIVERGED, step, "batch", why + early)
        for name in names:
            value = found.get(name, math.nan)
            if name in expected and not is_same_value(expected[name], value, tolerance):
                why = (
                    f"On the same batch, {name} at step {step} was {value!r} instead of "
                    f"{expected[name]!r}. {advice}"
                )
                return Comparison(DIVERGED, step, "state", why + early)
    if resized:
        return Comparison(CLOSE)
    if changed:
        why = f"Every loss was the same, but the final state differs in {', '.join(changed[:5])}."
        why += f" {advice}" * (reference.loop_metrics is not None)
        return Comparison(DIVERGED, reference.records[-1]["step"], "state", why)
    return Comparison(IDENTICAL)
