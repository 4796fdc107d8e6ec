"""The `raytrain` command: its subcommands and its exit status."""

import io
import os
import signal
import sys
import traceback

import typer

from raytrain import __version__
from raytrain.cli import data, experiments, jobs, runs
from raytrain.errors import ConfigError, RaytrainError, RunStopped
from raytrain.records.formatting import printable
from raytrain.views.log_messages import show_log_plainly

COMMANDS = (
    *(jobs.launch, experiments.sweep, experiments.evaluate),
    *(jobs.doctor, jobs.drill, jobs.plan, jobs.export, jobs.models),
    *(data.tokenize, data.data),
    *(runs.status, runs.logs, runs.metrics, runs.checkpoints, experiments.runs, experiments.report),
    *(runs.save, runs.profile, runs.stop),
)


def _version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def root(
        version: bool = typer.Option(
            False, "--version", callback=_version, is_eager=True, help="Print the version."
        ),
    ) -> None:
        """Train JAX models on Ray."""

    for command in COMMANDS:
        app.command("eval" if command is experiments.evaluate else None)(command)
    return app


def main() -> None:
    """Exit with 0 when done, 1 on failure, 2 on invalid input, and 128+N after signal N."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Output may quote data in any script.
        sys.stdout.reconfigure(errors="backslashreplace")
    show_log_plainly()
    try:
        build_app()(prog_name="raytrain")
    except RunStopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except RaytrainError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Exception:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(1)
