"""Shows a running job: a bar on a terminal, plain lines anywhere else."""

import contextlib
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TextIO

from raytrain.records import formatting
from raytrain.records.formatting import number, straggler_line

if TYPE_CHECKING:
    from rich.progress import Progress


class Console:
    """The live display of a run's events. Any thread may use it, and a closed stream is ignored."""

    def __init__(
        self, stream: TextIO | None = None, keep: Callable[[str], object] = lambda line: None
    ) -> None:
        """`keep` is given the lines about events, also those for which the bar stands."""
        self._stream, self._keep = stream or sys.stdout, keep
        self.catches_prints = True
        """Whether the bar moves what the rest of this process prints above itself."""
        self._lock = threading.RLock()
        self._bar: Progress | None = None
        self._may_draw = self._stream.isatty()
        self._incidents: dict[Any, dict[str, Any]] = {}
        self._awaits_storage = self._has_said_so = False

    def show(self, kind: str, fields: Mapping[str, Any]) -> None:
        """Draw an event, if it is one that a person wants to see."""
        with self._lock:
            # A wait also ends when it times out, so only what follows shows that storage is back.
            goes_on = kind in ("progress", "restored", "end") and fields.get("state") != "failed"
            if goes_on and self._has_said_so and not self._awaits_storage:
                self._has_said_so = False
                self._say("No longer waiting for storage.")
            if kind == "progress":
                self._progress(fields)
            elif line := self._describe(kind, fields):
                self._say(line)

    @property
    def has_bar(self) -> bool:
        return self._bar is not None

    def _say(self, line: str) -> None:
        self._keep(line)
        self.print(line)

    def print(self, text: str) -> None:
        """Print a line above the bar. Escape codes are spelled out, and not obeyed."""
        text = formatting.printable(text.removesuffix("\n"))
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._bar is None:
                encoding = self._stream.encoding or "utf-8"
                text = text.encode(encoding, "backslashreplace").decode(encoding)
                self._stream.write(f"{text}\n")
                self._stream.flush()
            else:
                self._bar.console.out(text, highlight=False)

    def close(self) -> None:
        """Stop the progress bar, leaving it on the screen, and show the cursor again."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            bar, self._bar, self._may_draw = self._bar, None, False
            if bar is not None:
                bar.stop()

    def _progress(self, fields: Mapping[str, Any]) -> None:
        step, total, rate = fields["step"], fields.get("max_iter"), fields.get("steps_per_second")
        position = f"step {step}" + (f"/{total}" if total else "")
        shown = (name for name in ("loss", "lr") if fields.get(name) is not None)
        figures = [f"{name} {number(fields[name])}" for name in shown]
        validation = [f"{name} {number(v)}" for name, v in fields.get("validation", {}).items()]
        speed = [f"{number(rate)} steps/s"] if rate else []
        if rate and total and step < total:
            speed.append(f"ETA {formatting.duration((total - step) / rate)}")

        if self._may_draw:
            self._draw(position, step, total, "  ".join(figures + speed))
        if fields.get("line"):
            self._keep(line := "  ".join([position, *figures, *validation, *speed]))
            if validation or self._bar is None:
                self.print(line)

    def _draw(self, position: str, step: int, total: int | None, figures: str) -> None:
        if self._bar is None:
            import rich.console
            from rich.progress import BarColumn, Progress, TextColumn

            console = rich.console.Console(file=self._stream)
            if not console.is_interactive:
                self._may_draw = False
                return
            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TextColumn("{task.fields[figures]}", markup=False),
                console=console,
                refresh_per_second=4,
                redirect_stdout=self.catches_prints,
                redirect_stderr=self.catches_prints,
            )
            self._bar.add_task(position, total=total, figures=figures)
            self._bar.start()
        task = self._bar.task_ids[0]
        self._bar.update(task, description=position, completed=step, figures=figures)

    def _describe(self, kind: str, fields: Mapping[str, Any]) -> str | None:
        match kind:
            case "waiting":
                return f"Waiting for nodes: {fields.get('message')}"
            case "storage_wait":
                return self._describe_storage_wait(fields)
            case "restored" if fields.get("source") != "fresh":
                return f"Restored step {fields['step']} from a {_SOURCES.get(fields['source'])}."
            case "incident":
                return self._describe_incident(fields)
            case "straggler":
                return f"Straggler at step {fields.get('step')}: {straggler_line(fields)}."
            case "profile":
                return f"Wrote a profile to {fields.get('path')}"
            case "skipped":  # The checkpointer logs its own saves and troubles.
                return formatting.warning_line(kind, fields)
        return None

    def _describe_storage_wait(self, fields: Mapping[str, Any]) -> str | None:
        self._awaits_storage = bool(fields.get("reason"))
        if self._has_said_so or not self._awaits_storage:
            return None
        self._has_said_so = True
        return f"Waiting for storage: {fields['reason']}"

    def _describe_incident(self, fields: Mapping[str, Any]) -> str | None:
        earlier = self._incidents.get(fields.get("id"))
        incident = self._incidents[fields.get("id")] = {**(earlier or {}), **fields}
        if earlier is None:
            return f"Incident: {formatting.incident_title(incident)}: {incident.get('cause')}"
        cost = formatting.incident_cost(incident)
        return f"Recovered: {cost}." if cost != formatting.incident_cost(earlier) else None


_SOURCES = {
    "snapshot": "snapshot",
    "neighbour": "neighbour's snapshot",
    "checkpoint": "checkpoint",
    "rescue": "rescued snapshot",
}
