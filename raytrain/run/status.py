"""A run's status, read from its summary and lease, at a cost that its length does not change."""

import contextlib
import os
from pathlib import Path
from typing import Any

from raytrain import errors
from raytrain.records.encoding import read_object, to_json
from raytrain.records.history import locate, open_run
from raytrain.records.summary import Summary, load_summary
from raytrain.run.checkpoint_paths import find_folder
from raytrain.run.checkpoints import committed_steps
from raytrain.run.holder import runs_here
from raytrain.run.lease import live_holder
from raytrain.storage.location import Location, cached_for


def current_summary(run: Location) -> tuple[Summary, dict[str, Any] | None]:
    """The summary with all its time accounted for, and the driver if it is alive."""
    summary, before = load_summary(run), None
    # A launch may begin or end between reading the summary and reading the lease.
    while summary.launches and summary.launches[-1].state == "running":
        if summary.launches[-1].start == before:
            summary.lose_driver()
            break
        if holder := live_holder(run):
            summary.settle()
            return summary, holder
        summary, before = load_summary(run), summary.launches[-1].start
    return summary, None


def read_status(run: str | Location) -> dict[str, Any]:
    """What `raytrain status --json` prints. Raises ConfigError if `run` is no run folder."""
    run = locate(run)
    if local := read_local_status(run):
        summary, holder = local
        summary.settle()
        return full_status(run, summary, holder, "the run is waiting for storage")
    try:
        return full_status(open_run(run), *current_summary(run))
    except errors.CredentialsNotFound:
        raise
    except errors.StorageUnavailable as error:
        raise errors.StorageUnavailable(
            f"{error} If the run is live, it waits for its storage for recovery.storage_timeout. "
            "Its console, and this command on its driver's machine, show that. If it has ended, "
            "only its console can say how."
        ) from None


def full_status(
    run: Location, summary: Summary, holder: dict[str, Any] | None, why_unlisted: str | None = None
) -> dict[str, Any]:
    """The status. With `why_unlisted`, storage is not asked for the checkpoints."""
    try:
        checkpoints = [] if why_unlisted else committed_steps(find_folder(run))
    except (errors.ConfigError, errors.StorageError) as error:
        checkpoints, why_unlisted = [], str(error)
    launches, warnings = summary.launches, list(summary.warnings)
    if why_unlisted:
        warnings.append({"kind": "checkpoints_unreadable", "error": why_unlisted})
    waiting_for = "storage" if summary.storage_wait else "nodes" if summary.waiting else None
    rate = summary.steps_per_second
    remaining = max(summary.max_iter - summary.step, 0) if summary.max_iter else None
    return {
        **outline(run, summary),
        "error": summary.error,
        "finish_reason": summary.finish_reason,
        "waiting": summary.storage_wait or summary.waiting,
        "waiting_for": waiting_for,
        "driver": holder and {key: holder.get(key) for key in ("user", "host", "pid")},
        "hosts": summary.hosts,
        "nodes": summary.nodes,
        "steps_per_second": rate,
        "eta_seconds": remaining / rate if holder and rate and remaining is not None else None,
        "metrics": summary.metrics,
        "checkpoints": checkpoints,
        "checkpoints_folder": summary.checkpoints,
        "seconds": summary.ledger.totals(),
        "started": launches[0].start if launches else None,
        "launches": len(launches),
        "attempts": sum(launch.attempts for launch in launches),
        "snapshots": summary.snapshots,
        "incidents": summary.incidents,
        "stragglers": summary.stragglers,
        "warnings": warnings,
        "profiles": summary.profiles,
    }


def outline(run: Location, summary: Summary) -> dict[str, Any]:
    """The part of the status that a list of runs has too."""
    launches = summary.launches
    wall = sum(launch.end - launch.start for launch in launches)
    return {
        "run": str(run),
        "state": launches[-1].state if launches else "unknown",
        "step": summary.step,
        "max_iter": summary.max_iter,
        "goodput": min(summary.ledger.totals()["training"] / wall, 1.0) if wall else 0.0,
        "wall_seconds": wall,
        "updated": launches[-1].end if launches else None,
    }


def _local_file(run: Location) -> Path:
    return cached_for(run, "status").with_suffix(".json")


def write_local_status(run: Location, summary: Summary, holder: dict[str, Any]) -> None:
    """Store the summary on the driver's own disk, for as long as it cannot reach the run folder.

    That lets `raytrain status` on this machine say what the run is waiting for. A disk that refuses
    it is no reason to end the run.
    """
    file = _local_file(run)
    partial = file.with_suffix(f".{os.getpid()}")
    # Not through `Location`, whose writes wait for the lease, and so for the run folder.
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(to_json({"summary": summary.model_dump(), "holder": holder}))
        partial.replace(file)


def remove_local_status(run: Location) -> None:
    with contextlib.suppress(OSError):
        _local_file(run).unlink()


def read_local_status(run: Location) -> tuple[Summary, dict[str, Any]] | None:
    """The summary and the driver, if a live driver on this machine is waiting for storage."""
    stored = read_object(Location(file)) if os.path.isfile(file := _local_file(run)) else None
    if stored and runs_here(stored["holder"]):
        return Summary.model_validate(stored["summary"]), stored["holder"]
    return None
