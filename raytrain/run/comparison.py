"""Runs side by side: the settings in which they differ, their best values, and their order."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raytrain import errors
from raytrain.config.pretty import is_leaf, show
from raytrain.records.bests import is_validation, named_mode
from raytrain.records.encoding import NON_FINITE, read_object
from raytrain.records.history import locate
from raytrain.records.summary import Summary
from raytrain.run.status import current_summary, outline
from raytrain.storage.location import Location

Entry = dict[str, Any]
"""One run, as `raytrain runs --json` prints it."""

_LEVELS = 3  # project/group/name
_NOT_SETTINGS = ("job", "notify")


def find_runs(root: Location) -> list[Location]:
    """The runs under a root, a project or a group. A run stands for itself."""
    runs, level = [], [root]
    with ThreadPoolExecutor(1 if root.is_local else 16) as pool:
        for depth in range(_LEVELS + 1):
            below = []
            for folder, names in zip(level, pool.map(_names, level), strict=True):
                records = _names(folder / "records") if "records" in names else []
                if "summary.json" in records or "events" in records:
                    runs.append(folder)
                elif depth < _LEVELS:
                    below += [folder / name for name in names]
            level = below
    if not runs and not root.list() and not root.exists():
        raise errors.ConfigError(f"{root} does not exist. Name the folder that job.root names.")
    return runs


def _names(folder: Location) -> list[str]:
    try:
        return folder.list()
    except errors.StorageError:
        if not folder.is_local:
            raise
        return []  # Somebody else's folder.


def list_runs(root: str | Location, modes: Mapping[str, str] | None = None) -> list[Entry]:
    """The runs under a folder, the most recent first. `settings` tells each from its group."""
    root = locate(root)
    runs = find_runs(root)
    entries, groups = describe_runs(runs, modes), defaultdict(list)
    for run, entry in zip(runs, entries, strict=True):
        entry["name"] = run.url.removeprefix(root.url).strip("/") or run.name
        groups[run.parent].append(entry)
    for group in groups.values():
        keep_differences(group)
    return sorted(entries, key=lambda entry: -(entry.get("updated") or 0))


def describe_runs(runs: Sequence[Location], modes: Mapping[str, str] | None = None) -> list[Entry]:
    """Each run with all of its `settings`. `modes` says for some metrics which end is the best."""
    with ThreadPoolExecutor(16) as pool:  # On a disk too: each may wait for a heartbeat.
        return list(pool.map(lambda run: _describe(run, modes or {}), runs))


def _describe(run: Location, modes: Mapping[str, str]) -> Entry:
    try:
        summary, config = current_summary(run)[0], read_object(run / "config.json") or {}
        settings = dict(flat_settings({k: v for k, v in config.items() if k not in _NOT_SETTINGS}))
        metric = settings.get("checkpoint.best_metric", "val/loss")
        modes = {metric: settings.get("checkpoint.best_mode", "min"), **modes}
        metrics = {k: float(v) if v in NON_FINITE else v for k, v in summary.metrics.items()}
        return outline(run, summary) | {
            "name": run.name,
            "loss": metrics.get("loss"),
            "incident_count": len(summary.incidents),
            "metrics": metrics,
            "best_metric": metric,
            "best_mode": modes[metric],
            "best": _best_values(run, summary, modes),
            "settings": settings,
        }
    except errors.RaytrainError as error:
        known: Entry = {"metrics": {}, "best": {}, "settings": {}}
        return {
            "run": str(run),
            "name": run.name,
            "state": "unreadable",
            "error": str(error),
        } | known


def flat_settings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting by the path that an override would name it by."""
    for key, value in tree.items():
        if isinstance(value, dict) and not is_leaf(value):
            yield from flat_settings(value, f"{prefix}{key}.")
        elif value is not None and value != {}:
            yield prefix + key, show(value) if isinstance(value, dict | list) else value


def _best_values(run: Location, summary: Summary, modes: Mapping[str, str]) -> Entry:
    """For each validation metric: its `mode`, its best `value`, and the `step` of that."""
    wanted = {
        n: modes.get(n) or named_mode(n) or "min" for n in summary.metrics if is_validation(n)
    }
    found = {name: summary.bests.best(name, mode) for name, mode in wanted.items()}
    if wanted and not (summary.bests.is_complete and wanted.keys() <= summary.bests.records.keys()):
        import numpy as np

        from raytrain.records.columns import read_columns

        found = {}
        for name, (steps, values) in read_columns(run)[0].items():
            if name in wanted and (is_finite := np.isfinite(values)).any():
                steps, values = steps[is_finite], values[is_finite]
                at = values.argmin() if wanted[name] == "min" else values.argmax()
                found[name] = int(steps[at]), float(values[at])
    return {
        name: {"mode": wanted[name], "step": best[0], "value": best[1]}
        for name, best in found.items()
        if best
    }


def keep_differences(entries: Sequence[Entry]) -> list[str]:
    """Cut each run's `settings` down to those in which the runs differ, and return their names."""
    known = [entry["settings"] for entry in entries if entry["settings"]]
    names = dict.fromkeys(name for settings in known for name in settings)
    differing = [name for name in names if len({each.get(name) for each in known}) > 1]
    for settings in known:
        kept = {name: settings.get(name) for name in differing}
        settings.clear()
        settings.update(kept)
    return differing


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """For each dotted path, its shortest ending that says something and is no other path's."""

    def shorten(path: str) -> str:
        parts = path.split(".")
        least = (
            2 if parts[-1] in ("name", "type", "enabled", "_target_") or parts[-1].isdigit() else 1
        )
        endings = (".".join(parts[-count:]) for count in range(least, len(parts)))
        others = [f".{other}" for other in paths if other != path]
        return next(
            (end for end in endings if not any(o.endswith(f".{end}") for o in others)), path
        )

    return {path: shorten(path) for path in paths}


def main_metric(entries: Sequence[Entry]) -> str:
    """`checkpoint.best_metric`, if the runs log it; else a validation metric, or else the loss."""
    named = Counter(e["best_metric"] for e in entries if e.get("best_metric") in e["metrics"])
    validated = [name for entry in entries for name in entry["metrics"] if is_validation(name)]
    validated.sort(key=lambda name: not name.endswith("loss"))
    return next(iter([*(name for name, _ in named.most_common()), *validated]), "loss")


def mode_of(entries: Sequence[Entry], metric: str) -> str:
    """Whether the lowest value of `metric` is the best, or the highest, as the runs have it."""
    modes = (entry["best_mode"] for entry in entries if entry.get("best_metric") == metric)
    return next(modes, named_mode(metric) or "min")


def best_first(entries: Sequence[Entry], metric: str, mode: str) -> list[Entry]:
    """By the best value of a validation metric, or the last of another. Runs without come last."""

    def key(entry: Entry) -> tuple[bool, float]:
        value = entry["best"].get(metric, {}).get("value", entry["metrics"].get(metric, math.nan))
        return (True, 0) if math.isnan(value) else (False, value if mode == "min" else -value)

    return sorted(entries, key=key)


def check_logged(entries: Sequence[Entry], metric: str) -> None:
    logged = {name for entry in entries for name in entry["metrics"]}
    if logged and metric not in logged:
        raise errors.ConfigError(
            f"No run has logged '{metric}'. {errors.did_you_mean(metric, logged)}"
        )
