"""Durations, numbers, lists and incidents in words, for the terminal, errors and the report."""

import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The kinds of incident whose names do not read as what happened.
_TITLES = {"device_start": "devices did not start"}


def printable(text: Any) -> str:
    """`text` with the characters that would steer a terminal spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def local_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def number(value: Any) -> str:
    if not isinstance(value, int | float):
        return str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 'es' if noun.endswith('ch') else 's'}"


def some(names: Iterable[str], limit: int = 12, separator: str = ", ") -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    more = [f"and {len(names) - limit} more"] if len(names) > limit else []
    return separator.join(names[:limit] + more)


def culprit(entry: Mapping[str, Any]) -> str:
    """The rank and node to blame, as far as they are known: "rank 1 on 10.0.0.2"."""
    rank = None if entry.get("rank") is None else f"rank {entry['rank']}"
    return " on ".join(str(part) for part in (rank, entry.get("node")) if part)


def incident_title(incident: Mapping[str, Any]) -> str:
    """What happened, when and where."""
    kind = str(incident.get("kind") or "incident")
    title = _TITLES.get(kind, kind.replace("_", " "))
    if incident.get("step") is not None:
        # A driver that dies has not recorded its last steps.
        title += f" {'after' if kind == 'driver_lost' else 'at'} step {incident['step']}"
    if where := culprit(incident):
        title += f", {where}"
    return title + (f", in {incident['phase']}" if incident.get("phase") else "")


def incident_cost(incident: Mapping[str, Any]) -> str:
    """What it cost, or nothing if the run has not recovered from it."""
    parts = []
    if incident.get("steps_redone") is not None:
        bound = "at least " if incident.get("kind") == "driver_lost" else ""
        parts.append(f"{bound}{count(incident['steps_redone'], 'step')} redone")
    if incident.get("seconds_lost") is not None:
        parts.append(f"{duration(incident['seconds_lost'])} lost")
    if incident.get("verified") is not None:
        parts.append("replay matched" if incident["verified"] else "replay differed")
    return ", ".join(parts)


def straggler_line(entry: Mapping[str, Any]) -> str:
    return (
        f"{culprit(entry)} takes {number(entry.get('ratio'))} times as long as the fastest rank "
        f"in {entry.get('section')}"
    )


def warning_line(kind: str, fields: Mapping[str, Any]) -> str:
    what = {
        "skipped": "Step {} was skipped",
        "save_failed": "Saving step {} failed",
        "checkpoint_damaged": "Checkpoint {} is damaged",
        "checkpoints_unreadable": "The checkpoints cannot be listed",
    }[kind]
    return f"{what.format(fields.get('step'))}: {fields.get('reason') or fields.get('error')}"
