"""A checkpoint's weights, for use elsewhere."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from loguru import logger

from raytrain import paths
from raytrain.checkpoint.load import newest_weights
from raytrain.checkpoint.reader import some
from raytrain.config.compare import equivalent
from raytrain.config.core.describe import describe
from raytrain.config.core.lazy import Lazy
from raytrain.config.parse.builder import build_field
from raytrain.distributed import shards
from raytrain.errors import ConfigError, did_you_mean
from raytrain.jobfile.loading import load_config
from raytrain.models import graph, hf_export, jax_export
from raytrain.run.checkpoints import find_candidates, read_meta
from raytrain.trainer.export_tokenizer import export_tokenizer
from raytrain.trainer.model.skeleton import Skeleton
from raytrain.trainer.model.tree_model import make_skeleton

FORMATS = ("safetensors", "jax")


def export_checkpoint(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    ema: bool | str = False,
    format: str = "safetensors",
    dtype: str = "float32",
    job: str | None = None,
    input_shape: str | tuple[int, ...] | None = None,
    input_dtype: str | None = None,
    platform: str | None = None,
) -> Path:
    """Write the folder `output`, whole or not at all, with the options of `raytrain export`."""
    folder = _check_output(output)
    if format not in FORMATS:
        raise ConfigError(f"--format: '{format}' is not a format. {did_you_mean(format, FORMATS)}")
    if dtype not in ("float32", "bfloat16", "float16"):
        raise ConfigError(f"--dtype must be float32, bfloat16 or float16, not '{dtype}'.")
    if format == "jax" and not input_shape:
        raise ConfigError("--format jax needs --input-shape, such as 1,128 or batch,128.")
    if format != "jax" and (input_shape or input_dtype or platform):
        raise ConfigError("--input-shape, --input-dtype and --platform need --format jax.")

    step, weights = newest_weights(find_candidates(os.fspath(checkpoint)), ema)
    saved = read_meta(step)["config"]
    if saved.get("loop"):
        raise ConfigError(
            f"{step} holds the state of a `loop`, and raytrain knows no model in it. Read it with "
            "rt.load_state."
        )
    model = _rebuild(saved, weights, job, needed=format == "jax")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    except OSError as error:
        raise ConfigError(f"-o: cannot write {folder}: {error.strerror}.") from None
    try:
        (draft := scratch / "export").mkdir()
        if model is None or (format == "safetensors" and not isinstance(model, nnx.Module)):
            hf_export.save_arrays(weights, draft, dtype=dtype)
        elif format == "safetensors":
            hf_export.save_safetensors(model, draft, dtype=dtype)
            if hf_export.hf_architecture(model):
                export_tokenizer(model, saved["dataloader_train"], draft)
        else:
            kind = input_dtype or ("int32" if hf_export.hf_architecture(model) else "float32")
            like = jax_export.input_like(input_shape or (), kind)
            data = jax_export.serialize(_cast(model, dtype), like, (platform or "cpu").split(","))
            (draft / "model.jaxexport").write_bytes(data)
        if folder.exists():  # Keep the folder itself: it may be a mount, or a shell may be in it.
            for file in draft.iterdir():
                shutil.move(file, folder)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(scratch)
    return folder


def _check_output(output: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(output):
        raise ConfigError("-o must be a local folder. Export there, then upload it.")
    folder = Path(output).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"-o: {folder} already exists. Give a new or an empty folder.")
    return folder


def _rebuild(
    saved: Mapping[str, Any], weights: Mapping[str, Any], job: str | None, *, needed: bool
) -> Any:
    """The model around the weights. None if its code is not at hand and it can be done without."""
    stored = paths.flatten(weights)
    seed = saved.get("trainer", {}).get("seed", 0)
    given = load_config(job).model if job else None
    try:
        skeleton = make_skeleton(_factory(saved["model"], given), (), "float32", seed)
    except ConfigError as error:
        if job or "pretrained" in saved["model"]:
            raise
        leaves = {path.rpartition("/")[2] for path in stored}
        if needed or any(name.startswith(("lora_", "int8_", "nf4_", "sparse_")) for name in leaves):
            raise ConfigError(
                f"This export needs the model's code: pass its job file with --job. ({error})"
            ) from None
        logger.warning(
            "The model's code is not at hand, so the weights keep their own names and get no "
            "config.json. If it is a built-in decoder, pass its job file with --job."
        )
        return None
    known = skeleton.model_paths
    stored = {path: array for path, array in stored.items() if path not in known.once_stored}
    if omitted := known.once_omitted - stored.keys():
        stored |= _first_arrays(skeleton, seed, omitted)
    likes = {path: like for path, like in skeleton.shapes.items() if path not in skeleton.streams}
    wanted = {path: shards.as_stored(like).shape for path, like in likes.items()}
    for path in sorted(wanted.keys() | stored.keys()):
        found = stored[path].shape if path in stored else None
        if wanted.get(path) != found:
            raise ConfigError(
                f"The model has changed since the checkpoint: '{path}' is "
                f"{wanted.get(path, 'absent')} in it, but {found or 'absent'} in the checkpoint. "
                "Export with the code that trained it."
            )
    stored = {path: shards.wrap_keys(array, likes[path]) for path, array in stored.items()}
    return skeleton.merge(stored, {}, {}, train=False)


def _first_arrays(skeleton: Skeleton, seed: int, wanted: frozenset[str]) -> dict[str, np.ndarray]:
    """Some arrays as the constructor makes them, in the form that a checkpoint would hold."""
    logger.warning(f"Not in the checkpoint, so made by the constructor: {some(sorted(wanted))}")

    def make(seed: jax.Array) -> dict[str, jax.Array]:
        flat = {p: x for part in skeleton.initialize(seed) for p, x in paths.flatten(part).items()}
        return {p: shards.key_data(x) for p, x in flat.items() if p in wanted}

    return jax.device_get(jax.jit(make)(np.uint32(seed)))


def _factory(saved: Mapping[str, Any], given: Lazy | None) -> Lazy:
    """The call that built the model, with the arguments that it had in the run, overrides too."""
    if given is None:
        return build_field(saved, Lazy)

    def restore(value: Any, now: Any) -> Any:
        # Functions and classes of a job file are saved by a bare name, which cannot be imported.
        if isinstance(now, Lazy) and isinstance(value, Mapping) and "_target_" in value:
            named = {k: restore(v, now.kwargs.get(k)) for k, v in value.items() if k != "_target_"}
            return Lazy(value["_target_"] if "." in value["_target_"] else now.target, named)
        if equivalent(value, describe(now)):
            return now
        return build_field({"_target_": "builtins.dict", "value": value}, Lazy).kwargs["value"]

    return restore(saved, given)


def _cast(model: nnx.Module, dtype: str) -> nnx.Module:
    def cast(x: Any) -> Any:
        is_wide = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1  # Not quantised.
        return hf_export.cast_floats(np.asarray(x), dtype, "the model") if is_wide else x

    return graph.map_arrays(cast, model)
