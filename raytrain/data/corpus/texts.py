"""From records to the texts that are tokenized: documents, pairs and rendered conversations."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from loguru import logger

from raytrain.data.chat import conversation
from raytrain.data.corpus.opening import open_text
from raytrain.data.corpus.reader import Piece, format_of, read_records
from raytrain.data.corpus.record import Place, ReadOptions
from raytrain.data.files import DataFile, Path
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import ConfigError, did_you_mean

DOCUMENTS, PAIRS, CHAT = "documents", "pairs", "conversations"
LACKING_CALLS, ODD_ROLES = "lacking_tool_calls", "unknown_roles"

_CHUNK = 1 << 16
_WORD_END = re.compile(r"(?s).*\w(?=\s)")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Text(NamedTuple):
    """A document, pair or conversation. A text file comes in several chunks."""

    text: str
    predicted: Sequence[tuple[int, int]] = ()
    """Of a pair or a conversation, the spans of characters to predict."""
    is_first: bool = True
    is_last: bool = True
    oddities: Sequence[str] = ()
    """Names under which it is counted, so that the user hears of it."""
    is_held_out: bool = False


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
    """By the fields that are named, or else by the first record."""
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
    for file in files:
        if (format := format_of(file, options)) == "text" and text_files and file.size:
            break
        for _, record in read_records(Piece(file), format, options):
            return record
    return {}


class TextReader:
    """Reads the pieces of a corpus as texts. Without `text_files`, every file holds records."""

    def __init__(
        self, recipe: Recipe, options: ReadOptions, tokenizer: Tokenizer, *, text_files: bool = True
    ) -> None:
        self._recipe, self._options, self._tokenizer = recipe, options, tokenizer
        self._text_files = text_files and recipe.kind == DOCUMENTS

    def read(self, piece: Piece) -> Iterator[Text]:
        format = format_of(piece.file, self._options)
        if format == "text" and self._text_files:
            with open_text(piece.file, self._options.encoding) as file:
                yield from _chunks(file)
            return
        kind, fields = self._recipe.kind, self._recipe.fields
        columns = fields + conversation.OTHER_FIELDS * (kind == CHAT)
        for place, record in read_records(piece, format, self._options, columns):
            if kind == DOCUMENTS:
                yield Text(_string(record, fields[0], place))
            elif kind == PAIRS:
                prompt, completion = (_string(record, name, place) for name in fields)
                yield Text(prompt + completion, [(len(prompt), len(prompt) + len(completion))])
            else:
                yield self._chat(record, place)

    def check(self) -> None:
        """Raise now what the first conversation would raise of the template itself."""
        if self._recipe.kind == CHAT:
            _ = self._finders

    def _chat(self, record: Mapping[str, Any], place: Place) -> Text:
        finders = self._finders
        for name in self._recipe.fields:
            _require(record, name, place)
        try:
            chat = conversation.read_conversation(record, self._recipe.fields)
            if not chat.messages:
                return Text("")
            name = "tool_use" if chat.variables.get("tools") else "default"
            text, spans = finders.get(name, finders["default"]).render(chat)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from None
        said = "".join(text[start:end] for start, end in spans)
        found = {
            LACKING_CALLS: any(name not in said for name in conversation.called_tools(chat)),
            ODD_ROLES: any(message["role"] not in conversation.ROLES for message in chat.messages),
        }
        return Text(_encodable(text), spans, oddities=[name for name in found if found[name]])

    @functools.cached_property
    def _finders(self) -> dict[str, Any]:
        from raytrain.data.chat.template import ChatTemplate
        from raytrain.data.chat.turns import TurnFinder

        given = self._recipe.chat_template
        templates = {"default": given} if given else self._tokenizer.chat_templates()
        if "default" not in templates:
            raise ConfigError(
                f"The records are conversations, and the tokenizer ({self._tokenizer}) has no chat "
                "template. Use the tokenizer of a chat model, or give a chat_template."
            )
        variables = {**self._tokenizer.special_tokens(), **self._recipe.chat_template_kwargs}
        used = {name: templates[name] for name in ("default", "tool_use") if name in templates}
        return {name: TurnFinder(ChatTemplate(text, variables)) for name, text in used.items()}


def _require(record: Mapping[str, Any], name: str, place: Place) -> Any:
    if name not in record:
        raise ConfigError(
            f"{place}, has no field '{name}'. {did_you_mean(name, record)} Name the fields with "
            "text_field, with messages_field, or with prompt_field and completion_field."
        )
    return record[name]


def _string(record: Mapping[str, Any], name: str, place: Place) -> str:
    if isinstance(text := _require(record, name, place), bytes):  # Some writers' Parquet strings.
        try:
            return text.decode()
        except UnicodeError:
            raise ConfigError(f"{place}: '{name}' holds bytes that are not UTF-8.") from None
    if not isinstance(text, str):
        shown = json.dumps(text, default=str)
        raise ConfigError(f"{place}: '{name}' must be a string, not {shown:.40}.")
    return _encodable(text)


def _encodable(text: str) -> str:
    """Scraped JSON often has half of an escaped emoji, which has no UTF-8 form."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeError:
            return _SURROGATE.sub("\ufffd", text)
    return text


def _chunks(file: IO[str]) -> Iterator[Text]:
    """The text in chunks that end with a word, so that they tokenize in parallel."""
    text, is_first = file.read(_CHUNK), True
    while more := file.read(_CHUNK):
        word = _WORD_END.match(text)
        cut = word.end() if word else len(text)
        yield Text(text[:cut], is_first=is_first, is_last=False)
        text, is_first = text[cut:] + more, False
    yield Text(text, is_first=is_first)
