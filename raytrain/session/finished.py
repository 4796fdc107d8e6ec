"""Recognises a launch that has nothing left to do, before any host is asked for."""

from raytrain.checkpoint.listing import list_checkpoints
from raytrain.config.root import Config
from raytrain.protocol.messages import Outcome
from raytrain.records.summary import load_summary
from raytrain.run.resume import Resumption
from raytrain.storage.location import Location

VERIFIED_BYTES = 2 * 2**30
"""The driver reads a last checkpoint of up to this size. Of a larger one it checks the sizes."""


def earlier_outcome(config: Config, found: Resumption) -> Outcome | None:
    """How the run ended, if it has finished or is past `trainer.max_iter`. A job that called
    `finish()` has made its step the last.

    A run that has saved its last step but not ended still owes that step's validation and hooks.
    """
    last = found.step if found.meta.get("finished") else config.trainer.max_iter
    if found.checkpoint is None or last is None or found.step < last:
        return None
    summary = load_summary(Location(config.job.run_dir))
    has_finished = summary.launches and summary.launches[-1].state == "finished"
    if found.step == last and not (has_finished and summary.step == last):
        return None
    (row,) = list_checkpoints(found.checkpoint)
    if row["state"] == "committed" and row["bytes"] <= VERIFIED_BYTES:
        (row,) = list_checkpoints(found.checkpoint, verify=True)
    if row["state"] == "damaged":
        return None
    metrics = {**found.meta.get("validated", {}), **found.meta.get("metrics", {})}
    return Outcome("finished", found.step, metrics, found.meta.get("finish_reason"))
