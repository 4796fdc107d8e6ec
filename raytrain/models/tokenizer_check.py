"""Checks that the data is tokenized as the pretrained model expects."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from raytrain.config.core.lazy import Lazy
from raytrain.data.loading.grain_slices import wrapped_sources
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import ConfigError
from raytrain.models import hub

_MOST_FOR_BYTES = 1024
"""A model with a larger vocabulary is taken not to be one of bytes."""


def pretrained_names(loaders: Iterable[Any]) -> list[str]:
    """The Hugging Face models among entries of `checkpoint.init`."""
    from raytrain.models.hf_import import hf_weights

    lazy = (each for each in loaders if isinstance(each, Lazy) and each.resolve() is hf_weights)
    return list(dict.fromkeys(str(each.kwargs["name"]) for each in lazy))


def tokenizer_of(model: str) -> Tokenizer | None:
    """None if the model comes without one that can be loaded."""
    with contextlib.suppress(ConfigError):
        if (tokenizer := Tokenizer(model)).vocab_size:
            return tokenizer
    return None


def tokenizers_in(source: Any) -> list[Tokenizer]:
    """That of a built-in source, or those of the ones that a Grain data set wraps."""
    found = (getattr(each, "tokenizer", None) for each in (source, *wrapped_sources(source)))
    return [each for each in found if isinstance(each, Tokenizer)]


def find_mismatch(models: list[str], sources: Mapping[str, Any]) -> str | None:
    """Why a source's ids mean something else to the models. It need suit only one of them."""
    used = [(name, each) for name, source in sources.items() for each in tokenizers_in(source)]
    if not used:
        return None
    sizes = {model: hub.read_config(model).get("vocab_size") for model in models}
    own = {model: tokenizer_of(model) for model in models if sizes[model]}
    for name, tokenizer in used:
        if own and not any(_suits(tokenizer, own[model], sizes[model]) for model in own):
            model, field = next(iter(own)), re.sub(r"\.source( '.*)?$", "", name)
            advice = f"Tokenize it with '{model}'" if own[model] else "Use the model's tokenizer"
            return (
                f"{name} is tokenized with {tokenizer}, but the pretrained model '{model}' was "
                f"trained with another tokenizer, so it would read other text. {advice}. To change "
                f"a model's tokenizer on purpose, set {field}.check_tokenizer=false."
            )
    return None


def _suits(used: Tokenizer, own: Tokenizer | None, vocab_size: Any) -> bool:
    if own is None:
        return used.name is not None or vocab_size <= _MOST_FOR_BYTES
    try:
        return used.agrees_with(own)
    except ConfigError:  # Shards may name a tokenizer that cannot be had here.
        return True
