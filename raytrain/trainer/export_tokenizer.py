"""Gives an exported model the tokenizer and the chat template that it was trained with."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from raytrain.data.chat.template import template_text
from raytrain.data.token_shards.folder import read_manifest, tokenizer_of
from raytrain.data.tokenizer_files import TEMPLATE
from raytrain.errors import RaytrainError
from raytrain.models import hf_export
from raytrain.storage.location import Location

_TEXT_SOURCES = ("TextSource", "RecordSource", "JsonLinesSource")


def export_tokenizer(model: Any, data: Mapping[str, Any], folder: Path) -> None:
    """That of the training text, else that of the pretrained model. `data` is a saved config."""
    sources = list(_sources(data))
    used = set().union(*map(_tokenizers, sources))
    name = used.pop() if len(used) == 1 else model.config.pretrained or ""
    try:
        if name is None:
            hf_export.save_byte_tokenizer(folder)
        elif not name or not hf_export.save_tokenizer(name, folder):
            logger.warning("No tokenizer is known for this run. Copy yours into the folder.")
    except RaytrainError as error:
        logger.warning(f"The tokenizer is left out: {error}")
    if template := next(filter(None, (source.get("chat_template") for source in sources)), None):
        try:
            (folder / TEMPLATE).write_text(template_text(template), "utf-8")
        except RaytrainError:  # Its file is gone, or its text was too long to be stored.
            logger.warning(f"The run's own chat template is left out. Save it as {TEMPLATE}.")


def _sources(value: Any) -> Iterator[Mapping[str, Any]]:
    """The sources of text and tokens anywhere in a saved config."""
    if isinstance(value, Mapping):
        is_ours = str(value.get("_target_")).endswith((*_TEXT_SOURCES, "TokenSource"))
        if is_ours or isinstance(value.get("tokenizer"), str):
            yield value
            return
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _sources(each)


def _tokenizers(source: Mapping[str, Any]) -> set[str | None]:
    """The source's, if it is known. None stands for bytes."""
    target, paths = str(source.get("_target_")), source.get("paths")
    first = next(iter(paths), None) if isinstance(paths, list) else paths
    if target.endswith("TokenSource") and isinstance(first, str):
        with contextlib.suppress(RaytrainError):  # Other tools' shards, or a folder that is gone.
            folder = Location(first, source.get("storage_options"))
            return {tokenizer_of(folder, read_manifest(folder)).name}
    is_known = target.endswith(_TEXT_SOURCES) or source.get("tokenizer")
    return {source.get("tokenizer")} if is_known else set()
