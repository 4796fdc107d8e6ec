"""Checks the options of `raytrain export`, chooses the step, and writes it in the chosen format."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from loguru import logger

from raytrain.checkpoint.lazy_weights import lazy_weights
from raytrain.checkpoint.load import read_alone
from raytrain.checkpoint.reader import StepReader
from raytrain.data.text_format import formats_in_config
from raytrain.distributed import shards
from raytrain.errors import ConfigError, did_you_mean
from raytrain.export import peft, safetensors_files
from raytrain.export.output import Output, check_output, open_output
from raytrain.export.rebuild import rebuild
from raytrain.export.tensors import Weights, model_tensors
from raytrain.models import graph, jax_export
from raytrain.models.decoder.hf_config import remembering
from raytrain.models.decoder.models import Decoder
from raytrain.models.serving import CONFIG, as_json, serving_files
from raytrain.run.checkpoint_paths import find_candidates
from raytrain.run.checkpoint_search import first_whole
from raytrain.run.checkpoints import MODEL_FILES, owner
from raytrain.storage.location import Location
from raytrain.trainer import model_files
from raytrain.trainer.model.skeleton import Skeleton

FORMATS = ("safetensors", "peft", "jax")
RECORD = "raytrain-export.json"
"""Says which weights an export holds. It is written last."""


class Exported(NamedTuple):
    """What an export wrote, and from which step."""

    folder: Location
    step: int
    files: list[str]


@dataclasses.dataclass(frozen=True)
class _Options:
    ema: bool | str = False
    format: str = "safetensors"
    dtype: str = "float32"
    job: str | None = None
    input_shape: str | tuple[int, ...] | None = None
    input_dtype: str | None = None
    platform: str | None = None
    file_bytes: int = safetensors_files.FILE_BYTES

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            advice = did_you_mean(self.format, FORMATS)
            raise ConfigError(f"--format: '{self.format}' is not a format. {advice}")
        if self.dtype not in ("float32", "bfloat16", "float16"):
            raise ConfigError(f"--dtype must be float32, bfloat16 or float16, not '{self.dtype}'.")
        if self.format == "jax" and not self.input_shape:
            raise ConfigError("--format jax needs --input-shape, such as 1,128 or batch,128.")
        if self.format != "jax" and (self.input_shape or self.input_dtype or self.platform):
            raise ConfigError("--input-shape, --input-dtype and --platform need --format jax.")


def export_checkpoint(
    checkpoint: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any
) -> Exported:
    """Write the folder `output`, whole or not at all, with the options of `raytrain export`."""
    folder, settings = check_output(output), _Options(**options)

    def export(step: Location) -> Exported:
        reader = read_alone(step)
        if reader.meta["config"].get("loop"):
            raise ConfigError(
                f"{step} holds the state of a `loop`, and raytrain knows no model in it. Read it "
                "with rt.load_state."
            )
        with lazy_weights(reader, settings.ema) as weights, open_output(folder) as files:
            _write(reader, weights, files, settings)
        return Exported(folder, reader.meta["step"], files.names)

    return first_whole(find_candidates(os.fspath(checkpoint)), export, warn=True)[1]


def _write(reader: StepReader, weights: Weights, output: Output, options: _Options) -> None:
    saved, dtype, packed = reader.meta["config"], options.dtype, reader.read_file(MODEL_FILES)
    pretrained, serving = model_files.unpack(packed) if packed else ({}, None)
    with remembering(pretrained):
        skeleton, weights = rebuild(
            saved, weights, options.job, needed=options.format != "safetensors"
        )
    model = skeleton.abstract_model if skeleton else None
    record = _record(reader, options.ema)
    metadata = {f"raytrain_{key}": str(value) for key, value in record.items() if value is not None}
    contents: dict[str, bytes] = {}
    if options.format == "jax":
        assert skeleton
        contents["model.jaxexport"] = _jax_function(skeleton, weights, options)
    elif isinstance(model, Decoder):
        serving = serving or serving_files(model, formats_in_config(saved["dataloader_train"]))
        for warning in serving.warnings:
            logger.warning(warning)
        contents = {**serving.contents, CONFIG: _with_dtype(serving.contents[CONFIG], dtype)}
    if options.format == "peft":
        with remembering(pretrained):
            tensors, config = peft.adapter_export(model, weights, reader.meta)
        safetensors_files.write_file(output, peft.WEIGHTS, tensors, dtype, metadata)
        del contents[CONFIG]  # With it, transformers would look for the whole model here.
        contents[peft.CONFIG] = as_json(config)
    elif options.format == "safetensors":
        tensors = model_tensors(model, weights)
        safetensors_files.write_shards(output, tensors, dtype, metadata, options.file_bytes)
    for name, content in {**contents, RECORD: as_json(record)}.items():
        output.write(name, [content])


def _record(reader: StepReader, ema: bool | str) -> dict[str, Any]:
    """The content of `RECORD`: the run, the step and the average that the weights are from."""
    average = ema if isinstance(ema, str) else next(iter(reader.meta.get("ema") or [None]))
    return {"run": owner(reader.step), "step": reader.meta["step"], "ema": average if ema else None}


def _with_dtype(config: bytes, dtype: str) -> bytes:
    """A `config.json` with `dtype` set, under the keys of `transformers` 4 and of 5."""
    return as_json({**json.loads(config), "torch_dtype": dtype, "dtype": dtype})


def _jax_function(skeleton: Skeleton, weights: Mapping[str, Any], options: _Options) -> bytes:
    """The model's forward pass with its weights, serialized by `jax.export`."""

    def is_cast(x: Any) -> bool:
        # Floats of one byte are quantised weights, which keep their type.
        return bool(jnp.issubdtype(x.dtype, jnp.floating)) and x.dtype.itemsize > 1

    def cast(x: Any) -> Any:
        return (
            safetensors_files.cast(np.asarray(x), options.dtype, "the model") if is_cast(x) else x
        )

    widths = ((x, jnp.dtype(options.dtype) if is_cast(x) else x.dtype) for x in weights.values())
    jax_export.check_size(sum(math.prod(x.shape) * kind.itemsize for x, kind in widths))
    arrays = {
        p: shards.wrap_keys(np.asarray(x[()]), skeleton.shapes[p]) for p, x in weights.items()
    }
    model = graph.map_arrays(cast, skeleton.merge(arrays, {}, {}, train=False))
    kind = options.input_dtype or ("int32" if isinstance(model, Decoder) else "float32")
    like = jax_export.input_like(options.input_shape or (), kind)
    return jax_export.serialize(model, like, (options.platform or "cpu").split(","))
