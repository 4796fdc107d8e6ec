"""The tensors in a Hugging Face model's files. They are read on demand, a slice at a time."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.errors import ConfigError, import_extra
from raytrain.models import hub

Index = tuple[slice, ...]

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
SAFETENSORS, _PICKLES = "model.safetensors", "pytorch_model.bin"
INDEX_SUFFIX = ".index.json"
_ROWS_COMPARED = 4096
# In the Gemma 3 models that also take images, the text decoder lies below one of these.
_TEXT_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
_IMAGE_PARTS = ("vision_tower.", "multi_modal_projector.")


@dataclass(frozen=True)
class LazyArray:
    """An array that is read when it is sliced."""

    shape: tuple[int, ...]
    read: Callable[[Index], np.ndarray]

    def __getitem__(self, index: Any) -> np.ndarray:
        given = index if isinstance(index, tuple) else () if index is Ellipsis else (index,)
        whole = (*given, *[slice(None)] * (len(self.shape) - len(given)))
        bounds = (part.indices(size)[:2] for part, size in zip(whole, self.shape, strict=True))
        return self.read(tuple(slice(start, stop) for start, stop in bounds))


def open_tensors(model: str) -> dict[str, LazyArray]:
    """All of a model's tensors, by name. Of a Gemma 3 with images, those of its text decoder."""
    tensors = dict(item for file in _weight_files(model) for item in _open(file))
    if hub.read_config(model).get("model_type") != "gemma3":
        return tensors
    return {
        _within_text(name): tensor
        for name, tensor in tensors.items()
        if not name.removeprefix("model.").startswith(_IMAGE_PARTS)
    }


def has_own_head(model: str) -> bool:
    """Whether the files hold both an embedding and a head, and these differ.

    Most models with a tied head store it once, which shows without a download of their weights.
    """
    if not {HEAD, EMBEDDING} <= set(map(_within_text, _tensor_names(model))):
        return False
    files = tuple(_weight_files(model))
    return _heads_differ(model, tuple((file, file.stat().st_mtime_ns) for file in files))


@functools.cache
def _heads_differ(model: str, versions: tuple[tuple[Path, int], ...]) -> bool:
    """`versions` only tells the cache when the files have changed."""
    tensors = open_tensors(model)
    head, embedding = tensors[HEAD], tensors[EMBEDDING]
    parts = (slice(row, row + _ROWS_COMPARED) for row in range(0, head.shape[0], _ROWS_COMPARED))
    return head.shape != embedding.shape or any((head[at] != embedding[at]).any() for at in parts)


def _within_text(name: str) -> str:
    for prefix, replacement in _TEXT_PREFIXES.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    return name


def _tensor_names(model: str) -> list[str]:
    """Empty if there are no weights, which a plan or a resumed run does without."""
    if names := hub.remote_tensor_names(model, SAFETENSORS):
        return names
    for filename in (SAFETENSORS, _PICKLES):
        if file := hub.find_file(model, filename, prefer_cache=True):
            return [name for name, _ in _open(file)]
        if index := hub.find_file(model, filename + INDEX_SUFFIX, prefer_cache=True):
            return list(_weight_map(index))
    return []


def _weight_map(index: Path) -> dict[str, str]:
    homes = hub.read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(name, str) for name in homes.values()):
        raise ConfigError(f"{index} has no weight_map of tensors to files. Fetch it again.")
    return homes


def _weight_files(model: str) -> list[Path]:
    """In the order of preference that `transformers` has."""

    def needed(filename: str) -> Path:
        if (path := hub.find_file(model, filename)) is None:
            raise ConfigError(f"'{model}' has no {filename}, or it could not be downloaded.")
        return path

    for filename in (SAFETENSORS, _PICKLES):
        if file := hub.find_file(model, filename):
            return [file]
        if index := hub.find_file(model, filename + INDEX_SUFFIX):
            return [needed(name) for name in sorted(set(_weight_map(index).values()))]
    return [needed(SAFETENSORS)]


def _open(path: Path) -> Iterator[tuple[str, LazyArray]]:
    if path.suffix == ".bin":
        return _open_pickle(path)
    safetensors = import_extra("safetensors", "hf", "Reading Hugging Face weights")
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise _damaged(path, error) from error

    def lazy(name: str) -> LazyArray:
        def read(index: Index) -> np.ndarray:
            values = file.get_slice(name)[index] if index else file.get_tensor(name)
            return values if values.dtype.kind in "iub" else values.astype(np.float32)

        return LazyArray(tuple(file.get_slice(name).get_shape()), read)

    names = file.keys()
    return ((name, lazy(name)) for name in names)


def _open_pickle(path: Path) -> Iterator[tuple[str, LazyArray]]:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError(
            f"Reading {path} needs PyTorch. Install it, or convert the model to safetensors with "
            "`save_pretrained` of transformers."
        )
    torch = importlib.import_module("torch")
    try:
        tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except Exception as error:  # Unpickling may raise anything.
        raise _damaged(path, error) from error

    def lazy(tensor: Any) -> LazyArray:
        wanted = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return LazyArray(
            tuple(tensor.shape), lambda index: tensor[index].to(wanted).numpy(force=True)
        )

    return ((name, lazy(tensor)) for name, tensor in tensors.items())


def _damaged(path: Path, error: Exception) -> ConfigError:
    reason = str(error).partition("\n")[0]
    return ConfigError(f"{path} is damaged or incomplete ({reason}). Fetch it again.")
