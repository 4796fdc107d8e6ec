"""Writes weights as safetensors. A built-in decoder becomes a folder for `transformers`."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from loguru import logger

from raytrain import paths
from raytrain.data.tokenizer import Tokenizer
from raytrain.distributed.shards import is_key
from raytrain.errors import import_extra
from raytrain.models import graph, hub
from raytrain.models.llama import LlamaForCausalLM, LlamaForSequenceClassification, LlamaModel
from raytrain.models.lora import FrozenLinear
from raytrain.storage.location import Location

Tensors = Iterator[tuple[str, np.ndarray]]
FILE_BYTES = 5 * 10**9
_ARCHITECTURES = (LlamaForCausalLM, LlamaForSequenceClassification, LlamaModel)
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tokenizer.model",
    "chat_template.jinja",
)


def hf_architecture(model: nnx.Module) -> str | None:
    """The class of `transformers` that computes the same as this model, if there is one."""
    return next((cls.__name__ for cls in _ARCHITECTURES if isinstance(model, cls)), None)


def save_safetensors(
    model: Any, folder: Path, *, dtype: str = "float32", file_bytes: int = FILE_BYTES
) -> None:
    """Write the weights, with adapters merged and frozen layers decoded.

    A built-in decoder gets the names and the `config.json` of `transformers`. Any other model
    keeps its own paths, with dots between their parts.
    """
    architecture = hf_architecture(model)
    tensors = _torch_tensors(model) if architecture else _plain_tensors(model)
    _write_files(tensors, folder, dtype, file_bytes)
    if architecture:
        config = {"architectures": [architecture], "torch_dtype": dtype, **model.config.to_hf()}
        if isinstance(model, LlamaForSequenceClassification):
            config["id2label"] = {n: f"LABEL_{n}" for n in range(model.config.num_labels)}
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def save_arrays(weights: Mapping[str, Any], folder: Path, *, dtype: str = "float32") -> None:
    """Write a nested dict of arrays, with dots between the parts of their paths."""
    tensors = ((path.replace("/", "."), x) for path, x in paths.flatten(weights).items())
    _write_files(tensors, folder, dtype, FILE_BYTES)


def save_tokenizer(tokenizer: str, folder: Path) -> bool:
    """Copy a tokenizer, given by name, folder, URL or `tokenizer.json`. False if it has none."""
    if "://" in tokenizer:
        for name, content in Tokenizer(tokenizer).files().items():
            (Location(folder) / name).write_bytes(content)
        return True
    if (file := Path(tokenizer).expanduser()).is_file():
        found = {"tokenizer.json": file}
    else:
        found = {n: path for n in _TOKENIZER_FILES if (path := hub.find_file(tokenizer, n))}
    for name, path in found.items():
        shutil.copyfile(path, folder / name)
    if "tokenizer.json" in found and "tokenizer_config.json" not in found:
        _name_plain_tokenizer(folder)
    return bool(found)


def save_byte_tokenizer(folder: Path) -> None:
    """Write the tokenizer whose ids are the bytes of UTF-8 text."""
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {
            "type": "BPE",
            "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)},
            "merges": [],
            "byte_fallback": True,
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    _name_plain_tokenizer(folder)


def _name_plain_tokenizer(folder: Path) -> None:
    """Name the tokenizer's class, or `transformers` would wrap it in Llama's own rules."""
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _plain_tensors(module: nnx.Module) -> Tensors:
    merged, streams = set(), graph.stream_modules(module)
    for parts, layer in nnx.iter_modules(module):
        if isinstance(layer, FrozenLinear):
            merged |= {graph.join([*parts, n]) for n in (*layer.part_names, "lora_a", "lora_b")}
            yield ".".join(map(str, [*parts, "kernel"])), np.asarray(layer.merged_kernel())
    for path, _, value in graph.leaves(module):
        is_stream = path.rpartition("/")[0] in streams
        if graph.is_numeric(value) and path not in merged and not is_stream:
            bits = jax.random.key_data(value) if is_key(value) else value
            yield path.replace("/", "."), np.asarray(bits)


def _in_file_type(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    """Floats in `dtype`, and integers of less than a byte in a whole one."""
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = cast_floats(array, dtype, name)
    elif jnp.issubdtype(array.dtype, jnp.integer) and jnp.iinfo(array.dtype).bits < 8:
        array = array.astype(np.int8 if jnp.iinfo(array.dtype).min else np.uint8)
    return np.array(array, order="C", copy=None)


def cast_floats(array: np.ndarray, dtype: str, name: str) -> np.ndarray:
    """`array` in `dtype`, with a warning if that turns a finite value infinite."""
    with np.errstate(over="ignore"):
        cast = np.asarray(array, dtype)
    if cast.dtype != array.dtype and (np.isinf(cast) & np.isfinite(array)).any():
        logger.warning(f"Values of {name} are too large for {dtype}, and are exported as infinite.")
    return cast


def _torch_tensors(model: Any) -> Tensors:
    model = nnx.clone(model)
    decoder = model if isinstance(model, LlamaModel) else model.model
    if decoder.config.scan_layers:
        structure, stacked = nnx.split(decoder.layers)

        def layer(index: int) -> nnx.Module:
            return nnx.merge(structure, jax.tree.map(lambda x: x[index], stacked))

        decoder.layers = nnx.List(map(layer, range(decoder.config.num_hidden_layers)))
    for name, array in _plain_tensors(model):
        module, _, leaf = name.rpartition(".")
        yield name if leaf == "bias" else f"{module}.weight", array.T if leaf == "kernel" else array


def _write_files(tensors: Tensors, folder: Path, dtype: str, file_bytes: int) -> None:
    safetensors = import_extra("safetensors.numpy", "export", "Writing safetensors")
    folder.mkdir(parents=True, exist_ok=True)
    cast = ((name, _in_file_type(name, array, dtype)) for name, array in tensors)
    homes: dict[str, str] = {}
    total = 0
    for number, group in enumerate(_groups(cast, file_bytes), 1):
        filename = f"model-{number:05}.safetensors"
        safetensors.save_file(group, folder / filename, metadata={"format": "pt"})
        homes.update(dict.fromkeys(group, filename))
        total += sum(array.nbytes for array in group.values())
    if len(set(homes.values())) == 1:
        (folder / filename).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _groups(tensors: Tensors, limit: int) -> Iterator[dict[str, np.ndarray]]:
    group: dict[str, np.ndarray] = {}
    size = 0
    for name, array in tensors:
        if group and size + array.nbytes > limit:
            yield group
            group, size = {}, 0
        group[name] = array
        size += array.nbytes
    yield group
