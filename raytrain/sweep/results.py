"""What has become of a sweep's runs."""

from collections.abc import Mapping, Sequence

from raytrain.records.formatting import count
from raytrain.run.checkpoint_paths import find_folder
from raytrain.run.checkpoints import committed_steps
from raytrain.run.comparison import Entry, describe_runs, keep_differences
from raytrain.storage.location import Location
from raytrain.sweep.checks import Trial


def describe_trials(
    trials: Sequence[Trial], errors: Mapping[str, str], modes: Mapping[str, str]
) -> list[Entry]:
    """Each run as `raytrain runs` has it. One that was refused has left no records to say so."""
    entries = describe_runs([Location(trial.config.job.run_dir) for trial in trials], modes)
    keep_differences(entries)
    for trial, entry in zip(trials, entries, strict=True):
        if trial.name in errors:
            entry |= {"state": "failed", "error": errors[trial.name]}
        elif entry["state"] == "unknown":
            entry["state"] = "not started"
    return entries


def drift_warning(trials: Sequence[Trial]) -> str | None:
    """Says which runs were trained or scored otherwise than this sweep would."""
    if not (older := [trial for trial in trials if trial.drift]):
        return None
    changed = ", ".join(dict.fromkeys(change for trial in older for change in trial.drift))
    names = ", ".join(trial.name for trial in older[:3]) + ", ..." * (len(older) > 3)
    return (
        f"warning: Changed since {count(len(older), 'run')} last trained ({names}): {changed}. The "
        "scores may not compare. To train all afresh, choose a new job.group or job.name."
    )


def unsaved_best(winner: Entry, metric: str) -> str | None:
    """Says so if the step that a run is ranked by is not among its checkpoints."""
    best = winner["best"].get(metric)
    if best and best["step"] not in committed_steps(find_folder(winner["run"])):
        return (
            f"The first run's best step, {best['step']}, has no checkpoint. To keep each run's "
            "best, add checkpoint.keep_best=1."
        )
    return None
