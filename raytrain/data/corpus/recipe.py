"""Decides whether a corpus holds documents, pairs or conversations, and in which fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from loguru import logger

from raytrain.data.chat import conversation
from raytrain.data.corpus.reader import Piece, format_of, read_records
from raytrain.data.corpus.record import ReadOptions
from raytrain.data.files import DataFile, Path
from raytrain.errors import ConfigError

DOCUMENTS, PAIRS, CHAT = "documents", "pairs", "conversations"


@dataclass(frozen=True)
class Recipe:
    """What a corpus's records hold, and in which fields."""

    kind: str = DOCUMENTS
    fields: tuple[str, ...] = ("text",)
    chat_template: str | None = None
    """The user's, in place of the tokenizer's."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


def choose_recipe(
    files: Sequence[DataFile],
    options: ReadOptions,
    *,
    text_field: str | None = None,
    prompt_field: str | None = None,
    completion_field: str | None = None,
    messages_field: str | None = None,
    chat_template: Path | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    pack: bool = False,
    text_files: bool = True,
) -> Recipe:
    """The recipe that the named fields ask for or, with none named, the first record suggests."""
    names_pair = bool(prompt_field or completion_field)
    is_chat = bool(messages_field or chat_template or chat_template_kwargs)
    if (text_field and (names_pair or is_chat or pack)) or (names_pair and messages_field):
        raise ConfigError(
            "text_field reads documents, prompt_field and completion_field read pairs, and "
            "messages_field and chat_template read conversations; pack is not for documents. Set "
            "one kind."
        )
    if text_field:
        return Recipe(DOCUMENTS, (text_field,))
    if not isinstance(chat_template_kwargs or {}, Mapping):
        raise ConfigError(f"chat_template_kwargs must be a dict, not {chat_template_kwargs!r:.60}.")
    first = {} if messages_field else _first_record(files, options, text_files)
    pair = (prompt_field or "prompt", completion_field or "completion")
    usual = next((name for name in conversation.FIELDS if name in first), None)
    is_pair = names_pair or first.keys() >= set(pair)
    if is_chat and not names_pair and (usual or not is_pair):
        fields: tuple[str, ...] = (messages_field or usual or "messages",)
    elif is_pair and (is_chat or isinstance(first.get(pair[0]), list)):
        fields = pair
    elif is_pair:
        return Recipe(PAIRS, pair)
    elif usual and (pack or "text" not in first):
        fields = (usual,)
    # Half a pair and no text is a pair with a field missing, and is reported as that.
    elif pack or ("text" not in first and first.keys() & set(pair)):
        return Recipe(PAIRS, pair)
    else:
        if usual:
            logger.warning(
                f"The records have both 'text' and '{usual}'. All of 'text' is trained on. For "
                "the assistant's turns, set messages_field; to keep this, set text_field."
            )
        return Recipe()
    from raytrain.data.chat.template import template_text

    template = template_text(chat_template) if chat_template else None
    return Recipe(CHAT, fields, template, dict(chat_template_kwargs or {}))


def _first_record(
    files: Sequence[DataFile], options: ReadOptions, text_files: bool
) -> dict[str, Any]:
    """The first record of the corpus. It is empty if the corpus begins with a text file."""
    for file in files:
        if (format := format_of(file, options)) == "text" and text_files and file.size:
            break
        for _, record in read_records(Piece(file), format, options):
            return record
    return {}
