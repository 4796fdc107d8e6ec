"""The files that define a Hugging Face tokenizer, from a folder, a URL or the Hub."""

import os
import re
from collections.abc import Mapping
from typing import Any

from raytrain.data.files import DataFile, Finder
from raytrain.errors import ConfigError, import_extra
from raytrain.storage.hub import HubUnreachable, download
from raytrain.storage.location import Location

MAIN, SETTINGS, SPECIAL_TOKENS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
NAMES = (MAIN, SETTINGS, SPECIAL_TOKENS, TEMPLATE, TOOL_TEMPLATE)
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")


class TokenizerFiles:
    """A tokenizer's files, each read once. A pickled copy carries those that were read."""

    def __init__(self, name: str, storage_options: Mapping[str, Any] | None = None) -> None:
        self._name, self._options = name, storage_options
        self._contents: dict[str, bytes | None] = {}
        self._stored: dict[str, DataFile] | None = None
        self._is_on_hub = "://" not in name and not os.path.exists(name)
        if self._is_on_hub and not _HUB_NAME.fullmatch(name):
            raise ConfigError(
                f"tokenizer: '{name}' is neither a folder here nor a name on the Hub."
            )

    def stored(self) -> dict[str, DataFile]:
        """The files of a folder, by their usual names. None of a tokenizer on the Hub."""
        if self._stored is None:
            self._stored = {} if self._is_on_hub else self._find()
        return self._stored

    def read(self, name: str) -> bytes | None:
        """One of `NAMES`, or None if the tokenizer has no such file. It always has `MAIN`."""
        if name not in self._contents:
            if self._is_on_hub:
                self._contents[name] = self._download(name)
            else:
                file = self.stored().get(name)
                self._contents[name] = file.read(0, file.size) if file else None
        return self._contents[name]

    def read_all(self) -> dict[str, bytes]:
        return {name: content for name in NAMES if (content := self.read(name)) is not None}

    def _find(self) -> dict[str, DataFile]:
        finder, folder = Finder("tokenizer"), Location(self._name, self._options)
        if main := finder.file(folder):
            folder = folder.parent
        elif not (main := finder.file(folder / MAIN)):
            raise ConfigError(f"tokenizer: {folder} has no {MAIN}. save_pretrained() writes one.")
        others = {name: finder.file(folder / name) for name in NAMES[1:]}
        return {MAIN: main} | {name: file for name, file in others.items() if file}

    def _download(self, name: str) -> bytes | None:
        import_extra("huggingface_hub", "hf", "A tokenizer from the Hugging Face Hub")
        try:
            path, reason = download(self._name, name, prefer_cache=True), f"it has no {name}"
        except Exception as error:
            if name != MAIN and isinstance(error, HubUnreachable):
                return None
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
        else:
            if path or name != MAIN:
                return path.read_bytes() if path else None
        raise ConfigError(
            f"tokenizer: '{self._name}' is not a folder here, and its {name} could not be "
            f"fetched from the Hugging Face Hub ({reason}). Check the name and HF_TOKEN, "
            "or download it to a folder."
        )
