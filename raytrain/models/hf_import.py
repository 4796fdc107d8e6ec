"""Reads Hugging Face weights. Tensors are read on demand, so a host reads only its shards."""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from raytrain import paths
from raytrain.checkpoint.lora_names import ADAPTER_PARTS
from raytrain.errors import ConfigError, did_you_mean
from raytrain.models import codecs, hf_files, hf_names, hub
from raytrain.models.decoder.families import FAMILIES
from raytrain.models.decoder.hf_config import fields_from_hf, text_config
from raytrain.models.hf_files import EMBEDDING, HEAD, Index, LazyArray

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def hf_weights(name: str) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A loader for `checkpoint.init`, from the safetensors of a Hugging Face name or folder.

    The loader is given the model's variables, and finds each by its path: `a/b/kernel` is the
    transpose of `a.b.weight`, and `embedding` and `scale` are `weight` as it is. It stacks layers
    and experts, and quantises or prunes for the frozen layers that need it. Adapters and a
    new classification head keep their initial values. Any other difference is an error.
    """
    config = text_config(hub.read_config(name))
    if family := FAMILIES.get(str(config.get("model_type"))):
        config = fields_from_hf(config, name)
    spelling = family.tensor_names if family else {}

    def load(variables: Mapping[str, Any]) -> dict[str, Any]:
        files = _Files(name, spelling, tied=config.get("tie_word_embeddings", False))
        wanted = paths.flatten(variables)
        loaded = {
            path: _find(files, path, wanted)
            for path in wanted
            if path.rpartition("/")[2] not in ADAPTER_PARTS
            and (path != "score/kernel" or "score.weight" in files.tensors)
        }
        files.check_all_used(has_other_head="score/kernel" in wanted or "norm/scale" in wanted)
        return paths.nest(loaded)

    return load


def load_hf_weights(model: nnx.Module, name: str) -> None:
    """Give a model in this process the weights of a Hugging Face name or folder."""
    flat = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    variables = {"/".join(map(str, path)): variable for path, variable in flat}
    arrays = {path: variable[...] for path, variable in variables.items()}
    for path, array in paths.flatten(hf_weights(name)(arrays)).items():
        variables[path].set_value(jax.numpy.asarray(array[...], arrays[path].dtype))


class _Files:
    """The tensors of a model's files, and which of them have been asked for."""

    def __init__(self, name: str, spelling: Mapping[str, str], *, tied: bool) -> None:
        self.name, self.spelling, self.tied = name, spelling, tied
        self.tensors = hf_files.open_tensors(name)
        self.used: set[str] = set()

    def take(self, tensor: str) -> LazyArray:
        wanted = [hf_names.in_family(tensor, self.spelling), tensor]
        if self.tied and tensor in (HEAD, EMBEDDING, EMBEDDING.removeprefix("model.")):
            wanted += [EMBEDDING, HEAD]  # A tied pair may be stored under either name.
        if found := next(filter(None, map(self._stored, wanted)), None) or self._within_fused(
            tensor
        ):
            return found
        hint = did_you_mean(tensor, self.tensors) if len(self.tensors) < 10 else ""
        raise ConfigError(
            f"'{self.name}' lacks the tensor '{wanted[0]}', which the model needs. Its files are "
            f"incomplete, or it is another architecture. {hint}".strip()
        )

    def _stored(self, tensor: str) -> LazyArray | None:
        # A base model has no "model." before its names.
        for name in (tensor, f"model.{tensor}", tensor.removeprefix("model.")):
            if name in self.tensors:
                self.used.add(name)
                return self.tensors[name]
        return None

    def _within_fused(self, tensor: str) -> LazyArray | None:
        """Version 5 of `transformers` can store all experts in `gate_up_proj` and `down_proj`."""
        if not (found := _ONE_EXPERT.fullmatch(tensor)):
            return None
        expert, part = int(found[2]), found[3]
        fused = self._stored(f"{found[1]}.{'down' if part == 'down' else 'gate_up'}_proj")
        if fused is None or len(fused.shape) != 3 or expert >= fused.shape[0]:
            return None
        rows = fused.shape[1] // (1 if part == "down" else 2)
        first = rows * (part == "up")

        def read(index: Index) -> np.ndarray:
            some = slice(first + index[0].start, first + index[0].stop)
            return fused[expert : expert + 1, some, index[1]][0]

        return LazyArray((rows, fused.shape[2]), read)

    def check_all_used(self, *, has_other_head: bool) -> None:
        def is_copy_of_embedding() -> bool:
            return self.tied and not hf_files.has_own_head(self.name)

        spare = [
            name
            for name in sorted(self.tensors.keys() - self.used)
            if not name.endswith("rotary_emb.inv_freq")
            and not (name == HEAD and (has_other_head or is_copy_of_embedding()))
            and not (name == "score.weight" and has_other_head)
        ]
        if spare:
            raise ConfigError(
                f"'{self.name}' has {len(spare)} tensor(s) for which the model has no place, such "
                f"as '{spare[0]}'. Without them it would be another model: match its config.json."
            )


def _find(files: _Files, path: str, wanted: Mapping[str, Any]) -> LazyArray:
    module, _, leaf = path.rpartition("/")
    shape, stacked = tuple(wanted[path].shape), hf_names.stacked_axes(path, wanted[path].shape)
    codec = _codec(module, leaf, wanted)

    def one(module: str) -> LazyArray:
        name = hf_names.tensor_name(module, "kernel" if codec else leaf)
        stored = array = files.take(name)
        if codec or leaf == "kernel":
            array = LazyArray(stored.shape[::-1], lambda index: stored[index[::-1]].T)
        if codec and len(stored.shape) == 2:
            array = _encoded(array, codec(math.prod(stored.shape)), leaf)
        if array.shape != shape[stacked:]:
            raise ConfigError(
                f"The tensor '{name}' of '{files.name}' is {list(stored.shape)}, which does not "
                f"fit the model's '{path}', {list(shape[stacked:])}. Give the model the sizes of "
                "its config.json; for a built-in one, set model.pretrained."
            )
        return array

    each = {index: one(module) for index, module in hf_names.module_names(path, shape)}

    def read(index: Index) -> np.ndarray:
        ranges = [range(part.start, part.stop) for part in index[:stacked]]
        blocks = [each[at][index[stacked:]] for at in itertools.product(*ranges)]
        return np.stack(blocks).reshape(*map(len, ranges), *blocks[0].shape)

    return LazyArray(shape, read) if stacked else each[()]


def _codec(
    module: str, leaf: str, wanted: Mapping[str, Any]
) -> Callable[[int], codecs.Codec] | None:
    """If `leaf` is a part of an encoded kernel: its codec, given the kernel's size."""
    if leaf.startswith(("int8_", "nf4_")):
        return lambda size: codecs.Int8() if leaf.startswith("int8_") else codecs.NF4()
    if leaf.startswith("sparse_"):
        form = "coo" if f"{module}/sparse_rows" in wanted else "csr"
        kept = wanted[f"{module}/sparse_values"].shape[-1]
        return lambda size: codecs.Sparse(form, kept / size)
    return None


def _encoded(kernel: LazyArray, codec: codecs.Codec, part: str) -> LazyArray:
    def read(index: Index) -> np.ndarray:
        if isinstance(codec, codecs.Sparse):  # Pruning ranks the whole kernel.
            return codec.encode(kernel[...])[part][index]
        return codec.encode(kernel[index[0]])[part][:, index[1]]  # Rows are encoded one by one.

    parts = jax.eval_shape(codec.encode, jax.ShapeDtypeStruct(kernel.shape, np.float32))
    return LazyArray(parts[part].shape, read)
