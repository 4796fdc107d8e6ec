"""Lists the steps in a checkpoints folder with their states, for `raytrain checkpoints`."""

import contextlib
import re
from typing import Any

from raytrain.records.history import locate
from raytrain.run import checkpoint_paths, checkpoints
from raytrain.run.checkpoints import DAMAGE, TEMPORARY, Damaged
from raytrain.storage.location import Location

_NAME = re.compile(rf"(\d+)(\.damaged(-\d+)?|(\.\w+)?{re.escape(TEMPORARY)})?")


def list_checkpoints(path: str | Location, verify: bool = False) -> list[dict[str, Any]]:
    """A row for each step, oldest first. Its `state` is `committed`, `verified`, `damaged`,
    `set aside` or `unfinished`. Without `verify`, only missing and truncated files are noticed.
    `best` is true of the step that `checkpoints/best` names, if the whole folder is listed."""
    location = locate(path)
    if checkpoints.is_step(location) or checkpoint_paths.is_best_path(location):
        return [_row(checkpoint_paths.find_checkpoint(location), verify)]
    folder = checkpoint_paths.find_folder(location)
    steps = [folder / name for name in folder.list() if _NAME.fullmatch(name)]
    steps = list(filter(checkpoints.is_step, steps))
    if all(map(checkpoints.is_from_orbax, steps)) and not (location / "config.json").exists():
        checkpoint_paths.find_checkpoint(location)  # Says what is wrong with the path.
    best = str(checkpoints.best_step(folder))
    rows = (_row(step, verify) | {"best": step.name == best} for step in steps)
    return sorted(rows, key=lambda row: row["step"])


def _row(step: Location, verify: bool) -> dict[str, Any]:
    named = _NAME.fullmatch(step.name)
    row: dict[str, Any] = {
        "step": int(named[1]) if named else None,
        "path": str(step),
        "best": False,
    }
    row |= {"state": "committed", "bytes": None, "time": None, "metrics": {}, "problem": None}
    if ".damaged" in step.name or (step / DAMAGE).exists():
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            row["problem"] = (step / DAMAGE).read_json()["reason"]
        return row | {"state": "set aside"}
    if checkpoints.is_leftover(step) or not (step.is_local or checkpoints.is_committed(step)):
        return row | {"state": "unfinished"}
    try:
        manifest = checkpoints.inspect(step)
        entries = [entry for item in manifest["arrays"].values() for entry in item.values()]
        row |= {"step": manifest["step"], "time": manifest["time"]}
        row |= {"bytes": sum(entry["bytes"] for entry in entries)}
        row["metrics"] = checkpoints.read_step_metrics(step)
        if verify:
            from raytrain.checkpoint.load import verify as read_all  # It imports JAX.

            read_all(step)
            row["state"] = "verified"
    except Damaged as error:
        row |= {"state": "damaged", "problem": str(error)}
    return row
