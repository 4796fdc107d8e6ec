"""The families of decoders. Each is declared by how it differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

SHARED_KEYS: Mapping[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "pad_token_id": None,
}
"""The fields that every family has, each with its value if Llama's `config.json` leaves it out."""


@dataclass(frozen=True)
class Family:
    """One `model_type` of `transformers`."""

    prefix: str
    """How its classes' names begin."""
    own_keys: Mapping[str, Any]
    """Its further fields, and those for which `transformers` has another default."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Fields of a model that is not pretrained, where they differ from `DecoderConfig`'s."""
    spelling: Mapping[str, str] = field(default_factory=dict)
    """The key in `config.json` of each field that has another name there."""
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    """Likewise for parts of the names of an expert layer's tensors."""
    window_needs_switch: bool = False
    """`sliding_window` counts only if `config.json` has `use_sliding_window`."""
    qkv_bias: bool = False
    """Queries, keys and values have biases, and the attention's output has none."""
    qk_norm: bool = False
    """Each head's queries and keys pass through a norm."""
    output_norms: bool = False
    """Attention and the feed-forward layer have a norm after them, as well as before."""
    zero_centered_norms: bool = False
    """A norm multiplies by one plus its weight."""
    scaled_embedding: bool = False
    """Embeddings are multiplied by the square root of their width."""

    @property
    def keys(self) -> dict[str, Any]:
        """Every field that `config.json` sets, with its default there."""
        return {**SHARED_KEYS, **self.own_keys}


_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"vocab_size": 151936, "max_position_embeddings": 32768, "sliding_window": 4096}
_DENSE_QWEN = {
    **_QWEN,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_window_layers": 28,
    "layer_types": None,
}
_NEW_MIXTURE = {"num_experts": 8, "router_aux_loss_coef": 0.01}

FAMILIES = {
    "llama": Family("Llama", {"attention_bias": False, "mlp_bias": False}),
    "mistral": Family(
        "Mistral",
        {**_MISTRAL, "sliding_window": 4096, "layer_types": None},
        defaults={"sliding_window": 4096},
    ),
    "qwen2": Family("Qwen2", _DENSE_QWEN, window_needs_switch=True, qkv_bias=True),
    "qwen3": Family(
        "Qwen3",
        {**_DENSE_QWEN, "head_dim": 128, "attention_bias": False},
        window_needs_switch=True,
        qk_norm=True,
    ),
    "gemma3_text": Family(
        "Gemma3",
        {
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_act": "gelu_pytorch_tanh",
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "rope_local_scaling": None,
            "tie_word_embeddings": True,
            "pad_token_id": 0,
            "attention_bias": False,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "layer_types": None,
            "final_logit_softcapping": None,
        },
        defaults={
            "hidden_act": "gelu_pytorch_tanh",
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "tie_word_embeddings": True,
            "sliding_window": 1024,
            "sliding_window_pattern": 6,
        },
        spelling={"hidden_act": "hidden_activation"},
        qk_norm=True,
        output_norms=True,
        zero_centered_norms=True,
        scaled_embedding=True,
    ),
    "mixtral": Family(
        "Mixtral",
        {
            **_MISTRAL,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "sliding_window": None,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "router_aux_loss_coef": 0.001,
            "router_jitter_noise": 0.0,
        },
        defaults=_NEW_MIXTURE,
        spelling={"num_experts": "num_local_experts"},
        tensor_names={
            "mlp": "block_sparse_moe",
            "gate_proj": "w1",
            "down_proj": "w2",
            "up_proj": "w3",
        },
    ),
    "qwen3_moe": Family(
        "Qwen3Moe",
        {
            **_QWEN,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": (),
            "router_aux_loss_coef": 0.001,
        },
        defaults=_NEW_MIXTURE,
        window_needs_switch=True,
        qk_norm=True,
    ),
}
"""By `model_type`."""

FIELD_NAMES = {key: name for each in FAMILIES.values() for name, key in each.spelling.items()}
"""The field for each key that some family spells in its own way."""
