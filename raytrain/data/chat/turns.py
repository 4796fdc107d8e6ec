"""Finds the assistant's turns in a rendered conversation.

A template may say where they are, with `{% generation %}` blocks. Most do not. Then a turn begins
where the prompt for it ends, and lasts through its end-of-turn token. Both are found by rendering
the conversation up to there, and never by searching for the turn's text, which a user may quote.
"""

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from typing import Any

from raytrain.data.chat.conversation import Conversation, Message, with_plain_content
from raytrain.data.chat.template import CLOSE, OPEN, ChatTemplate
from raytrain.errors import ConfigError

Spans = list[tuple[int, int]]

# What looks like a control token, such as <|im_end|>, <end_of_turn> or [/INST].
_CONTROL = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,30}\]")
_PROBE = "raytrain_probe"
_USER, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}
_FUNCTION = {"id": "a" * 9, "type": "function", "function": {"name": _PROBE, "arguments": {}}}
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_FUNCTION]}
_ADVICE = "Give a chat_template that puts {% generation %} blocks around the assistant's turns."


class TurnFinder:
    """Renders conversations with one template, and finds the assistant's turns in the text."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def render(self, conversation: Conversation) -> tuple[str, Spans]:
        """The text, and the spans of it to predict. A message with `weight` 0 has none."""
        messages, variables = conversation
        if any(isinstance(m.get("content"), list) for m in messages) and not self._takes_parts:
            messages = list(map(with_plain_content, messages))
        try:
            text = self._template.render(messages, variables)
        except ConfigError:  # A call of a tool may have no content, and many templates need some.
            messages = [{"content": "", **message} for message in messages]
            text = self._template.render(messages, variables)
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        wanted = [n for n in turns if messages[n].get("weight", 1)]
        if self._template.marks_generation:
            plain, spans = _unmark(self._template.render(messages, variables, mark=True))
            if plain == text and wanted == turns:
                return text, spans
            if plain == text and len(spans) == len(turns):
                return text, [span for n, span in zip(turns, spans, strict=True) if n in wanted]
        return text, [self._span(text, messages, n, variables) for n in wanted]

    def _span(
        self, text: str, messages: list[Message], turn: int, variables: Mapping[str, Any]
    ) -> tuple[int, int]:
        """The start and the end in `text` of the assistant's message number `turn`."""
        render = functools.partial(self._template.render, variables=variables)
        if turn:
            prompt = render(messages[:turn], prompt=True)
        else:  # Few templates can render a prompt with no message before it.
            prompt = common_start(render([_ANSWER]).partition(_PROBE)[0], text)
        start: int | None = len(prompt)
        if not text.startswith(prompt):
            start = _end_of_prompt(text, prompt, render(messages[:turn]))
        through = text if turn + 1 == len(messages) else render(messages[: turn + 1])
        if start is not None and start <= len(through) and text.startswith(through):
            endings = [m.end() for m in self._endings.finditer(text, start, len(through))]
            return start, endings[-1] if endings else len(through)
        # The template writes a last turn in another way, such as with its reasoning.
        if start is not None:
            quoted = len(self._endings.findall(str(messages[turn].get("content", ""))))
            for number, ending in enumerate(self._endings.finditer(text, start)):
                if number == quoted:
                    return start, ending.end()
            # Some templates end a turn only by opening the next.
            if following := self._openings.search(text, start):
                return start, following.start()
        raise ConfigError(f"it is unclear where the template puts message {turn + 1}. {_ADVICE}")

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether content may be a list of parts. Other templates fail, drop it or print it."""
        parts = [{"type": "text", "text": _PROBE}]
        with contextlib.suppress(ConfigError):
            text = self._template.render([{**m, "content": parts} for m in (_USER, _ANSWER)], {})
            return text.count(_PROBE) == 2 and str(parts) not in text
        return False

    @functools.cached_property
    def _endings(self) -> re.Pattern[str]:
        return _any_of(self.end_tokens)

    @functools.cached_property
    def end_tokens(self) -> list[str]:
        """The tokens with which the template ends an assistant's turn, learnt from samples."""
        if not (last := self._controls_after_probe([_USER, _ANSWER])):
            return []
        middle = self._controls_after_probe([_USER, _ANSWER, _USER])
        # The tokens that close a turn follow it wherever it stands. So does a prompt that a
        # template adds unasked, and then only the first token is sure.
        closing = max(n for n in range(len(last) + 1) if last[:n] == middle[:n])
        prompted, unprompted = (self._template.render([_USER], {}, prompt=p) for p in (True, False))
        if not closing or prompted == unprompted:
            closing = 1
        # A call may have an ending of its own, before whatever ends the whole text.
        after_call = self._controls_after_probe([_USER, _CALL])
        after_call = after_call[: max(len(after_call) - len(last[closing:]), 0)]
        return [last[closing - 1], *middle[closing - 1 : closing], *after_call[-1:]]

    @functools.cached_property
    def _openings(self) -> re.Pattern[str]:
        """The first token of a turn that follows the assistant's."""
        others = (_USER, {"role": "tool", "content": "?"})
        after = (self._controls_after_probe([_USER, _ANSWER, other]) for other in others)
        return _any_of([controls[0] for controls in after if controls])

    def _controls_after_probe(self, messages: list[Message]) -> list[str]:
        """The control tokens that the template writes after the sample answer in `messages`."""
        with contextlib.suppress(ConfigError):
            before, _, after = self._template.render(messages, {}).rpartition(_PROBE)
            return _CONTROL.findall(after) if before else []
        return []


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _end_of_prompt(text: str, prompt: str, earlier: str) -> int | None:
    """Where a prompt ends in a text whose earlier turns are written in another way.

    The control token that closes the prompt's last message has the same number in both.
    """
    closed = common_start(prompt, earlier)
    if not (controls := list(_CONTROL.finditer(closed))):
        return None
    anchor = controls[-1]
    places = [found.end() for found in re.finditer(re.escape(anchor[0]), text)]
    if (number := closed.count(anchor[0])) > len(places):
        return None
    place = places[number - 1]
    header = common_start(prompt[anchor.end() :], text[place:])
    # Two different control tokens may begin alike.
    return place + len(re.sub(r"<[^<>\s]*$", "", header))


def common_start(first: str, second: str) -> str:
    """The longest common prefix of two texts."""
    return os.path.commonprefix([first, second])  # noqa: RUF071  These are no paths.


def _unmark(marked: str) -> tuple[str, Spans]:
    """The text without its `OPEN` and `CLOSE` marks, and the spans that they enclosed."""
    text, *blocks = marked.split(OPEN)
    spans = []
    for block in blocks:
        inside, _, after = block.partition(CLOSE)
        spans.append((len(text), len(text) + len(inside)))
        text += inside + after
    return text, spans
