"""What has become of a sweep's runs."""

from collections.abc import Mapping, Sequence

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
