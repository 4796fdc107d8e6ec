"""Reads a conversation from a record, in the form of `transformers` and OpenAI, or of ShareGPT."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raytrain.errors import ConfigError, did_you_mean

Message = dict[str, Any]

FIELDS = ("messages", "conversations", "conversation")
"""The usual names of the field that holds the messages."""
OTHER_FIELDS = ("system", "tools", "documents", "chat_template_kwargs")
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "observation")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
    "function_call": "assistant",
}
_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"')
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]
    """What else the template is given, such as `tools`."""


def read_conversation(record: Mapping[str, Any], fields: Sequence[str]) -> Conversation:
    """The conversation in a record.

    `fields` is the one field with the messages, or the fields of a prompt and its completion.
    """
    values = [record[field] for field in fields]
    if len(values) == 2 and all(isinstance(v, str) and not _MESSAGES.match(v) for v in values):
        values = [
            [{"role": r, "content": v}] for r, v in zip(("user", "assistant"), values, strict=True)
        ]
    *prompt, messages = map(_messages, values, fields)
    messages = [{**m, "weight": 0} for part in prompt for m in part] + messages
    system = record.get("system")
    if system and isinstance(system, str) and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    variables = dict(
        _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict)
    )
    for name in ("tools", "documents"):
        if record.get(name):
            variables[name] = _parsed(record[name], name, list) or None
    return Conversation(messages, variables)


def _parsed(value: Any, name: str, kind: type) -> Any:
    """The field `name` as a `kind`. Text is parsed as JSON, as tables often store nested data."""
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise ConfigError(f"'{name}' is text that is not JSON: {value!r:.60}.") from None
    if not isinstance(value, kind):
        raise ConfigError(f"'{name}' must be a {kind.__name__}, not {value!r:.60}.")
    return value


def _messages(value: Any, field: str) -> list[Message]:
    return [_message(each, n) for n, each in enumerate(_parsed(value, field, list), 1)]


def _message(given: Any, number: int) -> Message:
    """A checked message with `role` and `content`, from either form. `number` is for errors."""
    message = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    if not isinstance(role := message.get("role", message.get("from")), str) or not role.strip():
        raise ConfigError(
            f"message {number} must be an object with 'role' and 'content', or with 'from' and "
            f"'value', not {given!r:.60}."
        )
    if "role" not in message:
        message = _from_sharegpt(message, number)
    elif (usual := _SHAREGPT_ROLES.get(role.strip().lower())) in ("system", "user", "assistant"):
        message["role"] = usual
    if "content" not in message and "tool_calls" not in message:
        raise ConfigError(f"message {number} has no content.")
    if message.get("weight", 1) not in (0, 1):
        raise ConfigError(f"message {number} has the weight {message['weight']!r:.20}. Use 0 or 1.")
    if reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None):
        # Templates differ in the name under which they look for it.
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _from_sharegpt(message: Message, number: int) -> Message:
    speaker = message.pop("from").strip().lower()
    if speaker not in _SHAREGPT_ROLES:
        hint = did_you_mean(speaker, _SHAREGPT_ROLES)
        raise ConfigError(f"message {number} is from '{speaker}', whose role is unknown. {hint}")
    message["role"] = _SHAREGPT_ROLES[speaker]
    if "value" in message:
        message["content"] = message.pop("value")
    if speaker == "function_call" and "content" in message:
        calls = _parsed(message["content"], "function_call", object)
        calls = calls if isinstance(calls, list) else [calls]
        message["content"] = ""
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def with_plain_content(message: Message) -> Message:
    """The message, with a list of text parts joined. A tool's result may be any other list."""
    parts = message.get("content")
    if not isinstance(parts, list):
        return message
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return {**message, "content": "".join(part["text"] for part in parts)}
    if message["role"] in ("system", "user", "assistant"):
        raise ConfigError(f"the chat template takes only text, and a message holds {parts!r:.80}.")
    return message


def called_tools(conversation: Conversation) -> list[str]:
    """The names of the functions that the turns to predict call."""
    turns = (message for message in conversation.messages if message.get("weight", 1))
    calls = (
        call for turn in turns for call in turn.get("tool_calls", ()) if isinstance(call, dict)
    )
    functions = (call.get("function") or call for call in calls)
    return [str(each.get("name", "")) for each in functions if isinstance(each, dict)]
