"""The commands that take a run folder: they read it, or leave a request for its live driver."""

import json
import sys
import time
from typing import Annotated, Any

import typer

from raytrain.cli.options import AsJson, Run, say
from raytrain.errors import ConfigError, RaytrainError
from raytrain.records.formatting import local_time, printable

Timeout = Annotated[float, typer.Option(min=0, help="Seconds to wait for the outcome.")]

TIMEOUT = 1800.0
WATCH_SECONDS = 2.0
_HEADER = ("STEP", "STATE", "SIZE", "SAVED", "")


def status(
    run: Run,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until the run ends.")] = False,
) -> None:
    """Show a run's state, progress, checkpoints, goodput and incidents."""
    from raytrain.records.encoding import to_json
    from raytrain.run.status import read_status
    from raytrain.snapshot.rescue.search import with_rescued_step

    while True:
        found = with_rescued_step(read_status(run))
        if as_json:
            print(to_json(found, indent=None if watch else 2), flush=True)
        else:
            from rich.console import Console

            from raytrain.views.status import status_view

            console = Console(soft_wrap=True)
            if watch:
                console.clear()
            console.print(status_view(found))
        if not watch or found["state"] != "running":
            return
        time.sleep(WATCH_SECONDS)


def metrics(run: Run) -> None:
    """Print one JSON line for each logged step, in order."""
    from raytrain.records.encoding import to_json
    from raytrain.records.history import open_run, read_metrics

    for record in read_metrics(open_run(run)):
        sys.stdout.write(f"{to_json(record)}\n")
    sys.stdout.flush()


def logs(
    run: Run,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's output.")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until the run ends.")] = False,
) -> None:
    """Print the output of a run's driver and ranks, over all launches and attempts."""
    from raytrain.records.history import open_run
    from raytrain.run.lease import live_holder
    from raytrain.run.logs import LogFollower
    from raytrain.run.status import current_summary
    from raytrain.views.logs import launch_heading, log_line

    folder = open_run(run)
    follower, last = LogFollower(folder, rank), None
    while True:
        # Asked first, since a launch writes its last lines just before it lets go of the run.
        is_live = follow and live_holder(folder)
        for launch, lines in follower.news():
            heading, last = [launch_heading(launch)] * (launch != last), launch
            print(*heading, *(log_line(line, rank is None) for line in lines), sep="\n", flush=True)
        if not is_live:
            break
        time.sleep(WATCH_SECONDS)
    if last is None:
        hosts = current_summary(folder)[0].hosts
        if rank is not None and hosts and rank >= hosts:
            raise ConfigError(f"--rank: the run's last rank is {hosts - 1}.")
        say(f"{'The run' if rank is None else f'Rank {rank}'} has no output.")


def checkpoints(
    run: Annotated[str, typer.Argument(help="A run, its checkpoints folder or one step.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every byte and check it. Changes nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List a run's checkpoints. Exits with 1 if one that counts is damaged."""
    from raytrain.checkpoint.listing import list_checkpoints
    from raytrain.views.tables import table

    rows = list_checkpoints(run, verify)
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        print(table(_HEADER, map(_cells, rows)) if rows else "No checkpoints yet.")
    if damaged := [str(row["step"]) for row in rows if row["state"] == "damaged"]:
        raise RaytrainError(
            f"Damaged: step {', '.join(damaged)}. A launch falls back to the newest whole step."
        )


def _cells(row: dict[str, Any]) -> list[str]:
    shown = {k: v for k, v in row["metrics"].items() if k == "loss" or k.startswith("val/")}
    return [
        str(row["step"]),
        row["state"] + ", best" * row["best"],
        "" if row["bytes"] is None else f"{row['bytes'] / 1e6:,.1f} MB",
        local_time(row["time"]) if row["time"] else "",
        row["problem"] or " ".join(f"{name}={value:.4g}" for name, value in shown.items()),
    ]


def save(run: Run, timeout: Timeout = TIMEOUT) -> None:
    """Make a live run save a checkpoint now."""
    _ask(run, "save", timeout)


def profile(
    run: Run,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Steps to trace.")] = 3,
    timeout: Timeout = TIMEOUT,
) -> None:
    """Make a live run trace its next steps."""
    _ask(run, "profile", timeout, steps=steps)


def stop(run: Run, timeout: Timeout = TIMEOUT) -> None:
    """Make a live run save and stop. Launching it again resumes."""
    _ask(run, "stop", timeout)


def _ask(run: str, kind: str, timeout: float, **options: Any) -> None:
    from raytrain.records.history import open_run
    from raytrain.run.mailbox import send_request

    print(printable(send_request(open_run(run), kind, timeout, **options)))
