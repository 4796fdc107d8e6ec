"""Renders a conversation with a Hugging Face chat template, in Jinja's sandbox."""

import datetime
import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from raytrain.data.chat.conversation import Message
from raytrain.errors import ConfigError, RaytrainError
from raytrain.storage.location import Location

TODAY = datetime.datetime(2024, 7, 26)
"""The date that a template is told, so that the tokens are the same on every day. It is the one
that Llama 3's templates use when they are told none."""
OPEN, CLOSE = "\ufdd0raytrain<", ">raytrain\ufdd1"
"""With `mark=True`, these enclose each `{% generation %}` block."""
_MARK = "raytrain_marks_generation"


class _Generation(jinja2.ext.Extension):
    """The tag with which a template says what the assistant wrote."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_enclose", [jinja2.nodes.ContextReference()])
        return jinja2.nodes.CallBlock(call, [], [], body, lineno=line)

    def _enclose(self, context: Mapping[str, Any], caller: Callable[[], str]) -> str:
        return f"{OPEN}{caller()}{CLOSE}" if context[_MARK] else caller()


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter as `transformers` has it. Jinja's own sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=TODAY.strftime)
    return environment


def template_text(given: str | os.PathLike[str]) -> str:
    """The template that a user gave: its own text, or the path or URL of a file."""
    if isinstance(given, str) and re.search(r"\{[{%]", given):
        return given
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(f"chat_template must be a Jinja template or a path, not {given!r:.60}.")
    try:
        return Location(given).read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    except (FileNotFoundError, UnicodeError, RaytrainError) as error:
        raise ConfigError(
            f"chat_template is neither a Jinja template nor a UTF-8 file with one ({error})."
        ) from None


class ChatTemplate:
    """A compiled template. `variables`, such as `bos_token`, are given to every rendering."""

    def __init__(self, text: str, variables: Mapping[str, Any]) -> None:
        try:
            tree = _environment().parse(text)
            self._template = _environment().from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template is not valid Jinja: {error.message} (line {error.lineno})."
            ) from None
        self._variables = {"tools": None, "documents": None, **variables}
        self.marks_generation = tree.find(jinja2.nodes.ExtensionAttribute) is not None

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        *,
        prompt: bool = False,
        mark: bool = False,
    ) -> str:
        """The conversation as text.

        With `prompt`, it ends where the assistant would begin. With `mark`, each `{% generation %}`
        block is enclosed in `OPEN` and `CLOSE`.
        """
        given = {"messages": messages, "add_generation_prompt": prompt, _MARK: mark}
        try:
            return self._template.render({**self._variables, **variables, **given})
        except Exception as error:  # A template is a program, and may raise anything.
            kind = "" if type(error) is jinja2.TemplateError else f"{type(error).__name__}: "
            raise ConfigError(f"the chat template refuses it ({kind}{error}).") from None
