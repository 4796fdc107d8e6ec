"""A run's status, laid out for a terminal. Recorded text is never markup."""

import shlex
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from raytrain.records import formatting
from raytrain.records.goodput import PARTS

SHOWN = 20
"""The newest entries of each list that are shown. `--json` has the rest."""

_COLOURS = {"running": "cyan", "finished": "green", "stopped": "yellow"}


def _text(value: Any, style: str = "") -> Text:
    return Text(formatting.printable(value), style)


def state_text(state: str) -> Text:
    return _text(state, f"bold {_COLOURS.get(state, 'red')}")


def ago(moment: float | None) -> str:
    return f"{formatting.duration(max(time.time() - moment, 0))} ago" if moment else ""


def steps_text(status: Mapping[str, Any]) -> str:
    return f"{status['step']:,}" + (f" of {status['max_iter']:,}" if status["max_iter"] else "")


def status_view(status: Mapping[str, Any]) -> RenderableType:
    """The page of `raytrain status`, as lines that a terminal may wrap but never cuts."""
    lines = [_text(status["run"], "bold")]
    for label, value in _facts(status):
        value = value if isinstance(value, Text) else _text(value)
        lines.append(Text.assemble((f"{label:<13}", "dim"), value))
    sections = {
        "Time": list(_time_lines(status)),
        "Incidents": [_incident(incident) for incident in status["incidents"]],
        "Stragglers": [
            f"  {formatting.straggler_line(s)} (steps {s['first_step']} to {s.get('step')})"
            for s in status["stragglers"]
        ],
        "Warnings": [f"  {formatting.warning_line(w['kind'], w)}" for w in status["warnings"]],
        "Error": [status["error"]] if status["error"] else [],
    }
    for title, entries in sections.items():
        if entries:
            more = f" (the last {SHOWN} of {len(entries)})" if len(entries) > SHOWN else ""
            lines += [Text(), Text(title + more, "bold"), *map(_text, entries[-SHOWN:])]
    return Group(*lines)


def _facts(status: Mapping[str, Any]) -> Iterator[tuple[str, str | Text]]:
    if driver := status["driver"]:
        note = f"process {driver['pid']} of {driver['user']} on {driver['host']}"
    elif status["state"] == "dead":
        note = f"its driver was last seen {ago(status['updated'])}; launch again to resume"
    else:
        note = ago(status["updated"])
    yield "State", state_text(status["state"]) + _text(f" ({note})" if note else "")
    if status["finish_reason"]:
        yield "Ended early", status["finish_reason"]
    if status["waiting"]:
        yield "Waiting", f"for {status['waiting_for']}: {status['waiting']}"
    progress = [steps_text(status)]
    if status["driver"] and status["steps_per_second"]:
        progress.append(f"{formatting.number(status['steps_per_second'])} steps/s")
    if status["eta_seconds"]:
        progress.append(f"ETA {formatting.duration(status['eta_seconds'])}")
    yield "Step", ", ".join(progress)
    shown = [item for item in status["metrics"].items() if not item[0].startswith("perf/")]
    if shown:
        yield "Metrics", ", ".join(f"{k} {formatting.number(v)}" for k, v in shown[:SHOWN])
    saved = status["checkpoints"]
    unlisted = any(warning["kind"] == "checkpoints_unreadable" for warning in status["warnings"])
    none = "unknown" if unlisted else "none"
    yield "Checkpoint", f"step {saved[-1]:,} ({len(saved)} kept)" if saved else none
    if step := status.get("rescued_step"):
        yield "Rescued", f"step {step:,}, which the next launch goes on from"
    sizes = {"host": status["hosts"], "attempt": status["attempts"], "launch": status["launches"]}
    yield "Ran on", ", ".join(formatting.count(n, noun) for noun, n in sizes.items() if n)
    yield "Goodput", f"{status['goodput']:.1%} of {formatting.duration(status['wall_seconds'])}"
    yield "Output", f"raytrain logs {shlex.quote(status['run'])}"


def _time_lines(status: Mapping[str, Any]) -> Iterator[str]:
    for part, seconds in status["seconds"].items():
        if seconds >= 0.05:
            share = seconds / status["wall_seconds"]
            yield f"  {PARTS[part]:<18}{formatting.duration(seconds):>12}{share:>8.1%}"


def _incident(incident: Mapping[str, Any]) -> str:
    when = formatting.local_time(incident["time"])
    below = filter(None, [incident.get("cause"), formatting.incident_cost(incident)])
    return "\n    ".join([f"  {when}  {formatting.incident_title(incident)}", *below])
