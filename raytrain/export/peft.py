"""A decoder's LoRA adapters alone, in the form that the PEFT library loads."""

import json
import os
from collections.abc import Mapping
from typing import Any

from loguru import logger

from raytrain.errors import ConfigError
from raytrain.export.safetensors_files import Tensor
from raytrain.export.tensors import Weights, torch_tensors
from raytrain.models import codecs
from raytrain.models.decoder.config import DecoderConfig
from raytrain.models.decoder.hf_config import pretrained_fields
from raytrain.models.decoder.models import Decoder
from raytrain.models.lora import frozen_layers

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PREFIX = "base_model.model."
_NAMES = {"lora_a": "lora_A", "lora_b": "lora_B"}
_TASKS = {"ForCausalLM": "CAUSAL_LM", "ForSequenceClassification": "SEQ_CLS"}
_HEAD = "score"
_TRAINING_ONLY = ("attention_dropout", "initializer_range", "max_position_embeddings", "router_")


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
    _warn_of_changed_config(model.config)
    base = _base(model, saved)
    name, _, revision = base.partition("@")
    if os.path.isdir(base):
        name, revision = os.path.abspath(base), ""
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
        "The frozen weights of this run did not come from model.pretrained alone, so the adapters "
        "name no base model. They fit only those weights, and an earlier run may have changed "
        "them. A merged export is always right."
    )
    return ""


def _warn_of_changed_config(config: DecoderConfig) -> None:
    """PEFT builds the base model from its own `config.json`, which lacks the job's changes."""
    if not config.pretrained:
        return
    theirs = DecoderConfig(**pretrained_fields(config.pretrained)).to_hf()
    ours = {
        key: value for key, value in config.to_hf().items() if not key.startswith(_TRAINING_ONLY)
    }
    if changed := {key: value for key, value in ours.items() if value != theirs.get(key)}:
        logger.warning(
            f"The job changed the pretrained model's config: {json.dumps(changed)}. Load the base "
            "model with these values before the adapters, or it computes something else. A merged "
            "export has them."
        )
