"""Reads a run's metrics and events."""

import math
import os
from collections.abc import Iterator
from typing import Any

from raytrain.config.job import JobConfig, tidy_url
from raytrain.errors import ConfigError
from raytrain.records.encoding import (
    NON_FINITE,
    check_format,
    list_segments,
    read_lines,
    read_object,
)
from raytrain.storage.location import Location


def locate(run: str | os.PathLike[str] | Location) -> Location:
    """The path of a run, or of anything in it, read as a launch reads `job.root`."""
    given = Location(run if isinstance(run, Location) else under_default_root(os.fspath(run)))
    return Location(tidy_url(given.url), given.options)


def under_default_root(path: str) -> str:
    """`path` under the default root, if the run or folder that it begins with is only there."""
    start = "/".join(path.split("/")[:3])
    if "://" in path or path.startswith(("/", "~", ".")) or not path or os.path.exists(start):
        return path
    root = Location(JobConfig().root)
    first = path.partition("/")[0]  # With a mistyped name, the error should name the likely place.
    is_there = (root / (start if os.path.exists(first) else first)).exists()
    return (root / path).url if is_there else path


def summary_file(run: Location) -> Location:
    return run / "records" / "summary.json"


def open_run(run: str | Location) -> Location:
    """The run folder that a user named. Raises ConfigError if it is none, or is too new."""
    run = locate(run)
    summary = read_object(summary_file(run))
    if summary is not None:
        check_format(run, summary)
    elif not list_segments(run / "records" / "events"):
        raise ConfigError(
            f"{run} is not a run folder: it has no records. Name ROOT/PROJECT/GROUP/NAME; "
            "`raytrain runs ROOT` lists the runs under a root."
        )
    return run


def read_events(run: str | Location) -> Iterator[dict[str, Any]]:
    """Every stored event, oldest first. Its own kind is under `event`."""
    run = locate(run)
    folder = run / "records" / "events"
    for segment in list_segments(folder):
        for event in read_lines(folder / segment.name):
            if "event" in event and isinstance(event.get("time"), int | float):
                if event["event"] == "launch":
                    check_format(run, event)
                yield event


def metric_segments(run: Location, after: int = -1) -> list[tuple[Location, float]]:
    """The files of the history, oldest first, each with its last step that no rewind has voided."""
    folder = run / "records" / "metrics"
    segments, limit = [], math.inf
    for segment in reversed(list_segments(folder)):
        if limit <= after:
            break
        segments.append((folder / segment.name, limit))
        if segment.rewind is not None:
            limit = min(limit, segment.rewind)
    return segments[::-1]


def read_metrics(run: str | Location, after: int = -1) -> Iterator[dict[str, Any]]:
    """One record for each logged step beyond `after`, in order, without what a rewind voided."""
    # A step's values may go on in the next segment, so it is held until that one has been read.
    held: dict[int, dict[str, Any]] = {}
    for file, limit in metric_segments(locate(run), after):
        steps = []
        for record in read_lines(file):
            step = record.get("step")
            if isinstance(step, int) and after < step <= limit:
                held.setdefault(step, {}).update(record)
                steps.append(step)
        first = min(steps, default=after)
        for step in sorted(step for step in held if step < first):
            after = step
            yield _with_floats(held.pop(step))
    for step in sorted(held):
        yield _with_floats(held[step])


def _with_floats(record: dict[str, Any]) -> dict[str, Any]:
    """The record with "NaN" and the infinities as floats again, and `perf/` metrics last."""
    return {
        name: float(value) if value in NON_FINITE else value
        for name, value in sorted(record.items(), key=lambda item: item[0].startswith("perf/"))
    }
