"""The folder that `raytrain tokenize` writes. docs/corpora.md describes its format."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from raytrain.data.files import DataFile, Finder
from raytrain.data.split import SIDES
from raytrain.data.token_shards.shard import Marks, Shard
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import ConfigError
from raytrain.storage.location import Location

FORMAT = 1
PLAN = "raytrain-tokenize.json"
"""Written first: the settings and the inputs."""
MANIFEST = "manifest.json"
"""Written last: the tokenizer, the dtype, the counts and the shards."""
TOKENIZER = "tokenizer"
SHARD_NAME = r"(train|validation)-\d{6,}-\d{3,}\.(npy|marks)"
_NPY_HEADER = 128


def shard_name(side: str, part: int, number: int) -> str:
    return f"{side}-{part:06}-{number:03}"


def shard_sizes(name: str, count: int, dtype: np.dtype, has_mask: bool) -> dict[str, int]:
    """The size of each file of a shard with `count` tokens."""
    tokens, marks = _NPY_HEADER + count * dtype.itemsize, -(-count // 8) * (1 + has_mask)
    return {f"{name}.npy": tokens, f"{name}.marks": marks}


def write_shard(folder: Location, name: str, tokens: np.ndarray, *flags: np.ndarray) -> None:
    """Write a shard's tokens and its marks.

    `flags` say which tokens start a document and then, with a mask, which are predicted.
    """
    np.save(content := io.BytesIO(), tokens)
    assert content.tell() == _NPY_HEADER + tokens.nbytes
    (folder / f"{name}.npy").write_bytes(content.getvalue())
    packed = np.stack([np.packbits(each) for each in flags], axis=1)
    (folder / f"{name}.marks").write_bytes(packed.tobytes())


class _FolderShard(Shard):
    has_boundaries, offset = True, _NPY_HEADER

    def __init__(
        self, file: DataFile, marks: DataFile, dtype: np.dtype, count: int, has_mask: bool
    ) -> None:
        self.file, self._marks = file, marks
        self.dtype, self.count, self.has_mask = dtype, count, has_mask

    def marks(self, start: int, end: int, *, boundaries: bool) -> Marks:
        width = 1 + self.has_mask
        data = self._marks.read(start // 8 * width, -(-end // 8) * width)
        bits = np.unpackbits(np.frombuffer(data, np.uint8).reshape(-1, width), axis=0)
        flags = bits[start % 8 :][: end - start].astype(bool)
        return Marks(flags[:, 0], flags[:, 1] if self.has_mask else None)


def read_manifest(folder: Location) -> dict[str, Any]:
    """A finished folder's manifest. One that is missing, damaged or too new is an error."""
    try:
        manifest = (folder / MANIFEST).read_json()
        version = manifest["format"]
    except FileNotFoundError:
        raise ConfigError(
            f"{folder} is unfinished: it has no {MANIFEST}. Run the same `raytrain tokenize` "
            "command again, which does only what is missing."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise ConfigError(
            f"{folder / MANIFEST} is damaged. Delete it, and tokenize again."
        ) from None
    if version != FORMAT:
        raise ConfigError(f"{folder} has format {version}. Upgrade raytrain to read it.")
    return manifest


def tokenizer_of(folder: Location, manifest: Mapping[str, Any]) -> Tokenizer:
    """The folder's own copy of its tokenizer, which no later change to the original affects."""
    if manifest["tokenizer"] is None:
        return Tokenizer()
    return Tokenizer((folder / TOKENIZER).url, folder.options, title=manifest["tokenizer"])


class TokenFolder:
    """A folder that `raytrain tokenize` has finished: its manifest, and its checked shards."""

    def __init__(self, location: Location, finder: Finder) -> None:
        self.location, self._finder = location, finder
        self.manifest = manifest = read_manifest(location)
        try:
            self.dtype = np.dtype(manifest["dtype"]).newbyteorder("<")
            self.vocab_size, self.held_out = manifest["vocab_size"], manifest["validation_fraction"]
            self.tokenizer = tokenizer_of(location, manifest)
            self.tokenizer_digest = manifest["tokenizer_digest"]
            self.kind, self.counts = manifest["kind"], dict(manifest["counts"])
            self.digest, self._has_mask = bytes.fromhex(manifest["digest"]), manifest["loss_mask"]
            self._sides = {side: self._shards(side) for side in SIDES}
        except ConfigError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{location / MANIFEST} is damaged ({error!r}). Delete it, and tokenize again."
            ) from None

    def shards(self, side: str) -> list[Shard]:
        return self._sides[side]

    def _shards(self, side: str) -> list[Shard]:
        shards: list[Shard] = []
        for name, count in self.manifest[side]["shards"].items():
            sizes = shard_sizes(name, count, self.dtype, self._has_mask)
            tokens, marks = (self._file(file, size) for file, size in sizes.items())
            shards.append(_FolderShard(tokens, marks, self.dtype, count, self._has_mask))
        if sum(shard.count for shard in shards) != self.manifest[side]["tokens"]:
            raise ValueError("its counts do not add up")
        return shards

    def _file(self, name: str, size: int) -> DataFile:
        file = self._finder.file(self.location / name)
        if file is None or file.size != size:
            found = "missing" if file is None else f"{file.size:,} bytes long, not {size:,}"
            raise ConfigError(
                f"{self.location / name} is {found}. Copy the folder again, or run the same "
                "`raytrain tokenize` command again to mend it."
            )
        return file
