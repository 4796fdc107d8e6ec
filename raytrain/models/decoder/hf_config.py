"""Translates between the decoder's fields and a Hugging Face `config.json`."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn

from raytrain.errors import ConfigError
from raytrain.models import hf_files, hub
from raytrain.models.decoder.activations import ACTIVATIONS
from raytrain.models.decoder.families import FAMILIES, FIELD_NAMES, Family
from raytrain.models.decoder.rotary import KEYS_OF_SCALING

Fields = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_local_base_freq", "rope_parameters")
WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_SAME_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}
_NOT_IMPLEMENTED = {
    "quantization_config": (
        "quantised weights",
        "float weights, which model.quantization quantises",
    ),
    "auto_map": ("model code of its own (auto_map)", "the architectures built into transformers"),
    "attn_logit_softcapping": ("attn_logit_softcapping", "attention without a cap"),
    "use_bidirectional_attention": ("bidirectional attention", "causal attention"),
    "per_layer_config": ("layers of different sizes (per_layer_config)", "layers of one size"),
}
_remembered: ContextVar[Mapping[str, Fields] | None] = ContextVar("remembered", default=None)


def pretrained_fields(name: str) -> Fields:
    """The fields of the Hugging Face model `name`."""
    if known := (_remembered.get() or {}).get(name):
        return dict(known)
    fields = fields_from_hf(hub.read_config(name), name)
    if fields["tie_word_embeddings"] and hf_files.has_own_head(name):
        fields["tie_word_embeddings"] = False  # As in transformers, the tensors win.
    return fields


@contextlib.contextmanager
def remembering(fields: Mapping[str, Fields]) -> Iterator[None]:
    """Take these as the `pretrained_fields` of their models, whose files then need not exist."""
    token = _remembered.set(fields)
    try:
        yield
    finally:
        _remembered.reset(token)


def text_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A `config.json` without the parts for images that the larger Gemma 3 models have."""
    if stored.get("model_type") != "gemma3":
        return dict(stored)
    outer = {key: stored[key] for key in stored if key.endswith("_token_id") and "image" not in key}
    outer |= {key: stored[key] for key in _NOT_IMPLEMENTED if key in stored}
    inner = stored.get("text_config") or {}
    tied = stored.get("tie_word_embeddings", True)
    return {**inner, **outer, "tie_word_embeddings": tied, "model_type": "gemma3_text"}


def fields_from_hf(stored: Mapping[str, Any], name: str) -> Fields:
    """The fields for a `config.json`. Refuses what the decoder would compute wrongly."""
    stored = {FIELD_NAMES.get(key, key): value for key, value in _spelled(text_config(stored))}
    if (kind := str(stored.get("model_type"))) not in FAMILIES:
        _refuse(name, f"the architecture '{kind}'", ", ".join(FAMILIES))
    for key, (what, supported) in _NOT_IMPLEMENTED.items():
        if stored.get(key):
            _refuse(name, what, supported)
    if stored.get("is_causal") is False:
        _refuse(name, *_NOT_IMPLEMENTED["use_bidirectional_attention"])
    family = FAMILIES[kind]
    _check_flags(stored, family, name)
    fields = {key: stored.get(key, default) for key, default in family.keys.items()}
    fields |= {"family": kind, **_rotary_fields(stored, fields, name)}

    activation = str(fields["hidden_act"])
    fields["hidden_act"] = _SAME_ACTIVATIONS.get(activation, activation)
    if fields["hidden_act"] not in ACTIVATIONS:
        _refuse(name, f"the activation '{activation}'", ", ".join(ACTIVATIONS))
    width, heads = fields["hidden_size"], fields["num_attention_heads"]
    if isinstance(width, int) and isinstance(heads, int) and heads:  # Else the config refuses them.
        fields["head_dim"] = fields["head_dim"] or width // heads
    fields["num_key_value_heads"] = fields["num_key_value_heads"] or heads
    fields["attention_dropout"] = fields["attention_dropout"] or 0.0
    if family.window_needs_switch and not stored.get("use_sliding_window"):
        fields["sliding_window"] = None
    _check_windows(stored, fields, name)
    if "num_experts" in fields and not stored.get("output_router_logits"):
        fields["router_aux_loss_coef"] = 0.0  # transformers then adds no balancing loss.
    if "mlp_only_layers" in fields:
        fields["mlp_only_layers"] = fields["mlp_only_layers"] or ()
    if labels := len(stored.get("id2label") or ()) or stored.get("num_labels"):
        fields["num_labels"] = labels
    return fields


def _spelled(stored: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The entries, without an activation under a key that their family does not read."""
    family = FAMILIES.get(str(stored.get("model_type")))
    is_gemma = family is not None and "hidden_act" in family.spelling
    unread = "hidden_act" if is_gemma else "hidden_activation"
    return ((key, value) for key, value in stored.items() if key != unread)


def _refuse(name: str, what: str, supported: str) -> NoReturn:
    raise ConfigError(f"'{name}' has {what}, which is not supported. Supported: {supported}.")


def _check_flags(stored: Mapping[str, Any], family: Family, name: str) -> None:
    """Refuse "false" for a flag, which would count as true, and true for a number."""
    defaults = {**family.keys, "use_sliding_window": False, "output_router_logits": False}
    for key, default in defaults.items():
        value, is_flag = stored.get(key), isinstance(default, bool)
        if isinstance(value, str) if is_flag else value is True:
            expected = "must be true or false" if is_flag else "is not a flag"
            raise ConfigError(
                f"'{name}' has {key}={value!r} in its config.json, but that {expected}."
            )


def _check_windows(stored: Mapping[str, Any], fields: Fields, name: str) -> None:
    """Refuse keys that `transformers` obeys only in its cache, so that it contradicts itself."""
    if stored.get("sliding_window") and "sliding_window" not in fields:
        _refuse(name, "sliding-window attention in a Llama", "the architecture 'mistral' has one")
    everywhere = SLIDING if fields.get("sliding_window") else FULL
    if "layer_types" not in fields and set(stored.get("layer_types") or ()) - {everywhere}:
        _refuse(name, "layer_types", f"in a {fields['family']}, layers of one type")


def _rotary_fields(stored: Mapping[str, Any], fields: Fields, name: str) -> Fields:
    """Version 5 of `transformers` has `rope_parameters`. Earlier ones have a key for each value."""
    newer, older = stored.get("rope_parameters") or {}, stored.get("rope_scaling") or {}
    by_type = (
        [newer.get(kind) or {} for kind in (FULL, SLIDING)] if isinstance(newer, Mapping) else []
    )
    if not all(isinstance(each, Mapping) for each in (newer, older, *by_type)):
        raise ConfigError(f"'{name}': rope_parameters and rope_scaling must be JSON objects.")
    if "rope_local_base_freq" in fields:
        parameters = {
            ("rope_theta", "rope_scaling"): {**(newer.get(FULL) or {}), **older},
            ("rope_local_base_freq", "rope_local_scaling"): newer.get(SLIDING) or {},
        }
    elif {FULL, SLIDING} & {*newer, *older}:
        _refuse(name, "rotary positions for each type of layer", "one kind for all layers")
    else:
        parameters = {("rope_theta", "rope_scaling"): dict(older or newer)}
    found = {}
    for (theta, scaling), rope in parameters.items():
        found[theta] = rope.get("rope_theta", fields[theta])
        found[scaling] = _scaling(rope, stored, fields["max_position_embeddings"], name)
    return found


def _scaling(
    rope: Mapping[str, Any], stored: Mapping[str, Any], length: int, name: str
) -> Fields | None:
    variant = str(rope.get("rope_type", rope.get("type", "default")))
    partial = rope.get("partial_rotary_factor", stored.get("partial_rotary_factor")) or 1
    if partial != 1 or stored.get("rope_interleaved"):
        variant = "partial" if partial != 1 else "interleaved"
    if variant == "default":
        return None
    if variant not in KEYS_OF_SCALING:
        _refuse(name, f"the RoPE variant '{variant}'", ", ".join(["default", *KEYS_OF_SCALING]))
    key = "original_max_position_embeddings"
    original = stored.get(key) or rope.get(key) or length
    values = {**rope, key: original}
    if variant == "yarn" and values.get("factor") is None:
        values["factor"] = length / original
    given = {key: values[key] for key in KEYS_OF_SCALING[variant] if values.get(key) is not None}
    return {"rope_type": variant, **given}


def fields_to_hf(fields: Fields, family: Family) -> dict[str, Any]:
    """The keys of a `config.json`, in the form that versions 4 and 5 of `transformers` read."""
    stored = {family.spelling.get(key, key): fields[key] for key in family.keys}
    if family.window_needs_switch:
        stored["use_sliding_window"] = fields["sliding_window"] is not None
    if local := stored.pop("rope_local_scaling", None):
        full = {"rope_type": "default", **(fields["rope_scaling"] or {})}
        stored["rope_parameters"] = {
            FULL: {**full, "rope_theta": fields["rope_theta"]},
            SLIDING: {**local, "rope_theta": fields["rope_local_base_freq"]},
        }
    if stored.get("layer_types", ()) is None:
        del stored["layer_types"]  # With this key, transformers takes a Mistral for a Ministral.
    return {"model_type": fields["family"], **stored}
