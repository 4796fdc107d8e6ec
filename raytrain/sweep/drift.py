"""Notices runs of an earlier sweep whose scores may not compare with those of this one."""

import hashlib
import sys

from raytrain.config.root import Config
from raytrain.jobfile.bundle import CodeBundle
from raytrain.records.encoding import read_object
from raytrain.run.comparison import flat_settings
from raytrain.storage.location import Location

_SCORING = (
    *("dataloader_val.", "ema.", "trainer.max_iter", "trainer.max_val_iter"),
    *("trainer.validation_iter", "trainer.compute_dtype", "trainer.grad_accum_iter"),
)
"""Settings that bear on a run's score, and that a launch lets change."""


def code_digest(config: Config, code: CodeBundle) -> str:
    """A hash of the job file, and of the modules beside it that it has imported."""
    names = config.folder.names & sys.modules.keys() if config.folder else set()
    texts = (text or b"" for name, (_, text) in code.modules.items() if name.split(".")[0] in names)
    return hashlib.sha256(b"\0".join(texts)).hexdigest()


def drift(config: Config, digest: str, is_finished: bool) -> list[str]:
    """What has changed since the run was last launched: its code, and once finished, settings."""
    run, changed = Location(config.job.run_dir), []
    if launches := (run / "job_runs").list():
        launch = read_object(run / "job_runs" / launches[-1] / "launch.json") or {}
        changed += ["the job's code"] * (launch.get("code_digest", digest) != digest)
    if is_finished and (stored := read_object(run / "config.json")):
        then, now = dict(flat_settings(stored)), dict(flat_settings(config.to_dict()))
        changed += [n for n in then | now if n.startswith(_SCORING) and then.get(n) != now.get(n)]
    return changed
