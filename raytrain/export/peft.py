"""A decoder's LoRA adapters alone, in the form that the PEFT library loads."""

from collections.abc import Mapping
from typing import Any

from loguru import logger

from raytrain.errors import ConfigError
from raytrain.export.safetensors_files import Tensor
from raytrain.export.tensors import Weights, frozen_layers, torch_tensors
from raytrain.models import codecs
from raytrain.models.decoder.models import Decoder

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PREFIX = "base_model.model."
_NAMES = {"lora_a": "lora_A", "lora_b": "lora_B"}
_TASKS = {"ForCausalLM": "CAUSAL_LM", "ForSequenceClassification": "SEQ_CLS"}
_HEAD = "score"


def adapter_export(
    model: Any, weights: Weights, saved: Mapping[str, Any]
) -> tuple[list[Tensor], dict[str, Any]]:
    """The tensors and the config of the adapters. `saved` is the checkpoint's meta."""
    adapted = {at: layer for at, layer in frozen_layers(model).items() if layer.rank}
    if not isinstance(model, Decoder) or not adapted:
        raise ConfigError(
            "--format peft exports the adapters of a built-in decoder, and this run has none. "
            "Leave it out, to export the whole model."
        )
    if len(settings := {(layer.rank, layer.scaling) for layer in adapted.values()}) > 1:
        raise ConfigError("--format peft needs one rank and one alpha for all adapters.")
    ((rank, scaling),) = settings
    tensors, targets = [], set()
    for start in adapted:
        for ours, theirs in _NAMES.items():
            for tensor in torch_tensors(start + ours, weights[start + ours], is_kernel=True):
                layer = tensor.name.removesuffix(f".{ours}")
                tensors.append(tensor._replace(name=f"{_PREFIX}{layer}.{theirs}.weight"))
                targets.add(layer)
    heads = [path for path in weights if path.startswith(f"{_HEAD}/")]
    for tensor in (tensor for path in heads for tensor in torch_tensors(path, weights[path])):
        tensors.append(tensor._replace(name=_PREFIX + tensor.name))
    if any(not isinstance(layer.codec, codecs.Plain) for layer in adapted.values()):
        logger.warning(
            "These adapters were trained over quantised or pruned weights, so on the original "
            "model they give other results. A merged export gives the trained ones."
        )
    name, _, revision = _base(model, saved).partition("@")
    alpha = round(rank * scaling, 9)
    return tensors, {
        "peft_type": "LORA",
        "task_type": _TASKS.get(model.hf_suffix, "FEATURE_EXTRACTION"),
        "base_model_name_or_path": name or None,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": int(alpha) if float(alpha).is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _targets(targets, model),
        "modules_to_save": [_HEAD] if heads else None,
        "inference_mode": True,
    }


def _targets(layers: set[str], model: Decoder) -> list[str]:
    """Names such as `q_proj` where every layer has that adapter, and else whole names."""
    names = [layer.rpartition(".")[2] for layer in layers]
    is_everywhere = all(names.count(name) == model.config.num_hidden_layers for name in names)
    return sorted(set(names) if is_everywhere else layers)


def _base(model: Decoder, saved: Mapping[str, Any]) -> str:
    """The Hugging Face model whose weights the run began with, or the empty text."""
    settings = saved["config"].get("checkpoint", {})
    if model.config.pretrained and not (settings.get("load_path") or settings.get("init")):
        return model.config.pretrained
    logger.warning(
        "This run did not take its weights from model.pretrained alone, so the adapters name no "
        "base model. Load them on the weights that the run began with."
    )
    return ""
