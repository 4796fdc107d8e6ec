"""The page about one run."""

import base64
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from raytrain.records import formatting
from raytrain.records.columns import Column, read_columns
from raytrain.records.encoding import read_object
from raytrain.records.goodput import PARTS
from raytrain.records.history import read_events
from raytrain.records.media import is_image_path
from raytrain.records.summary import Summary
from raytrain.run.status import current_summary, full_status
from raytrain.snapshot.rescue.search import with_rescued_step
from raytrain.storage.location import Location
from raytrain.views.report.curves import NOT_DRAWN, thinned
from raytrain.views.report.templates import render

MAX_CHARTS = 48
MAX_SAMPLES = 24


def run_page(run: Location) -> str:
    summary, holder = current_summary(run)
    status = with_rescued_step(full_status(run, summary, holder))
    columns, texts = read_columns(run)
    charts = _charts({name: each for name, each in columns.items() if name not in NOT_DRAWN})
    saved, details, ranks = _scan_events(run)
    incidents = [
        {**incident, "detail": details.get((incident["launch"], incident.get("id")))}
        for incident in status["incidents"]
    ]
    config = read_object(run / "config.json")
    launches = (run / "job_runs").list()
    data = {
        "charts": charts[:MAX_CHARTS],
        "checkpoints": sorted({*saved, *status["checkpoints"]}),
        "incidents": [
            {
                "step": incident["step"],
                "at": _run_time(summary, incident["time"]),
                "title": formatting.incident_title(incident),
            }
            for incident in incidents
        ],
        "parts": PARTS,
        "spans": [
            {
                "start": _run_time(summary, span.start),
                "length": sum(span.seconds.values()),
                "seconds": span.seconds,
            }
            for span in summary.ledger.spans
        ],
        "ranks": ranks,
        "stragglers": [[entry["section"], entry["rank"]] for entry in status["stragglers"]],
    }
    return render(
        "run",
        data,
        status=status,
        names=[run.parent.parent.name, run.parent.name, run.name],
        charts_left_out=max(len(charts) - MAX_CHARTS, 0),
        incidents=incidents,
        samples=list(_samples(run, texts)),
        config=[
            yaml.safe_dump({name: section}, sort_keys=False, allow_unicode=True)
            for name, section in (config or {}).items()
        ],
        launch=read_object(run / "job_runs" / launches[-1] / "launch.json") if launches else None,
    )


def _charts(curves: Mapping[str, Column]) -> list[dict[str, Any]]:
    """One for each metric, with its validation curves. The loss comes first, and speeds last."""
    charts: dict[str, list[dict[str, Any]]] = {}
    for name, curve in curves.items():
        title = name.rpartition("/")[2] if name.startswith("val/") else name
        last = formatting.number(float(curve.values[-1]))
        if name.endswith("_bytes"):
            last = f"{curve.values[-1] / 1e9:.3g} GB"
        charts.setdefault(title, []).append({"name": name, "last": last, **thinned(curve)})
    order = sorted(charts, key=lambda t: (t != "loss", t.startswith("perf/"), -len(charts[t])))
    return [
        {"title": title, "curves": sorted(charts[title], key=lambda c: c["name"] != title)}
        for title in order
    ]


def _scan_events(run: Location) -> tuple[set[int], dict[Any, str], dict[str, list[float]]]:
    """Every step ever saved, each incident's whole detail, and each rank's mean timings."""
    saved, details, launch = set(), {}, 0
    totals: dict[str, list[list[float]]] = {}
    for event in read_events(run):
        match event:
            case {"event": "launch"}:
                launch += 1
            case {"event": "checkpoint", "step": int(step)}:
                saved.add(step)
            case {"event": "incident", "detail": str(detail)}:
                details[launch, event.get("id")] = detail
            case {"event": "rank_timings", "sections": dict(sections)}:
                for section, times in sections.items():
                    ranks = totals.setdefault(section, [])
                    ranks += [[0.0, 0] for _ in range(len(times) - len(ranks))]
                    for total, seconds in zip(ranks, times, strict=False):
                        total[:] = total[0] + seconds, total[1] + 1
    means = {section: [total / n for total, n in ranks] for section, ranks in totals.items()}
    return saved, details, means


def _run_time(summary: Summary, moment: float) -> float:
    """Seconds since the first launch, without the gaps between launches."""
    return sum(max(min(moment, launch.end) - launch.start, 0) for launch in summary.launches)


def _samples(run: Location, texts: Mapping[str, tuple[int, str]]) -> Iterator[dict[str, Any]]:
    for name, (step, value) in list(texts.items())[:MAX_SAMPLES]:
        sample = {"name": name, "step": step, "text": value}
        if is_image_path(value):
            with contextlib.suppress(FileNotFoundError):
                sample["image"] = base64.b64encode((run / value).read_bytes()).decode()
        yield sample
