"""Several runs as one table, for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from raytrain.config.pretty import show
from raytrain.records import formatting
from raytrain.records.bests import is_validation
from raytrain.run.comparison import Entry, short_names
from raytrain.views.status import ago, state_text, steps_text
from raytrain.views.tables import table

SHOWN_SETTINGS = 4
"""`--json` and the report have all."""
_VALUE_CHARACTERS = 30


def runs_table(runs: Sequence[Entry], metric: str, mode: str, *, is_brief: bool = False) -> str:
    """Each run's state and its values of `metric`. A brief table has little else."""
    header = ["Run", "State", "Step", "Loss"]
    if is_validation(metric):
        header += [f"{'Lowest' if mode == 'min' else 'Highest'} {metric}", "At step"]
    header += [f"Last {metric}"] * (metric != "loss")
    has_settings = not is_brief and any(run["settings"] for run in runs)
    header += [] if is_brief else ["Goodput", "Incidents", "Updated"] + ["Settings"] * has_settings
    rows: list[list[str | Text]] = []
    for run in runs:
        rows.append(row := [run["name"], state_text(run["state"])])
        if "step" not in run:
            continue
        row += [steps_text(run), _number(run["loss"])]
        if is_validation(metric):
            best = run["best"].get(metric)
            row += [_number(best["value"]), f"{best['step']:,}"] if best else ["", ""]
        row += [_number(run["metrics"].get(metric))] * (metric != "loss")
        if not is_brief:
            row += [f"{run['goodput']:.0%}", str(run["incident_count"]), ago(run["updated"])]
            row += [_settings(run["settings"])] * has_settings
    return table(header, rows)


def _number(value: float | None) -> str:
    return "" if value is None else formatting.number(value)


def _settings(settings: Mapping[str, Any]) -> str:
    names, words = short_names(list(settings)), []
    for path, value in list(settings.items())[:SHOWN_SETTINGS]:
        text = show(value)
        text = text if len(text) <= _VALUE_CHARACTERS else f"...{text[-_VALUE_CHARACTERS:]}"
        words.append(f"{names[path]}={text}")
    more = len(settings) - len(words)
    return " ".join(words) + f" and {more} more" * bool(more)
