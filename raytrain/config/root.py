"""The whole job."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self

import pydantic

from raytrain.config.checkpoint import CheckpointConfig
from raytrain.config.cluster import ClusterConfig, ModelParallelConfig
from raytrain.config.core.fields import FieldError
from raytrain.config.core.importer import JobFolder
from raytrain.config.core.lazy import Lazy
from raytrain.config.core.markers import PlainFunction
from raytrain.config.data import DataConfig, validation_field
from raytrain.config.ema import EMAConfig, PowerEMAConfig
from raytrain.config.job import JobConfig
from raytrain.config.loop import REPLACED_BY_LOOP, loop_problems
from raytrain.config.notify import NotifyConfig
from raytrain.config.optimizers import AdamWConfig, OptimizerConfig, Patterns
from raytrain.config.parse.builder import build_field
from raytrain.config.parse.overrides import apply_overrides, parse_override
from raytrain.config.pretty import render
from raytrain.config.problems import find_problems
from raytrain.config.recovery import RecoveryConfig
from raytrain.config.scheduler import SchedulerConfig
from raytrain.config.section import Section
from raytrain.config.trainer import TrainerConfig
from raytrain.errors import ConfigError

Average = EMAConfig | PowerEMAConfig


class Config(Section):
    """A training job. It cannot change once built; `override` returns a changed copy."""

    job: JobConfig = pydantic.Field(default_factory=JobConfig)
    """The run's name and folder."""
    loop: Lazy | Callable[..., Any] | None = None
    """Your own training loop: a function of an `rt.Run`, or a lazy call that gets `run=`. It takes
    the place of `model`, `loss`, `optimizer`, `scheduler` and `ema`."""
    model: Lazy | None = None
    """A lazy call that returns an NNX module, or any pytree of arrays. The workers make it under a
    trace, with `rngs=`, or with `key=` if it names that. Required without a `loop`."""
    frozen: Patterns = ()
    """Path patterns of the parameters that get no gradient, decay, optimizer state or EMA."""
    loss: Annotated[Callable[..., Any] | None, PlainFunction()] = None
    """`loss(model, batch)` returns a mean, or a mean and a dict of metrics. It may also name
    `key`, `step` and `train`. None takes the loss that a registered model brings."""
    optimizer: OptimizerConfig | Lazy = pydantic.Field(default_factory=AdamWConfig)
    """An optimizer config, or a lazy call of an Optax factory, which gets `learning_rate=`."""
    scheduler: SchedulerConfig | Lazy = pydantic.Field(default_factory=SchedulerConfig)
    """The learning rate: a `SchedulerConfig`, or a lazy call that returns an Optax schedule."""
    dataloader_train: DataConfig | None = None
    """The training data, as a `DataConfig`. Only a `loop` can do without."""
    dataloader_val: DataConfig | Mapping[str, DataConfig] | None = None
    """The validation data, logged as `val/...`, or several sets by name, as `val/NAME/...`."""
    model_parallel: ModelParallelConfig = pydantic.Field(default_factory=ModelParallelConfig)
    """The mesh, and how parameters are laid out on it."""
    cluster: ClusterConfig = pydantic.Field(default_factory=ClusterConfig)
    """The hosts to train on."""
    trainer: TrainerConfig = pydantic.Field(default_factory=TrainerConfig)
    """The training loop."""
    ema: Average | Mapping[str, Average] | None = None
    """A moving average of the weights, or several by name. Validation uses the first."""
    checkpoint: CheckpointConfig = pydantic.Field(default_factory=CheckpointConfig)
    """Saving, and what the run starts from."""
    recovery: RecoveryConfig = pydantic.Field(default_factory=RecoveryConfig)
    """What happens when something fails."""
    notify: NotifyConfig = pydantic.Field(default_factory=NotifyConfig)
    """A webhook to tell when the run ends or is in trouble."""
    upload_reproducible_setup: bool = False
    """Also store the job's code in the run folder. The config, the command line, package versions
    and the git state are always stored."""

    refused_fields = {  # noqa: RUF012
        "nvtx": "Use trainer.profiling.nvtx.",
        "defaults": "There are no Hydra defaults lists. Write a Python job that calls "
        "rt.load_config(...) on the base file, with overrides.",
    }

    _overridden: frozenset[str] = frozenset()
    _folder: JobFolder | None = None

    @pydantic.field_validator(
        "loop", "loss", "optimizer", "scheduler", "dataloader_val", "ema", mode="plain"
    )
    @classmethod
    def _choose(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        # pydantic would try each member of these unions, and report a mistake once for each.
        return build_field(value, cls.model_fields[str(info.field_name)].rebuild_annotation())

    @pydantic.field_validator("dataloader_val", "ema")
    @classmethod
    def _plain_names(cls, value: Any) -> Any:
        for name in value if isinstance(value, Mapping) else ():
            if not isinstance(name, str) or not name or "/" in name:
                raise ValueError(f"{name!r} cannot name an entry: use a word without '/'.")
        return value

    @pydantic.model_validator(mode="after")
    def _has_one_kind_of_loop(self) -> Self:
        if problems := list(loop_problems(self)):
            raise FieldError(problems)
        return self

    def _as_data(self, name: str, depth: int) -> dict[str, Any]:
        data = super()._as_data(name, depth)
        return {k: v for k, v in data.items() if self.loop is None or k not in REPLACED_BY_LOOP}

    @property
    def batch_size(self) -> int:
        """The examples in a step: 0 for a loop without a data loader."""
        return self.dataloader_train.batch_size if self.dataloader_train else 0

    @property
    def emas(self) -> dict[str, Average]:
        """The enabled averages by name, in order. A single one is named "ema"."""
        named = self.ema if isinstance(self.ema, Mapping) else {"ema": self.ema}
        return {name: ema for name, ema in named.items() if ema is not None and ema.enabled}

    @property
    def validation_sets(self) -> dict[str, DataConfig]:
        """The validation sets by the prefix of their metrics: "val" or "val/NAME"."""
        if isinstance(self.dataloader_val, Mapping):
            return {f"val/{name}": data for name, data in self.dataloader_val.items()}
        return {} if self.dataloader_val is None else {"val": self.dataloader_val}

    @property
    def folder(self) -> JobFolder | None:
        """The modules beside the job file, if the config was loaded from one in this process."""
        return self._folder

    @property
    def overridden(self) -> frozenset[str]:
        """The dotted paths that overrides have set or removed."""
        return self._overridden

    def noting(self, folder: JobFolder | None, overridden: frozenset[str] = frozenset()) -> Self:
        """An equal config that records its job folder and the paths that were overridden."""
        copy = self.model_copy()
        copy._folder, copy._overridden = folder, overridden
        return copy

    def replace(self, **fields: Any) -> Self:
        return super().replace(**fields).noting(self._folder, self._overridden)

    def override(self, *overrides: str) -> Self:
        """A validated copy with `a.b=value`, `+a.b=value` and `~a.b` applied, all together."""
        if self._folder:
            self._folder.activate()
        config = self._with_overrides(overrides)
        config.validate()
        return config

    def _with_overrides(self, overrides: Iterable[str]) -> Self:
        config, paths = apply_overrides(type(self), self, overrides)
        return config._with_one_length(paths).noting(self._folder, self._overridden | paths)

    def _with_one_length(self, overridden: frozenset[str]) -> Self:
        """An override of `trainer.max_iter` or of `trainer.max_epochs` replaces the other."""
        older = [name for name in ("max_iter", "max_epochs") if f"trainer.{name}" not in overridden]
        if len(older) == 1 and self.trainer.max_iter and self.trainer.max_epochs:
            return self.replace(trainer=self.trainer.replace(**dict.fromkeys(older)))
        return self

    def validate(self, *, to_train: bool = True) -> None:  # type: ignore[override]
        """Raise a ConfigError for whatever the config alone shows to be wrong.

        A job that is only evaluated need not be fit `to_train`: its batch may not suit its mesh.
        """
        if self._folder:
            self._folder.activate()
        if problems := find_problems(self, to_train):
            raise FieldError(problems)

    def pretty(self, use_color: bool = False) -> str:
        """The config as an indented tree, with overrides marked and without secrets."""
        return render(self.to_dict(), self._overridden, use_color)

    def pretty_print(self, use_color: bool = False) -> str:
        """Print `pretty()`, and return the text too."""
        print(text := self.pretty(use_color))
        return text


class HeldOutConfig(Config):
    """A `Config` that, without a `dataloader_val`, validates on what its training source holds out.

    That source is given `split="train"`, and validation makes the same call with
    `split="validation"`. One override of the training files then moves both. An override of a field
    of `dataloader_val` starts from that call, and with other `paths` takes all of those files.
    """

    @property
    def validation_sets(self) -> dict[str, DataConfig]:
        if self.dataloader_val is not None:
            return super().validation_sets
        train = self.dataloader_train
        if train is None or train.source.kwargs.get("split") != "train":
            raise ConfigError(
                "dataloader_train.source.split must be 'train', so that some data is held out for "
                "validation. Set it, or set dataloader_val."
            )
        source = Lazy(train.source.target, {**train.source.kwargs, "split": "validation"})
        return {"val": train.replace(source=source, shuffle=None)}

    def _with_overrides(self, overrides: Iterable[str]) -> Self:
        overrides = [each for each in overrides if each != "--"]
        inside = [each for each in overrides if parse_override(each).keys[0] == "dataloader_val"]
        fields = {parse_override(each).keys[1:] for each in inside}
        is_edit = all(path and path[0] in DataConfig.model_fields for path in fields)
        is_new_source = fields & {("source",), ("source", "_target_")}
        if self.dataloader_val is not None or not inside or not is_edit or is_new_source:
            return super()._with_overrides(overrides)
        config = super()._with_overrides(each for each in overrides if each not in inside)
        data = config.validation_sets["val"]
        if ("source", "paths") in fields:
            data = data.replace(
                source=Lazy(data.source.target, {**data.source.kwargs, "split": None})
            )
        return config.replace(dataloader_val=data)._with_overrides(inside)


def require_model(config: Any, function: str) -> None:
    """Refuse what is no job, or is one with a loop of its own."""
    if not isinstance(config, Config):
        raise ConfigError(
            f"{function} takes an rt.Config, not a {type(config).__name__}. rt.load_config reads "
            "one from a job file."
        )
    if config.loop is not None:
        raise ConfigError(
            f"Cannot {function.replace('_', ' the ')}: the job has a `loop` of its own, and no "
            "`model`. Read its state with rt.load_state."
        )


def data_sections(config: Config) -> dict[str, DataConfig]:
    """The data that a launch would open, by the name of its field."""
    validation = config.validation_sets if config.trainer.run_validation else {}
    fields = {validation_field(prefix): each for prefix, each in validation.items()}
    return (
        {"dataloader_train": config.dataloader_train, **fields} if config.dataloader_train else {}
    )
