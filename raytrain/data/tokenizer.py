"""Text to tokens and back: UTF-8 bytes, or a Hugging Face tokenizer."""

import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raytrain.data import tokenizer_files as names
from raytrain.data.tokenizer_files import TokenizerFiles
from raytrain.errors import ConfigError, import_extra
from raytrain.redaction import without_secrets

_MOST_DIFFERENT = 0.001
"""The share of ordinary tokens that may differ between two versions of one tokenizer."""


class _Loaded(NamedTuple):
    backend: Any
    opening: list[int]
    ending: list[int]


class Tokenizer:
    """A tokenizer: bytes if `name` is None, else NAME[@REVISION] on the Hub, a folder or a file.

    Nothing is imported or downloaded until it is first used.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        *,
        title: str | None = None,
    ) -> None:
        """`title` names a copy in messages, by its original."""
        if not isinstance(name, str | os.PathLike | None):
            raise ConfigError(
                "tokenizer must be a name on the Hugging Face Hub, a folder or None (bytes), not "
                f"a {type(name).__name__}. Write yours to a folder with save_pretrained()."
            )
        self.name = None if name is None else os.path.expanduser(name)
        self._title = title
        self.definition = None if self.name is None else TokenizerFiles(self.name, storage_options)

    def __str__(self) -> str:
        return "bytes" if self.name is None else f"'{without_secrets(self._title or self.name)}'"

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("name", "_title", "definition")}

    def files(self) -> dict[str, bytes]:
        """The content of each file that defines it."""
        return self.definition.read_all() if self.definition else {}

    @functools.cached_property
    def vocab_size(self) -> int:
        return 256 if self.name is None else max(self._loaded.backend.get_vocab().values()) + 1

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The smallest type that holds every token."""
        return np.min_scalar_type(self.vocab_size - 1)

    @functools.cached_property
    def opening(self) -> np.ndarray:
        """The tokens that start a document, if the tokenizer adds any."""
        return np.array([] if self.name is None else self._loaded.opening, self.dtype)

    @functools.cached_property
    def ending(self) -> np.ndarray:
        """The tokens that end a document, if the tokenizer has any."""
        return np.array([] if self.name is None else self._loaded.ending, self.dtype)

    def closing(self, text: str) -> np.ndarray:
        """What ends a document after `text`: the end token or, lacking one, a final newline."""
        return self.ending if len(self.ending) else self.encode("\n" * (not text.endswith("\n")))

    def encode(self, text: str) -> np.ndarray:
        """The tokens of `text`, with no special ones added."""
        return self.encode_batch([text])[0].astype(self.dtype)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """As `encode`, in any integer type."""
        if self.name is None:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        backend, dtype = self._loaded.backend, self.dtype
        if hasattr(backend, "encode_batch_fast"):  # Before version 1 of the library.
            encodings = backend.encode_batch_fast(list(texts), add_special_tokens=False)
            return [np.array(encoding.ids, dtype) for encoding in encodings]
        encodings = backend.encode_batch(list(texts), add_special_tokens=False)
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """The text of the tokens. Special ones are left out, unless `special` is true."""
        ids = [int(token) for token in tokens]
        if self.name is None:
            return bytes(ids).decode(errors="replace")
        return self._loaded.backend.decode(ids, skip_special_tokens=not special)

    def special_tokens(self) -> dict[str, str]:
        """The special tokens, by the names that chat templates use, such as `bos_token`."""
        given = self._json(names.SPECIAL_TOKENS) | self._json(names.SETTINGS)
        found = {name: _content(token) for name, token in given.items() if name.endswith("_token")}
        return {name: token for name, token in found.items() if isinstance(token, str)}

    def chat_templates(self) -> dict[str, str]:
        """Its templates by name: "default", and maybe "tool_use"."""
        given = self._json(names.SETTINGS).get("chat_template") or []
        named = [{"name": "default", "template": given}] if isinstance(given, str) else given
        templates = {each["name"]: each["template"] for each in named}
        for name, file in (("default", names.TEMPLATE), ("tool_use", names.TOOL_TEMPLATE)):
            if self.definition and (content := self.definition.read(file)):
                templates[name] = content.decode("utf-8-sig")
        return templates

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether the ids mean the same. Added tokens may differ, as in a model's chat version."""
        if self.name == other.name:
            return True
        (ours, added), (theirs, also_added) = self._vocabulary(), other._vocabulary()
        ids = (ours.keys() | theirs.keys()) - added - also_added
        return sum(ours.get(n) != theirs.get(n) for n in ids) <= _MOST_DIFFERENT * len(ids)

    def _vocabulary(self) -> tuple[dict[int, str], set[int]]:
        """The tokens by id, and the ids of the added ones."""
        if self.name is None:
            return {byte: f"<0x{byte:02X}>" for byte in range(256)}, set()
        tokens = {number: token for token, number in self._loaded.backend.get_vocab().items()}
        return tokens, {token["id"] for token in self._json(names.MAIN).get("added_tokens") or ()}

    def _json(self, name: str) -> dict[str, Any]:
        content = self.definition and self.definition.read(name)
        try:
            return dict(json.loads(content)) if content else {}
        except (TypeError, ValueError) as error:
            raise ConfigError(f"tokenizer: cannot load the {name} of {self}: {error}") from None

    @functools.cached_property
    def _loaded(self) -> _Loaded:
        tokenizers = import_extra("tokenizers", "hf", "A Hugging Face tokenizer")
        assert self.definition
        main = self.definition.read(names.MAIN) or b""
        try:
            backend = _without_limits(tokenizers.Tokenizer.from_str(main.decode("utf-8-sig")))
        except Exception as error:  # Before 1.0 the library raises plain Exception.
            raise ConfigError(f"tokenizer: cannot load {self}: {error}") from None
        bare, marked = (backend.encode("a", add_special_tokens=add).ids for add in (False, True))
        start = next(i for i in range(len(marked) + 1) if marked[i : i + len(bare)] == bare)
        opening, ending = marked[:start], marked[start + len(bare) :]
        # GPT-2 and its kin name their end token nowhere.
        end = _content(self._json(names.SETTINGS).get("eos_token")) or "<|endoftext|>"
        if not ending and (token := backend.token_to_id(end)) is not None:
            ending = [token]
        return _Loaded(backend, opening, ending)


def limit_threads(count: int) -> None:
    """Have this process tokenize on at most `count` cores."""
    os.environ["RAYON_NUM_THREADS"] = str(count)
    tokenizers = import_extra("tokenizers", "hf", "A Hugging Face tokenizer")
    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(count)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _without_limits(tokenizer: Any) -> Any:
    """An encoder that neither cuts nor pads, from either generation of the library."""
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
