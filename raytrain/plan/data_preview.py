"""What `raytrain data` finds: each source's counts, and some examples as the loss sees them."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from raytrain.config.data import DataConfig
from raytrain.config.root import Config, data_sections
from raytrain.data.base import is_endless, reads_batches, spread
from raytrain.data.chat.turns import common_start
from raytrain.data.length import in_steps
from raytrain.data.loader import open_source
from raytrain.data.loading import collate
from raytrain.data.loading.order import Shuffle
from raytrain.data.mixture import Part, parts_of
from raytrain.data.record_source import RecordSource
from raytrain.data.stream import Stream
from raytrain.data.text import TokenizedSource
from raytrain.data.tokenizer import Tokenizer
from raytrain.data.validation_loader import first_examples
from raytrain.errors import ConfigError
from raytrain.models import tokenizer_check

_SAMPLED, _CACHED_TOKENS, _TOKENS_AT_ONCE = 256, 1 << 27, 1 << 20
"""Shares come from a sample of examples, or from all of a cached source up to so many tokens."""
_MOST_IDS = 1 << 24
_TRAIN = "dataloader_train"


def preview(config: Config, examples: int) -> dict[str, Any]:
    if config.dataloader_train is None:
        raise ConfigError("The job has no dataloader_train, so there is no data to show.")
    config = in_steps(config)
    models = tokenizer_check.pretrained_names(config.checkpoint.init.values())
    if config.model and isinstance(name := config.model.kwargs.get("pretrained"), str):
        models.append(name)
    sources, checked = [], {}
    for field, data in data_sections(config).items():
        for part in parts_of(open_source(data, field)):
            name = f"{field}.source" + f" '{part.name}'" * bool(part.name)
            shown = examples if field == _TRAIN else 0
            sources.append({"name": name, **_describe(config, data, part, models, shown)})
            if field == _TRAIN:
                sources[-1] |= _epochs(config, sources[-1]["examples"], part.share)
            if data.check_tokenizer:
                checked[name] = part.source
    problems = [tokenizer_check.find_mismatch(models, checked), *map(_impossible_ids, sources)]
    return {
        "max_iter": config.trainer.max_iter,
        "batch_size": config.batch_size,
        "sources": sources,
        "problems": list(filter(None, problems)),
    }


def _impossible_ids(source: Mapping[str, Any]) -> str | None:
    low, high = source.get("id_range", (0, 0))
    if low >= 0 and high < (source.get("vocab_size") or _MOST_IDS):
        return None
    return (
        f"{source['name']} has the id {low if low < 0 else high}, which its tokenizer does not. "
        "Check dtype and tokenizer."
    )


def _epochs(config: Config, size: int | None, share: float) -> dict[str, float | None]:
    steps = size / (config.batch_size * share) if size and share else None
    epochs = config.trainer.max_iter / steps if steps and config.trainer.max_iter else None
    return {"share": share, "steps_per_epoch": steps, "epochs": epochs}


def _describe(
    config: Config, data: DataConfig, part: Part, models: list[str], count: int
) -> dict[str, Any]:
    source, seed = part.source, config.trainer.seed
    size = None if isinstance(source, Stream) or is_endless(source) else len(source)
    if size is None:
        shown = first_examples(source, max(count, 1), seed)
    else:
        order = np.arange(min(max(count, 1), size))
        order = order if data.shuffle is False else Shuffle(size, seed)(order)
        shown = collate.read(source, order, "the source")
    leaves = jax.tree.leaves_with_path(shown)
    fields = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}
    note = getattr(source, "describe_counts", lambda: None)()
    found = {
        "examples": size,
        "fields": {name: f"{x.dtype}{list(x.shape[1:])}" for name, x in fields.items()},
        "notes": [note] if note else [],
    }
    rows = range(min(count, len(leaves[0][1])))
    if not isinstance(shown, Mapping) or np.ndim(shown.get("tokens", 0)) != 2:
        return found | {"shown": [{name: _brief(x[n]) for name, x in fields.items()} for n in rows]}
    tokenizer = _tokenizer(source, models)
    real = _real_tokens(source, shown, None if size is None else order)
    marks = np.where(real, np.where(_predicted(shown), "predicted", "given"), "padding")
    segments = shown.get("segment_ids", np.ones(real.shape, int))
    return {
        **found,
        "tokenizer": tokenizer and str(tokenizer),
        "vocab_size": tokenizer and tokenizer.vocab_size,
        **_count_tokens(source, size, real.shape[1], seed),
        "shown": [_spans(shown["tokens"][n], marks[n], segments[n], tokenizer) for n in rows],
    }


def _tokenizer(source: Any, models: list[str]) -> Tokenizer | None:
    for tokenizer in tokenizer_check.tokenizers_in(source):
        with contextlib.suppress(ConfigError):  # Shards may name one that cannot be had.
            return tokenizer if tokenizer.vocab_size else None
    return next(filter(None, map(tokenizer_check.tokenizer_of, models)), None)


def _predicted(batch: Mapping[str, np.ndarray]) -> np.ndarray:
    """By the rule of `causal_lm_loss`."""
    predicted = np.asarray(batch.get("loss_mask", np.ones(batch["tokens"].shape))) > 0
    predicted[:, 0] = False
    if (segments := batch.get("segment_ids")) is not None:
        predicted[:, 1:] &= segments[:, 1:] == segments[:, :-1]
    return predicted


def _real_tokens(source: Any, batch: Mapping[str, np.ndarray], indices: Any) -> np.ndarray:
    """Of a user's source, padding is what follows the last token to predict."""
    places = np.arange(batch["tokens"].shape[1])
    if isinstance(source, RecordSource) and reads_batches(source):
        return places < source.unpadded_lengths(indices)[:, None]
    if reads_batches(source) and hasattr(source, "tokenizer"):
        return np.ones(batch["tokens"].shape, bool)
    return places <= (_predicted(batch) * places).max(axis=1, keepdims=True)


def _count_tokens(source: Any, size: int | None, length: int, seed: int) -> dict[str, Any]:
    if size is None:
        batches: Any = [(first_examples(source, _SAMPLED, seed), None)]
    else:
        is_cheap = isinstance(source, TokenizedSource) and size * length <= _CACHED_TOKENS
        chosen = spread(size, size if is_cheap else _SAMPLED)
        groups = np.array_split(
            chosen, min(len(chosen), len(chosen) * length // _TOKENS_AT_ONCE + 1)
        )
        batches = ((collate.read(source, each, "the source"), each) for each in groups)
    rows = real = predicted = 0
    extremes = []
    for batch, indices in batches:
        rows += len(batch["tokens"])
        extremes += [int(batch["tokens"].min()), int(batch["tokens"].max())]
        real += int(_real_tokens(source, batch, indices).sum())
        predicted += int(_predicted(batch).sum())
    return {
        "tokens": size and round(real * size / rows),
        "padding_share": 1 - real / (rows * length),
        "predicted_share": predicted / (rows * length),
        "counted_examples": rows,
        "id_range": [min(extremes), max(extremes)],
    }


def _spans(
    tokens: np.ndarray, marks: np.ndarray, segments: np.ndarray, tokenizer: Tokenizer | None
) -> list[dict[str, Any]]:
    """The example in runs of tokens that are alike, with their text."""
    ids = tokens[marks != "padding"]
    if tokenizer and len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
        tokenizer = None
    whole = tokenizer.decode(ids, special=True) if tokenizer else ""
    spans, start, spelled = [], 0, 0
    for (mark, segment), run in itertools.groupby(zip(marks, segments.tolist(), strict=True)):
        end, text = start + len(list(run)), ""
        if mark != "padding" and tokenizer:
            # A token's text depends on those before it, so each run is what it adds to them.
            upto = len(common_start(tokenizer.decode(ids[:end], special=True), whole))
            text, spelled = whole[spelled:upto], max(upto, spelled)
        elif mark != "padding":
            text = " " * bool(start) + " ".join(map(str, ids[start:end]))
        spans.append({"kind": str(mark), "segment": segment, "tokens": end - start, "text": text})
        start = end
    return spans


def _brief(value: np.ndarray) -> str:
    return " ".join(np.array2string(np.asarray(value), threshold=8, edgeitems=2).split())[:200]
