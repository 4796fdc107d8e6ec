"""Keeps credentials out of everything that is printed or stored."""

import os
import re

REDACTED = "<redacted>"

_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|password|passwd|passphrase|credentials?|authorization|cookie|netrc"
    r"|connection_string|(api|access|account|private|license|auth|app)_?key(_id)?)(_|$)"
    r"|(^|_)(token|auth|pass|pwd|dsn|pat|webhook(_url)?)$|password$",
)
_VOCABULARY = re.compile(r"(^|_)(eos|bos|eot|pad|unk|mask|sep|cls|start|end|stop|special)_token$")
_USER = re.compile(
    r"(?i)\b([a-z][a-z0-9+.-]{0,20})://([^\s/?#]*:[^\s?#]*?|[^\s/?#]*)@(?=[^@/]*(/|$))"
)
_QUERY = re.compile(r"(://[^\s?#]{0,2000}\?)(\S*)")
_SIGNED = re.compile(r"(?i)(sig|signature|token|key|secret|password|credential)=")
_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

keys_in_use: set[str] = set()
"""The keys that this process has read from credentials files, and a webhook's URL."""


def is_secret(name: str, parent: str = "") -> bool:
    """Whether the value of a setting with this name, inside `parent`, looks like a credential."""
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    # Elsewhere a key is most often a column's name.
    if re.search(r"(^|_)key$", words) and (name.isupper() or parent.endswith(("env", "options"))):
        return True
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY.search(words)


def redact(text: str, mark: str = REDACTED) -> str:
    """`text` without the passwords and signatures of the URLs in it."""
    if "://" not in text:
        return text

    def user(match: re.Match[str]) -> str:
        # A bare name before the @ is a token over HTTP, but a container in abfs://.
        secret = ":" in match[2] or "http" in match[1]
        return f"{match[1]}://{mark}@" if secret else match[0]

    def query(match: re.Match[str]) -> str:
        return match[1] + mark if _SIGNED.search(match[2]) else match[0]

    return re.sub(r"\S+", lambda word: _QUERY.sub(query, _USER.sub(user, word[0])), text)


def without_secrets(text: str) -> str:
    """An error message or a location, fit to show.

    Stricter than `redact`, whose results are stored and compared: it also hides every URL's query,
    bearer tokens and the keys in use.
    """
    text = redact(without_keys(text), "***")
    text = re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1?***", text)
    return re.sub(r"Bearer [\w.~+/=-]+", "Bearer ***", text)


def without_keys(text: str) -> str:
    """`text` without the secrets that this process is known to use."""
    for key in [*keys_in_use, *(os.environ.get(name, "") for name in _KEY_VARIABLES)]:
        if len(key) >= 12:  # Shorter ones are placeholders such as "test", also found in paths.
            text = text.replace(key, "***")
    return text


def redact_argument(argument: str) -> str:
    """A command-line argument, such as an override, without its secrets."""
    key, equals, value = argument.partition("=")
    if not equals or "://" in key:
        return redact(argument)
    parent, _, name = key.lstrip("+-").rpartition(".")
    inner = re.findall(r"([\w-]+)['\"]?\s*:", value) if "{" in value else []
    if is_secret(name, parent) or any(is_secret(word, name) for word in inner):
        return f"{key}={REDACTED}"
    return f"{key}={redact(value)}"
