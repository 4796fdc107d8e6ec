"""The files that a server needs beside a decoder's weights: its configs and its tokenizer.

They are the pretrained model's own, but for what training has changed.
"""

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Any

from raytrain.data.text_format import TextFormat
from raytrain.data.tokenizer_files import MAIN, NAMES, SETTINGS, TEMPLATE, TOOL_TEMPLATE
from raytrain.errors import RaytrainError
from raytrain.models import hub
from raytrain.models.decoder import hf_config
from raytrain.models.decoder.config import DecoderConfig
from raytrain.models.decoder.models import Decoder, DecoderForSequenceClassification
from raytrain.models.tokenizer_check import tokenizer_of

Json = dict[str, Any]

CONFIG, GENERATION = "config.json", "generation_config.json"
_TOKENIZER_FILES = (*NAMES, "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_LICENCES = ("LICENSE", "LICENSE.txt", "NOTICE")
_BYTE_TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "model": {
        "type": "BPE",
        "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)},
        "merges": [],
        "byte_fallback": True,
    },
    "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
}


@dataclasses.dataclass
class ServingFiles:
    """The files' contents by name, and a warning for each thing that they lack."""

    contents: dict[str, bytes] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def attempt(self, what: str, find: Callable[[], Any]) -> Any:
        """The result of `find`, or None and a warning."""
        try:
            return find()
        except RaytrainError as error:
            self.warnings.append(f"{what} is left out: {error}")
            return None


def serving_files(model: Decoder, formats: Iterable[TextFormat]) -> ServingFiles:
    """For a decoder, real or abstract, that was trained on text in these formats."""
    files, base = ServingFiles(), model.config.pretrained
    config = {**_model_config(model), "architectures": [model.hf_architecture]}
    generation: Json = {}
    if base:
        generation = files.attempt(GENERATION, lambda: _generation_config(base)) or {}
        files.contents |= _read(base, _LICENCES)
    files.attempt("The tokenizer", lambda: _add_text(files, base, [*formats], config, generation))
    # Without these keys, transformers would take Llama 2's ids.
    ids = {key: config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if not base:
        config |= ids
    if model.hf_suffix == "ForCausalLM":
        known = {key: value for key, value in ids.items() if value is not None}
        files.contents[GENERATION] = as_json({**known, **generation})
    files.contents[CONFIG] = as_json(config)
    return files


def as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def byte_tokenizer_files() -> dict[str, bytes]:
    """The tokenizer whose ids are the bytes of UTF-8 text."""
    return _with_class({MAIN: json.dumps(_BYTE_TOKENIZER).encode()})


def _model_config(model: Decoder) -> Json:
    """The pretrained model's `config.json`, with the keys whose meaning the job has changed."""
    config = model.config
    ours, before = config.to_hf(), {}
    stored: Json = {}
    if config.pretrained:
        stored = hf_config.text_config(hub.read_config(config.pretrained))
        before = DecoderConfig(**hf_config.fields_from_hf(stored, config.pretrained)).to_hf()
    changed = {key for key in {*ours, *before} if before.get(key, ...) != ours.get(key, ...)}
    for together in (hf_config.ROPE_KEYS, hf_config.WINDOW_KEYS):
        changed |= set(together) if changed.intersection(together) else set()
    result = {key: value for key, value in stored.items() if key not in changed}
    result |= {key: value for key, value in ours.items() if key in changed}
    is_classifier = isinstance(model, DecoderForSequenceClassification)
    if is_classifier and len(result.get("id2label") or ()) != config.num_labels:
        result = {key: result[key] for key in result if key not in ("label2id", "num_labels")}
        result["id2label"] = {number: f"LABEL_{number}" for number in range(config.num_labels)}
    return result


def _generation_config(base: str) -> Json:
    path = hub.find_file(base, GENERATION, prefer_cache=True, must_know=True)
    return hub.read_json(path) if path else {}


def _read(model: str, names: Iterable[str]) -> dict[str, bytes]:
    found = {name: hub.find_file(model, name, prefer_cache=True) for name in names}
    return {name: path.read_bytes() for name, path in found.items() if path}


def _add_text(
    files: ServingFiles, base: str | None, formats: list[TextFormat], config: Json, generation: Json
) -> None:
    """Add the tokenizer of the training text, else the pretrained model's, and its end tokens."""
    if not all(each.tokenizer.agrees_with(formats[0].tokenizer) for each in formats):
        files.warnings.append(
            "The run's sources have different tokenizers, so it has none of theirs."
        )
        formats = []
    used = formats[0].tokenizer if formats else None
    own = tokenizer_of(base) if base else None
    contents = _read(base, _TOKENIZER_FILES) if base else {}
    if used and (not base or used.name != base):
        is_other = own is not None and not used.agrees_with(own)
        if is_other or not base:
            for stored in (config, generation):  # The pretrained model's ids mean something else.
                stored.update(dict.fromkeys(stored.keys() & {"bos_token_id", "eos_token_id"}))
            config["bos_token_id"] = next(iter(used.opening.tolist()), None)
        if is_other or not own or any(contents.get(n) != text for n, text in used.files().items()):
            contents = _with_class(used.files()) if used.name else byte_tokenizer_files()
        if own and not is_other and not used.chat_templates():
            contents = _with_template(contents, own.chat_templates().get("default"))
    for each in formats:
        contents = _with_template(contents, each.recipe.chat_template)
    if not contents:
        files.warnings.append("No tokenizer is known for this run. Copy yours into the folder.")
    files.contents |= _with_class(contents)
    _add_stops([token for each in formats for token in each.end_tokens()], config, generation)


def _with_class(contents: dict[str, bytes]) -> dict[str, bytes]:
    """Name a bare tokenizer's class, or `transformers` would wrap it in the family's own rules."""
    plain = {SETTINGS: as_json({"tokenizer_class": "PreTrainedTokenizerFast"})}
    return {**plain, **contents} if MAIN in contents else contents


def _with_template(contents: dict[str, bytes], template: str | None) -> dict[str, bytes]:
    """Put it in both places where servers look."""
    if not template or SETTINGS not in contents:
        return contents
    settings = {**json.loads(contents[SETTINGS]), "chat_template": template}
    kept = {name: content for name, content in contents.items() if name != TOOL_TEMPLATE}
    return {**kept, SETTINGS: as_json(settings), TEMPLATE: template.encode()}


def _add_stops(trained: list[int], config: Json, generation: Json) -> None:
    key = "eos_token_id"
    if generation.get(key) is None:
        generation.pop(key, None)  # It is then taken from the config.
    for stored in (generation,) if key in generation else (config,):
        known = stored.get(key)
        known = [] if known is None else known if isinstance(known, list) else [known]
        if stops := [token for token in dict.fromkeys(trained) if token not in known]:
            stored[key] = [*known, *stops] if known or stops[1:] else stops[0]
            generation.pop("_from_model_config", None)  # Or transformers may make it anew.
