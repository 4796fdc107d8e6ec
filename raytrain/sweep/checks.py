"""Loads and checks every run of a sweep, before any of them starts."""

import json
import pickle
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.config.root import Config
from raytrain.data.length import in_steps
from raytrain.errors import ConfigError, RaytrainError
from raytrain.jobfile.bundle import CodeBundle, dump_config
from raytrain.jobfile.loading import load_config
from raytrain.records.formatting import count
from raytrain.run.resume import check_launch
from raytrain.session.finished import earlier_outcome
from raytrain.sweep.drift import code_digest, drift
from raytrain.sweep.grid import Combination
from raytrain.tracebacks import user_traceback
from raytrain.views.log_messages import showing_log


@dataclass(frozen=True)
class Trial:
    """One run of a sweep. It has the job as it was at the start, whatever is edited later."""

    config: Config
    pickled_code: bytes
    pickled_config: bytes
    code_digest: str
    is_finished: bool
    drift: list[str]
    """What has changed since an earlier sweep trained it."""

    @property
    def name(self) -> str:
        return self.config.job.name


def check_all(
    job: str, overrides: Sequence[str], grid: Sequence[Combination], allow_changes: bool
) -> list[Trial]:
    """Raises one ConfigError, with each problem and the combinations that have it."""
    trials, code = [], b""
    problems: dict[str, list[str]] = defaultdict(list)
    labels: dict[str, str] = {}
    built: set[str] = set()
    for label, chosen in grid:
        try:
            config = in_steps(load_config(job, [*overrides, *chosen]))
            config.notify.url_to_post_to()
            if (twin := labels.setdefault(config.to_json(), label)) != label:
                raise ConfigError(f"It is the same job as {twin}.")
            _build_model(config, built)
            config = config.replace(job=config.job.replace(name=f"{config.job.name}-{label}"))
            with showing_log(lambda level, text: None):  # Its launch will give these warnings.
                is_finished = bool(
                    earlier_outcome(config, check_launch(config, None, allow_changes))
                )
            found = pickle.dumps(bundle := CodeBundle.collect(config))
            code = code if found == code else found  # Equal ones take their memory once.
            digest = code_digest(config, bundle)
            changed = drift(config, digest, is_finished)
            trials.append(Trial(config, code, dump_config(config), digest, is_finished, changed))
        except RaytrainError as error:
            problems[str(error)].append(label)
    if len(problems) == 1 and not trials:
        raise ConfigError(*problems)
    if problems:
        refused = count(len(grid) - len(trials), "combination")
        details = (
            "\n".join([*names, f"  {text}".replace("\n", "\n  ")])
            for text, names in problems.items()
        )
        raise ConfigError(
            "\n\n".join([f"{refused} of {len(grid)} cannot run, so none was started.", *details])
        )
    return trials


def _build_model(config: Config, built: set[str]) -> None:
    """Trace the model's constructor, unless an earlier combination had the same model."""
    described = config.to_dict()
    key = json.dumps([described.get("model"), described.get("frozen")])
    if config.model is None or key in built:
        return
    import jax

    from raytrain.engine.mesh import make_mesh
    from raytrain.trainer.model.tree_model import make_skeleton

    try:
        with jax.set_mesh(make_mesh({}, jax.devices("cpu")[:1])):
            make_skeleton(config.model, config.frozen, "float32", config.trainer.seed)
    except RaytrainError:
        raise
    except Exception as error:
        raise ConfigError(f"Building the model failed:\n{user_traceback(error)}") from None
    built.add(key)
