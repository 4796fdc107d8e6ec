"""The commands that try settings and judge the results: `eval`, `sweep`, `runs` and `report`."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from raytrain.cli.options import (
    Address,
    AllowChanges,
    AsJson,
    Job,
    Overrides,
    Sort,
    SortMode,
    leave_accelerators_alone,
    say,
)
from raytrain.errors import ConfigError, RunFailed, RunStopped
from raytrain.records.formatting import count

Entries = list[dict[str, Any]]

_ROOT_HELP = "A root, project or group. Default: $RAYTRAIN_ROOT or ~/raytrain-runs."


def evaluate(
    job: Job,
    overrides: Overrides = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="A step, RUN/checkpoints/best or a run. Else the job's."),
    ] = None,
    ema: Annotated[
        bool | None,
        typer.Option(
            "--ema/--no-ema",
            help="The first moving average, or the plain weights. Else as validation does.",
        ),
    ] = None,
    ema_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Score this moving average.")
    ] = None,
    address: Address = None,
    local: Annotated[
        bool, typer.Option("--local", help="Score in this process, without Ray.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score a checkpoint on the job's validation sets. It changes nothing in the run."""
    if ema_name and ema is False:
        raise ConfigError("--no-ema and --ema-name contradict each other. Leave one out.")
    if not local:
        leave_accelerators_alone()
    from raytrain.driver import evaluate as driver
    from raytrain.jobfile.loading import load_unchecked
    from raytrain.records.encoding import to_json
    from raytrain.views.tables import table

    with contextlib.redirect_stdout(sys.stderr):  # What the job prints is not the result.
        config = load_unchecked(job, overrides or ())
        found = driver.evaluate(
            config, checkpoint, ema=ema_name or ema, address=address, local=local
        )
    rows = (
        [name, f"{value:.0f}" if float(value).is_integer() else f"{value:.7g}"]
        for name, value in found.items()
    )
    print(to_json(found, indent=2) if as_json else table(["Metric", "Value"], rows))


def sweep(
    job: Job,
    overrides: Overrides = None,
    over: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="A setting and the values to try. Repeat for more."),
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, help="At most this many at once. Else as many as fit.")
    ] = None,
    sort: Sort = None,
    mode: SortMode = None,
    address: Address = None,
    allow_changes: AllowChanges = False,
    local: Annotated[
        bool, typer.Option("--local", help="Train one run after another, without Ray.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the combinations, list their runs, and stop.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train one run for each combination of values. Repeat it to resume the unfinished."""
    environment = dict(os.environ)
    leave_accelerators_alone()
    from raytrain.cluster.connect import check_local_or_address, prepare_environment
    from raytrain.records.encoding import to_json
    from raytrain.storage.location import Location
    from raytrain.sweep.checks import check_all
    from raytrain.sweep.grid import combinations
    from raytrain.sweep.results import describe_trials, drift_warning, unsaved_best
    from raytrain.sweep.runner import SweepRunner

    check_local_or_address(local, address)
    grid = combinations(over or (), overrides or ())
    runner = SweepRunner(allow_changes, parallel, say)
    if not (local or dry_run):
        prepare_environment(address)
    with contextlib.redirect_stdout(sys.stderr):  # What the job prints is not the table.
        trials = check_all(job, overrides or (), grid, allow_changes)
    todo, group = (
        [t for t in trials if not t.is_finished],
        Location(trials[0].config.job.run_dir).parent,
    )
    say(f"{count(len(trials), 'run')} in {group}, of which {len(todo)} unfinished.")
    if warning := drift_warning(trials):
        say(warning)
    if dry_run:
        names = [trial.name for trial in trials]
        print(to_json(names, indent=2) if as_json else "\n".join(names))
        return
    if todo:
        runner.run_here(todo, environment) if local else runner.run_on_ray(todo, address)

    def describe(modes: Mapping[str, str]) -> Entries:
        return describe_trials(trials, runner.errors, modes)

    try:
        ranked, metric = _print_runs(describe, sort, mode, as_json, is_brief=True)
    except ConfigError as error:  # A mistyped metric must not cost the table.
        say(str(error))
        ranked, metric = _print_runs(describe, None, None, as_json, is_brief=True)
    for note in filter(None, [unsaved_best(ranked[0], metric), warning if todo else None]):
        say(note)
    if runner.signal:
        raise RunStopped("The sweep was stopped. Run it again to resume.", runner.signal)
    if runner.errors:
        lines = (f"{name}: {error}" for name, error in runner.errors.items())
        raise RunFailed(
            "\n  ".join([f"{len(runner.errors)} of {len(trials)} runs failed.", *lines])
        )


def runs(
    root: Annotated[str | None, typer.Argument(help=_ROOT_HELP)] = None,
    as_json: AsJson = False,
    sort: Sort = None,
    mode: SortMode = None,
) -> None:
    """List runs, the most recent first, with their validation figures and what sets them apart."""
    from raytrain.config.job import JobConfig
    from raytrain.records.history import locate
    from raytrain.run.comparison import list_runs

    folder = locate(root or JobConfig().root)
    # Before the first launch, the default root does not exist.
    is_there = root or folder.exists()
    found, _ = _print_runs(
        lambda modes: list_runs(folder, modes) if is_there else [], sort, mode, as_json
    )
    if not (found or as_json):
        print(f"There are no runs under {folder}.")


def _print_runs(
    describe: Callable[[Mapping[str, str]], Entries],
    sort: str | None,
    mode: str | None,
    as_json: bool,
    is_brief: bool = False,
) -> tuple[Entries, str]:
    """Returns the runs in order, and the metric that is shown. A brief table is sorted."""
    from raytrain.records.encoding import to_json
    from raytrain.run import comparison

    entries = describe({sort: mode} if sort and mode else {})
    metric = sort or comparison.main_metric(entries)
    if sort:
        comparison.check_logged(entries, sort)
    best = str(mode or comparison.mode_of(entries, metric))
    if any(entry["best"].get(metric, {"mode": best})["mode"] != best for entry in entries):
        entries = describe({metric: best})
    if sort or mode or is_brief:
        entries = comparison.best_first(entries, metric, best)
    if as_json:
        print(to_json(entries, indent=2))
    elif entries:
        from raytrain.views.runs import runs_table

        print(runs_table(entries, metric, best, is_brief=is_brief))
    return entries, metric


def report(
    run: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="A run, several, or a group's folder.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one self-contained HTML page about a run, or one that compares several."""
    from raytrain.views.report import render_report

    page = render_report(*run).encode(errors="replace")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(page)
    except OSError as error:
        raise ConfigError(f"Cannot write {output}: {error.strerror}. Give -o a file.") from None
    print(f"Wrote {output}")
