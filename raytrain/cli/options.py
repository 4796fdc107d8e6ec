"""The arguments that several commands take, and what they all do first."""

import os
import sys
from enum import StrEnum
from typing import Annotated

import typer

Job = Annotated[str, typer.Argument(help="A Python file with make_config(), or a YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="a.b=value, +a.b=value or ~a.b")]
Address = Annotated[str | None, typer.Option(help="The Ray cluster to join.")]
_CHANGES_HELP = "Resume though the model, optimizer, data or seed changed."
AllowChanges = Annotated[bool, typer.Option("--allow-changes", help=_CHANGES_HELP)]
_RUN_HELP = "A run folder's path or URL, or PROJECT/GROUP/NAME under the default root."
Run = Annotated[str, typer.Argument(help=_RUN_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Mode(StrEnum):
    min = "min"
    max = "max"


_SORT_HELP = "Best first: by the best value of a validation metric, or the last of another."
Sort = Annotated[str | None, typer.Option(metavar="METRIC", help=_SORT_HELP)]
_MODE_HELP = "Which end is the best. By default checkpoint.best_mode, or what the name suggests."
SortMode = Annotated[Mode | None, typer.Option(help=_MODE_HELP)]


def leave_accelerators_alone() -> None:
    """Keep this process on the CPU. The accelerators belong to the workers of this or any job."""
    os.environ["JAX_PLATFORMS"] = "cpu"


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
