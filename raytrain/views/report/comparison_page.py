"""The page that compares runs: their curves overlaid, and a table of what differs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any

from raytrain.config.pretty import show
from raytrain.records import formatting
from raytrain.records.bests import is_validation
from raytrain.records.columns import read_columns
from raytrain.run import comparison
from raytrain.run.comparison import Entry
from raytrain.storage.location import Location
from raytrain.views.report.curves import MAX_POINTS, NOT_DRAWN, thinned
from raytrain.views.report.templates import render

MAX_CHARTS = 24
MAX_METRIC_COLUMNS = 8
POINTS = 400_000
"""Of all curves together, which bounds the size of the page."""
_LEAST_POINTS = 20


def comparison_page(runs: Sequence[Location]) -> str:
    entries = comparison.describe_runs(runs)
    levels = zip(*(str(run.parent).split("/") for run in runs), strict=False)
    shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    for run, entry in zip(runs, entries, strict=True):
        entry |= {"location": run, "name": "/".join(str(run).split("/")[len(shared) :])}
    settings, metric = comparison.keep_differences(entries), comparison.main_metric(entries)
    entries = comparison.best_first(entries, metric, comparison.mode_of(entries, metric))

    logged = {name: None for entry in entries for name in entry["metrics"] if name not in NOT_DRAWN}
    names = sorted(
        logged, key=lambda n: (n != metric, n != "loss", not is_validation(n), "perf/" in n)
    )
    drawn = names[:MAX_CHARTS]
    points = min(max(POINTS // (len(runs) * len(drawn) or 1), _LEAST_POINTS), MAX_POINTS)

    def curves(entry: Entry) -> dict[str, Any]:
        columns = read_columns(entry["location"])[0] if entry["metrics"] else {}
        return {
            name: thinned(columns[name], points, band=False) for name in drawn if name in columns
        }

    with ThreadPoolExecutor(4 if runs[0].is_local else 16) as pool:
        found = list(pool.map(curves, entries))
    scored = [name for name in names if name in (metric, "loss") or is_validation(name)]
    return render(
        "comparison",
        {
            "charts": drawn,
            "runs": [{"name": e["name"], "curves": c} for e, c in zip(entries, found, strict=True)],
        },
        folder="/".join(shared),
        title=shared[-1] if shared and shared[-1] else "Runs",
        runs=entries,
        columns=_columns(entries, settings, scored[:MAX_METRIC_COLUMNS]),
        charts_left_out=len(names) - len(drawn),
    )


def _columns(entries: list[Entry], settings: list[str], metrics: list[str]) -> list[dict[str, Any]]:
    """Each has a `title`, a `note` above that, and for each run a cell: its text and sort key."""

    def column(title: str, note: str, values: list[Any], as_text: Any) -> dict[str, Any]:
        cells = [("", "") if value is None else (as_text(value), value) for value in values]
        return {"title": title, "note": note, "cells": cells}

    columns = [column("Step", "", [entry.get("step") for entry in entries], "{:,}".format)]
    for name in metrics:
        bests = [entry["best"].get(name, {}) for entry in entries]
        for mode in dict.fromkeys(best["mode"] for best in bests if best):
            values = [best["value"] if best.get("mode") == mode else None for best in bests]
            columns.append(
                column(name, "lowest" if mode == "min" else "highest", values, formatting.number)
            )
        columns.append(
            column(name, "last", [e["metrics"].get(name) for e in entries], formatting.number)
        )
    for path in settings:
        section, _, name = path.rpartition(".")
        columns.append(column(name, section, [e["settings"].get(path) for e in entries], show))
    return columns
