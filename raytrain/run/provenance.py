"""Records what a launch ran: its config, command line, packages, git state and code."""

import platform
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from raytrain import __version__
from raytrain.config.root import Config
from raytrain.records.encoding import FORMAT, to_json
from raytrain.redaction import redact_argument


def provenance_files(
    config: Config, archive: bytes | None, code_digest: str | None = None
) -> dict[str, bytes]:
    """The files of this launch's folder under `job_runs/`, by their path in the run folder."""
    now = datetime.now(UTC)
    folder = f"job_runs/{now:%Y%m%dT%H%M%S.%fZ}"
    launch = {
        "format": FORMAT,
        "time": now.isoformat(),
        "command": [redact_argument(argument) for argument in sys.argv],
        "directory": str(Path.cwd()),
        "host": platform.node(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": _packages(),
        "git": _git_state(),
        **({"code_digest": code_digest} if code_digest else {}),
    }
    files = {
        f"{folder}/launch.json": to_json(launch, indent=2).encode(),
        f"{folder}/config.json": to_json(config.to_dict(), indent=2).encode(),
    }
    return files if archive is None else files | {f"{folder}/code.zip": archive}


def _packages() -> dict[str, str]:
    """Versions from the names of the metadata folders: parsing each one would delay the start."""
    found = {"raytrain": __version__}
    for entry in sys.path:
        for folder in Path(entry).glob("*-*.dist-info"):
            name, _, version = folder.stem.partition("-")
            found.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(found.items()))


def _git_state() -> dict[str, Any] | None:
    """The commit, branch and changed files of the checkout that holds the job, if any."""
    jobs = (Path(argument) for argument in sys.argv if argument.endswith((".py", ".yaml", ".yml")))
    try:
        folder = next((job.parent for job in jobs if job.is_file()), Path.cwd())
        lines = subprocess.run(
            ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"],
            cwd=folder,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=5,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    headers = dict(line[2:].partition(" ")[::2] for line in lines if line.startswith("# "))
    path_field = {"1": 8, "2": 9, "u": 10}
    changed = [line.split(" ", path_field[line[0]])[-1] for line in lines if line[0] in path_field]
    return {
        "commit": headers.get("branch.oid"),
        "branch": headers.get("branch.head"),
        "changed": [path.partition("\t")[0] for path in changed],
    }
