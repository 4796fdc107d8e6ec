"""The tables of the models that a config can choose by name. `models.registry` looks them up."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from raytrain.errors import ConfigError


class TaskType(StrEnum):
    """What a model is for. Wherever a task is asked for, its text will do."""

    CAUSAL_LM = "causal-language-model"
    VISION_LM = "vision-language-model"
    IMAGE_TEXT_TO_TEXT = "image-text-to-text"
    BASE_MODULE = "base-module"
    BASE_VISION = "vision-module"
    SEQUENCE_TO_SEQUENCE = "sequence-to-sequence"
    SPEECH_SEQUENCE_TO_SEQUENCE = "speech-sequence-to-sequence"
    ZERO_SHOT_IMAGE_CLASSIFICATION = "zero-shot-image-classification"
    SEQUENCE_CLASSIFICATION = "sequence-classification"
    AUDIO_CLASSIFICATION = "audio-classification"
    IMAGE_CLASSIFICATION = "image-classification"


@dataclass(frozen=True)
class ModuleRegistration:
    """What `register_module` was told about one class."""

    module: type
    config: type
    task_type: TaskType
    model_type: str
    embedding_layer_names: tuple[str, ...]
    layernorm_names: tuple[str, ...]
    loss: Callable[..., Any] | None = None


configs: dict[tuple[str, str], type] = {}
"""By category and name."""
modules: dict[tuple[TaskType, str], ModuleRegistration] = {}


def add_config(cls: type, name: str, category: str = "module-config") -> None:
    """Enter a model's config class in the table, and give it a `__str__` if it has none."""
    _refuse_duplicate(f"The config '{name}'", cls, configs.get((category, name)))
    if "__str__" not in vars(cls):
        cls.__str__ = _describe  # type: ignore[method-assign,assignment]
    configs[category, name] = cls


def add_module(entry: ModuleRegistration) -> None:
    """Enter a model in the table, and note its registration on its class."""
    task, name = key = entry.task_type, entry.model_type
    earlier = modules[key].module if key in modules else None
    _refuse_duplicate(f"The {task} model '{name}'", entry.module, earlier)
    for field in ("task_type", "model_type", "embedding_layer_names", "layernorm_names"):
        setattr(entry.module, field, getattr(entry, field))
    entry.module.registration = entry  # type: ignore[attr-defined]
    modules[key] = entry


class WithRegistrations:
    """Pickles as `value`, and registers this process's own models wherever it is unpickled.

    A job that names its model holds no reference to the file that registers it.
    """

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        own_modules = {key: entry for key, entry in modules.items() if not _is_ours(entry.module)}
        own_configs = {key: cls for key, cls in configs.items() if not _is_ours(cls)}
        return _adopt, (own_modules, own_configs, self._value)


def _adopt(own_modules: Any, own_configs: Any, value: Any) -> Any:
    modules.update(own_modules)
    configs.update(own_configs)
    return value


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("raytrain.")


def _refuse_duplicate(what: str, cls: type, old: type | None) -> None:
    # Loading a job file again, or rerunning a notebook's cell, defines the same class anew.
    if old is not None and (old is cls or _full_name(old) != _full_name(cls)):
        raise ConfigError(
            f"{what} is already registered, by {_full_name(old)}. "
            f"Give {cls.__qualname__} another name."
        )


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _describe(config: Any) -> str:
    public = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    lines = "".join(f"  {name}: {value!r}\n" for name, value in public.items())
    return f"{type(config).__name__}(\n{lines})"
