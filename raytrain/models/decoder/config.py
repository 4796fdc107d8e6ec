"""The decoder's config."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from raytrain.errors import ConfigError, did_you_mean
from raytrain.models import hub
from raytrain.models.decoder import hf_config
from raytrain.models.decoder.activations import ActivationName
from raytrain.models.decoder.families import FAMILIES, FIELD_NAMES, SHARED_KEYS, Family
from raytrain.models.decoder.hf_config import FULL, SLIDING
from raytrain.models.decoder.rotary import RopeScaling
from raytrain.models.layers import Switchable, TransformerConfig
from raytrain.models.lora import split_targets

_OF_SOME_FAMILIES = {
    "router_aux_loss_per_layer",
    *(key for family in FAMILIES.values() for key in family.own_keys if key not in SHARED_KEYS),
}
_FIXED_BY_WEIGHTS = (
    *("family", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps"),
    *("tie_word_embeddings", "attention_bias", "mlp_bias"),
    *("num_experts", "moe_intermediate_size", "decoder_sparse_step", "mlp_only_layers"),
)


class DecoderConfig(TransformerConfig):
    """A decoder of any family. The defaults are a small byte-level model."""

    registered_as: ClassVar[str] = "llama"
    """The `type` that chooses this class. `llama` also takes a pretrained model of any family."""
    refused_fields: ClassVar[Mapping[str, str]] = {
        "use_sliding_window": "Set sliding_window, or leave it empty.",
        "output_router_logits": "Set router_aux_loss_coef, which is 0 for no balancing loss.",
    }

    pretrained: str | None = None
    """A Hugging Face name or folder. It sets the sizes, and a new run starts from its weights."""
    family: str = "llama"
    """The `model_type` in `transformers`. It follows the model's `type`, or `pretrained`."""
    vocab_size: PositiveInt = 256
    """Token ids run from 0 to one below this."""
    hidden_size: PositiveInt = 128
    """The width of the residual stream."""
    intermediate_size: PositiveInt | None = None
    """The width of the feed-forward layers; by default 8/3 of `hidden_size`, rounded up."""
    num_hidden_layers: PositiveInt = 4
    """The number of layers."""
    num_attention_heads: PositiveInt = 4
    """Query heads."""
    num_key_value_heads: PositiveInt | None = None
    """Key and value heads, for grouped-query attention; by default one for each query head."""
    head_dim: PositiveInt | None = None
    """The width of a head; by default `hidden_size` over the query heads."""
    max_position_embeddings: PositiveInt = 2048
    """The length that the model is meant for. `generate` looks no further back."""
    rms_norm_eps: PositiveFloat = 1e-5
    """Added to the mean square in each norm."""
    hidden_act: ActivationName = "silu"
    """The activation of the feed-forward layers."""
    rope_theta: PositiveFloat = 10000.0
    """The base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Stretches the rotary positions."""
    tie_word_embeddings: bool = False
    """Use the embedding as the output head too."""
    attention_bias: bool = False
    """Give the attention projections biases."""
    mlp_bias: bool = False
    """Give the feed-forward projections biases."""
    attention_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Drops attention weights in training. Memory is then quadratic in the length."""
    sliding_window: PositiveInt | None = None
    """In a sliding layer, a token sees this many: itself and those just before it."""
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    """Which layers slide. By default all do, but for those that the next two fields name."""
    max_window_layers: NonNegativeInt = 0
    """This many layers at the start do not slide."""
    sliding_window_pattern: PositiveInt | None = None
    """The last of every so many layers does not slide."""
    rope_local_base_freq: PositiveFloat | None = None
    """`rope_theta` for the sliding layers."""
    rope_local_scaling: RopeScaling | None = None
    """`rope_scaling` for the sliding layers."""
    query_pre_attn_scalar: PositiveInt | None = None
    """Attention's scores are divided by the square root of this; by default, of `head_dim`."""
    final_logit_softcapping: PositiveFloat | None = None
    """The logits are bent to lie within this of zero."""
    num_experts: NonNegativeInt = 0
    """The experts in a layer."""
    num_experts_per_tok: PositiveInt = 2
    """How many of them each token takes."""
    moe_intermediate_size: PositiveInt | None = None
    """The width of an expert; by default `intermediate_size`."""
    norm_topk_prob: bool = True
    """Scale each token's gates to add up to 1."""
    decoder_sparse_step: PositiveInt = 1
    """Only the last of every so many layers has experts."""
    mlp_only_layers: tuple[int, ...] = ()
    """Further layers that have no experts, counted from 0."""
    router_aux_loss_coef: NonNegativeFloat = 0.0
    """The weight of the balancing loss."""
    router_aux_loss_per_layer: bool = False
    """Balance each layer on its own, and not the layers' mean, as `transformers` does."""
    router_jitter_noise: float = Field(default=0.0, ge=0, lt=1)
    """In training, the input of an expert layer is multiplied by 1 plus or minus up to this."""
    initializer_range: PositiveFloat = 0.02
    """The standard deviation of new weights."""
    num_labels: PositiveInt = 2
    """Classes, for sequence classification."""
    pad_token_id: int | None = None
    """Its embedding is not trained as an input. Classification reads the last other token."""
    lora_rank: NonNegativeInt = 0
    """Above 0, freeze the decoder and train adapters of this rank."""
    lora_alpha: PositiveFloat | None = None
    """Adapters are scaled by this over the rank; by default, by 1."""
    lora_targets: Annotated[tuple[str, ...], BeforeValidator(split_targets)] = Field(
        default=("*",), min_length=1
    )
    """The projections of a layer that get adapters: names or patterns, as in `q_proj,v_proj`."""
    quantization: Annotated[Literal["8bit", "nf4"] | None, Switchable] = None
    """Store the frozen projections in fewer bits. Needs `lora_rank`."""
    sparse_format: Annotated[Literal["bcoo", "bcsr", "coo", "csr"] | None, Switchable] = None
    """Prune the frozen projections and store them in this format. Needs `lora_rank`."""
    sparse_density: float = Field(default=0.25, gt=0, le=1)
    """The share of each pruned projection that is kept: its largest weights."""

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, given: Any) -> Any:
        """Add the fields that the pretrained model sets, or else the family's defaults."""
        if not isinstance(given, Mapping):
            return given
        given = {FIELD_NAMES.get(key, key): value for key, value in given.items()}
        if cls.registered_as != "llama":
            given.setdefault("family", cls.registered_as)
        if isinstance(name := given.get("pretrained"), str):
            return _over_pretrained(given, name)
        if (family := given.get("family", "llama")) not in FAMILIES:
            raise ConfigError(f"'{family}' is not a family. {did_you_mean(str(family), FAMILIES)}")
        return {**FAMILIES[family].defaults, **given}

    @model_validator(mode="after")
    def _check(self) -> Self:
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ConfigError(
                f"num_attention_heads={heads} does not divide hidden_size={self.hidden_size}. "
                "Change either, or set head_dim."
            )
        if heads % self.key_heads:
            raise ConfigError(
                f"num_key_value_heads={self.key_heads} must divide num_attention_heads={heads}."
            )
        if self.head_size % 2:
            raise ConfigError(f"head_dim must be even, for rotary pairs; it is {self.head_size}.")
        if self.quantization and self.sparse_format:
            raise ConfigError("Set quantization or sparse_format, not both.")
        if (self.quantization or self.sparse_format) and not self.lora_rank:
            raise ConfigError(
                "quantization and sparse_format store frozen weights, so nothing would be left "
                "to train. Set lora_rank too, for example to 8."
            )
        self._check_family()
        self._check_layers()
        return self

    def _check_family(self) -> None:
        """A model must have a `config.json` that says the same."""
        own = {*self.traits.keys, *["router_aux_loss_per_layer"] * bool(self.num_experts)}
        for name in sorted(_OF_SOME_FAMILIES - own):
            if getattr(self, name) != DecoderConfig.model_fields[name].default:
                key = "num_experts" if name.startswith("router_aux") else name
                others = ", ".join(kind for kind, each in FAMILIES.items() if key in each.keys)
                raise ConfigError(f"A {self.family} has no {name}. These types have it: {others}.")

    def _check_layers(self) -> None:
        depth, types = self.num_hidden_layers, self.layer_types
        if types is not None and len(types) != depth:
            raise ConfigError(f"layer_types has {len(types)} entries, for {depth} layers.")
        if self.sliding_window is None and (SLIDING in (types or ()) or self.rope_local_base_freq):
            raise ConfigError("The model has sliding layers, so it needs a sliding_window.")
        needs_experts = self.family == "mixtral" or any(self.sparse_layers)
        if needs_experts and self.num_experts_per_tok > self.num_experts:
            raise ConfigError(
                f"num_experts_per_tok={self.num_experts_per_tok} is more than "
                f"num_experts={self.num_experts}."
            )
        if any(self.sparse_layers) and (self.quantization or self.sparse_format):
            raise ConfigError(
                "quantization and sparse_format are not implemented for experts, which hold most "
                "of this model's weights. Shard them with model_parallel.expert and fsdp."
            )

    @property
    def traits(self) -> Family:
        """What sets its family apart."""
        return FAMILIES[self.family]

    @property
    def key_heads(self) -> int:
        """`num_key_value_heads`, or its default."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """`head_dim`, or its default."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def mlp_size(self) -> int:
        """`intermediate_size`, or its default."""
        return self.intermediate_size or -(-self.hidden_size // 24) * 64

    @property
    def expert_size(self) -> int:
        """`moe_intermediate_size`, or its default."""
        return self.moe_intermediate_size or self.mlp_size

    @property
    def sliding_layers(self) -> tuple[bool, ...]:
        """For each layer, whether it has the sliding window."""
        if self.layer_types is not None:
            return tuple(kind == SLIDING for kind in self.layer_types)
        pattern = self.sliding_window_pattern
        return tuple(
            self.sliding_window is not None
            and number >= self.max_window_layers
            and (pattern is None or (number + 1) % pattern > 0)
            for number in range(self.num_hidden_layers)
        )

    @property
    def sparse_layers(self) -> tuple[bool, ...]:
        """For each layer, whether it has experts."""
        return tuple(
            self.num_experts > 0
            and (number + 1) % self.decoder_sparse_step == 0
            and number not in self.mlp_only_layers
            for number in range(self.num_hidden_layers)
        )

    @property
    def stacks_layers(self) -> bool:
        """Whether `scan_layers` applies. Layers with and without experts cannot be stacked."""
        return self.scan_layers and len(set(self.sparse_layers)) == 1

    def to_hf(self) -> dict[str, Any]:
        """The `config.json` of the same decoder in `transformers`."""
        fields = {name: getattr(self, name) for name in ("family", *self.traits.keys)}
        fields |= {
            name: each.to_hf() for name, each in fields.items() if isinstance(each, RopeScaling)
        }
        fields |= {
            "intermediate_size": self.mlp_size,
            "moe_intermediate_size": self.expert_size,
            "num_key_value_heads": self.key_heads,
            "head_dim": self.head_size,
            "query_pre_attn_scalar": self.query_pre_attn_scalar or self.head_size,
        }
        if len(set(self.sliding_layers)) > 1 or self.layer_types:
            fields["layer_types"] = [SLIDING if each else FULL for each in self.sliding_layers]
        return hf_config.fields_to_hf(fields, self.traits)


def _over_pretrained(given: dict[str, Any], name: str) -> dict[str, Any]:
    stored = hf_config.pretrained_fields(name)
    for field in _FIXED_BY_WEIGHTS:
        ours, theirs = (_comparable(each.get(field)) for each in (given, stored))
        if field in given and field in stored and ours != theirs:
            # A run that began without the model's own head can thus go on without it.
            if field == "tie_word_embeddings" and ours and hub.read_config(name).get(field):
                continue
            raise ConfigError(
                f"{'type' if field == 'family' else field}={given[field]} contradicts the "
                f"pretrained model '{name}', which has {stored[field]}. Remove one of the two."
            )
    if given.keys() & {"max_window_layers", "sliding_window_pattern"}:
        stored.pop("layer_types", None)
    if given.get("sliding_window") and not stored.get("sliding_window"):
        # These would keep a new window from every layer.
        stored = {k: v for k, v in stored.items() if k not in ("layer_types", "max_window_layers")}
    return {**stored, **given}


def _comparable(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
