"""Tells from a shard's content and index files how another tool laid it out."""

import io
import math
import struct
from typing import NamedTuple

import numpy as np

from raytrain.data.files import DataFile, Finder
from raytrain.errors import ConfigError
from raytrain.storage.location import Location

BARE, NUMPY, MEGATRON, DATATROVE = "bare integers", "NumPy", "Megatron", "datatrove"
HEAD_BYTES = 4096

_NUMPY_MAGIC, _MEGATRON_MAGIC, _LITGPT_MAGIC = b"\x93NUMPY", b"MMIDIDX\0\0", b"LITPKDS"
_LLMC_TYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LLMC_HEADER = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, documents.
_LITGPT_HEADER = struct.Struct("<7sQBQ")  # Magic, version, type, tokens.
_TYPE_CODES = dict(enumerate(("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"), 1))
_NOT_SHARDS = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ\0": "compressed with xz",
    b"BZh91AY&SY": "compressed with bzip2",
    b"PK\3\4": "a zip archive, such as torch.save and np.savez write",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer",
    _MEGATRON_MAGIC: "a Megatron index",
    **{struct.pack("<i", n): "an llm.c file of another version" for n in (20240520, 20240801)},
    struct.pack("<i", 20240522): "an llm.c evaluation file",
}


class Layout(NamedTuple):
    """How a shard holds its tokens: their type, and the `offset` in bytes of the first."""

    tool: str
    dtype: np.dtype
    offset: int
    boundaries: DataFile | None = None
    """The index that says where the documents are."""
    mask: DataFile | None = None
    """A byte for each token, which says whether it is predicted."""

    @property
    def form(self) -> tuple[object, ...]:
        """Equal for shards that are read in the same way."""
        return self.tool, self.dtype, self.offset, self.boundaries is None, self.mask is None


def has_header(head: bytes) -> bool:
    """Whether a file that begins with these bytes is a shard of a format with a header."""
    return head.startswith((_NUMPY_MAGIC, _LITGPT_MAGIC, *_LLMC_TYPES))


def side_files(shard: Location) -> dict[str, Location]:
    """Where tools put the files that go with a shard."""
    stem, beside = shard.name.removesuffix(".bin"), shard.parent
    others = {name: beside / f"{shard.name}.{name}" for name in ("index", "loss", "metadata")}
    return {"idx": beside / f"{stem}.idx", **others}


def inspect(file: DataFile, finder: Finder, dtype: np.dtype | None) -> Layout:
    """The layout of a shard. `dtype` is the user's, and decides only where the files do not."""
    head, beside = file.read(0, min(file.size, HEAD_BYTES)), side_files(file.location)
    if head.startswith(_NUMPY_MAGIC):
        layout, count = _numpy(file, head)
    elif len(head) >= _LLMC_HEADER and (kind := _LLMC_TYPES.get(head[:8])):
        layout, count = Layout("llm.c", np.dtype(kind), _LLMC_HEADER), _int32(head, 2) % 2**32
    elif len(head) >= _LITGPT_HEADER.size and head.startswith(_LITGPT_MAGIC):
        _, _, code, count = _LITGPT_HEADER.unpack_from(head)
        layout = Layout("Lit-GPT", _coded_type(code, file), _LITGPT_HEADER.size)
    elif (index := finder.file(beside["idx"])) and _is_megatron(index):
        layout, count = _megatron(index)
    elif found := _maybe_datatrove(file, finder):
        layout, count = found
    else:
        layout = _bare(file, head, dtype, finder)
        count = file.size // layout.dtype.itemsize
    if layout.dtype.kind not in "iu":
        raise ConfigError(f"TokenSource: {file} holds {layout.dtype}, not integers.")
    if layout.offset + count * layout.dtype.itemsize != file.size:
        cause = "dtype is wrong" if layout.tool == BARE else f"its {layout.tool} index or header is"
        raise ConfigError(
            f"TokenSource: the {file.size} bytes of {file} do not make {count} tokens "
            f"of {layout.dtype}. The file is cut short, or {cause}."
        )
    # Release 0.1.0 read a .npy file rightly whatever dtype it was given, and that keeps working.
    if dtype and dtype.itemsize != layout.dtype.itemsize and layout.tool != NUMPY:
        raise ConfigError(
            f"TokenSource: dtype is {dtype}, but the {layout.tool} index or header of {file} says "
            f"{layout.dtype}. Leave dtype out."
        )
    return layout


def document_starts(layout: Layout) -> np.ndarray:
    """The number of each document's first token."""
    assert layout.boundaries
    data = layout.boundaries.read(0, layout.boundaries.size)
    if layout.tool == DATATROVE:
        return np.concatenate([[0], np.frombuffer(data, "<i8")[:-1]])
    *_, sequences, documents = _MEGATRON_HEADER.unpack_from(data)
    offsets = np.frombuffer(data, "<i8", sequences, _MEGATRON_HEADER.size + 4 * sequences)
    firsts = np.frombuffer(data, "<i8", documents, _MEGATRON_HEADER.size + 12 * sequences)
    return offsets[firsts[firsts < sequences]] // layout.dtype.itemsize


def _int32(data: bytes, number: int) -> int:
    return struct.unpack_from("<i", data, 4 * number)[0]


def _coded_type(code: int, file: DataFile) -> np.dtype:
    if code not in _TYPE_CODES:
        raise ConfigError(f"TokenSource: {file} is damaged: it has the unknown type code {code}.")
    return np.dtype(_TYPE_CODES[code])


def _numpy(file: DataFile, head: bytes) -> tuple[Layout, int]:
    header, npy = io.BytesIO(head), np.lib.format
    try:
        first = npy.read_magic(header) == (1, 0)
        read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, by_column, dtype = read(header)
    except ValueError as error:
        raise ConfigError(f"TokenSource: {file} is not a .npy file ({error}).") from None
    if by_column:
        raise ConfigError(
            f"TokenSource: {file} is in Fortran order. Save np.ascontiguousarray(tokens)."
        )
    return Layout(NUMPY, dtype, header.tell()), math.prod(shape)


def _is_megatron(index: DataFile) -> bool:
    return _MEGATRON_MAGIC.startswith(index.read(0, min(index.size, len(_MEGATRON_MAGIC))))


def _megatron(index: DataFile) -> tuple[Layout, int]:
    size = _MEGATRON_HEADER.size
    head = index.read(0, min(index.size, size)).ljust(size, b"\0")
    _, version, code, sequences, documents = _MEGATRON_HEADER.unpack(head)
    # A multimodal index has one more byte for each sequence.
    sizes = [size + each * sequences + 8 * documents for each in (12, 13)]
    if version != 1 or index.size not in sizes:
        raise ConfigError(
            f"TokenSource: {index} is cut short, or is not the index that Megatron-LM writes."
        )
    layout = Layout(MEGATRON, _coded_type(code, index), 0, index)
    if not sequences:
        return layout, 0
    lengths_end, offsets_end = size + 4 * sequences, size + 12 * sequences
    last_length = _int32(index.read(lengths_end - 4, lengths_end), 0)
    (last_offset,) = struct.unpack("<q", index.read(offsets_end - 8, offsets_end))
    return layout, last_offset // layout.dtype.itemsize + last_length


def _maybe_datatrove(file: DataFile, finder: Finder) -> tuple[Layout, int] | None:
    """The layout and the token count, if datatrove wrote this shard.

    Its files have no magic number. So unless the name ends in .ds, side files that do not fit the
    shard are ignored.
    """
    beside = side_files(file.location)
    index, notes = finder.file(beside["index"]), finder.file(beside["metadata"])
    if not index and not notes:
        return None
    try:
        return _datatrove(file, index, notes, finder.file(beside["loss"]))
    except (ValueError, TypeError, struct.error) as error:
        if not file.location.name.endswith(".ds"):
            return None
        raise ConfigError(
            f"TokenSource: {file}, or a file beside it, is cut short or is not as datatrove writes "
            f"it ({error})."
        ) from None


def _datatrove(
    file: DataFile, index: DataFile | None, notes: DataFile | None, mask: DataFile | None
) -> tuple[Layout, int]:
    """The layout and the token count from datatrove's side files.

    The index holds the end of each document. The notes are "TOKENIZER|WIDTH", and then a count.
    """
    if notes:
        title, written = notes.read(0, min(notes.size, HEAD_BYTES)).decode().splitlines()[:2]
        count, width = int(written), int(title.rpartition("|")[2]) if "|" in title else 2
    if index:
        (last,) = struct.unpack("<Q", index.read(max(index.size - 8, 0), index.size) or bytes(8))
        if not notes:
            count, width = last, 4 if file.size > 2 * last else 2
        if index.size % 8 or last != count:
            raise ValueError("the index does not end with the last token")
    if count * width != file.size or (mask and mask.size != count):
        raise ValueError(f"the sizes are not those of {count} tokens")
    return Layout(DATATROVE, np.dtype(f"<u{width}"), 0, index, mask), count


def _bare(file: DataFile, head: bytes, dtype: np.dtype | None, finder: Finder) -> Layout:
    """The layout of a shard with no header or index. What is plainly no shard is refused."""
    name = file.location.name
    what = next((what for magic, what in _NOT_SHARDS.items() if head.startswith(magic)), None)
    if head.startswith(b"\x1f\x8b\x08") and not name.endswith(".bin"):  # Or else two tokens.
        what = "compressed with gzip"
    if name.startswith(("chunk-", "shard.")) and finder.file(file.location.parent / "index.json"):
        what = "a chunk of LitData or MosaicML Streaming"
    if (
        name.endswith((".txt", ".json", ".jsonl", ".csv"))
        and b"\0" not in head
        and dtype != np.uint8
    ):
        what = "text"
    if what:
        raise ConfigError(
            f"TokenSource: {file} is {what}, not a shard that can be read by range. Unpack, "
            "convert or tokenize it (`raytrain tokenize`)."
        )
    if dtype is None:
        guess = "uint32" if _is_wider(head, np.dtype("<u2")) else "uint16"
        raise ConfigError(
            f"TokenSource: {file} is not a .npy file and has no header or index, so it does not "
            f"say how wide its tokens are. Pass dtype, such as '{guess}'."
        )
    if _is_wider(head, dtype):
        raise ConfigError(
            f"TokenSource: read as {dtype}, every second token of {file} is about 0, so its tokens "
            f"are wider. Pass dtype='uint{16 * dtype.itemsize}'."
        )
    return Layout(BARE, dtype, 0)


def _is_wider(head: bytes, dtype: np.dtype) -> bool:
    """Whether every second value looks like the upper half of an id below 2**18."""
    values = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    is_telling = dtype.kind in "iu" and dtype.itemsize in (2, 4) and len(np.unique(values)) > 16
    return is_telling and 0 <= values[1::2].min() <= values[1::2].max() <= 3
