"""From records to the texts that are tokenized: documents, pairs and rendered conversations."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from raytrain.data.chat import conversation
from raytrain.data.corpus.opening import open_text
from raytrain.data.corpus.reader import Piece, format_of, read_records
from raytrain.data.corpus.recipe import CHAT, DOCUMENTS, PAIRS, Recipe
from raytrain.data.corpus.record import Place, ReadOptions
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import ConfigError, did_you_mean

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
    """What is unusual about it, such as `ODD_ROLES`. Each is counted, and reported to the user."""
    is_held_out: bool = False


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
        """Raise now if the chat template is missing or does not compile."""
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
    """The text with lone surrogates replaced. Scraped JSON often has half an escaped emoji."""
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
