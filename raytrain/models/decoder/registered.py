"""Enters the families in the registry: a config class each, and a model class for each task."""

from typing import Any

from raytrain.config.registrations import ModuleRegistration, TaskType, add_config, add_module
from raytrain.models.decoder import models
from raytrain.models.decoder.config import DecoderConfig
from raytrain.models.decoder.families import FAMILIES

_TASKS = (TaskType.BASE_MODULE, TaskType.CAUSAL_LM, TaskType.SEQUENCE_CLASSIFICATION)


def register_family(name: str, config: type, *classes: type) -> None:
    """`classes` are its base module, its language model and its classifier."""
    add_config(config, name)
    for task, cls in zip(_TASKS, classes, strict=True):
        add_module(ModuleRegistration(cls, config, task, name, ("embed_tokens",), ("norm",)))


def _subclass(base: type, name: str, **attributes: Any) -> type:
    """A class of this module, so that it can be pickled and named in a stored config."""
    attributes |= {"__module__": __name__, "__qualname__": name, "__doc__": base.__doc__}
    globals()[name] = type(name, (base,), attributes)
    return globals()[name]


def _make_classes(name: str) -> None:
    prefix = FAMILIES[name].prefix
    config = _subclass(DecoderConfig, f"{prefix}Config", registered_as=name)
    base = _subclass(models.DecoderModel, f"{prefix}Model")
    heads = models.DecoderForCausalLM, models.DecoderForSequenceClassification
    with_heads = (_subclass(cls, prefix + cls.hf_suffix, base_class=base) for cls in heads)
    register_family(name, config, base, *with_heads)


for _name in FAMILIES:
    if _name != "llama":  # Its classes are written out, in `raytrain.models.llama`.
        _make_classes(_name)
