"""The files of a Hugging Face model, from a local folder or by name from the hub."""

import json
import re
from pathlib import Path
from typing import Any

from raytrain.errors import ConfigError, import_extra
from raytrain.storage.hub import HubUnreachable, download


def find_file(
    model: str, filename: str, *, prefer_cache: bool = False, must_know: bool = False
) -> Path | None:
    """A local path to one of the model's files, or None if it has no such file.

    A name, which may end in `@REVISION`, is downloaded into this host's Hugging Face cache.
    Offline, a file that was never downloaded counts as absent, unless the caller `must_know`.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@.+)?", model):
        raise ConfigError(
            f"'{model}' is neither a folder on this host nor a Hugging Face name such as "
            "'HuggingFaceTB/SmolLM2-135M'. A folder must be at the same path on every host."
        )
    errors = import_extra("huggingface_hub.errors", "hf", "A Hugging Face name")
    try:
        return download(model, filename, prefer_cache=prefer_cache)
    except HubUnreachable:
        if must_know:
            raise
        return None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, ValueError) as error:
        raise ConfigError(
            f"'{model}' is not a folder, and the Hugging Face hub does not offer it. Check the "
            "name; for a gated or private model, set HF_TOKEN on every host."
        ) from error


def remote_tensor_names(model: str, filename: str) -> list[str]:
    """The tensors in a safetensors file on the hub that this host has not downloaded, or none."""
    if Path(model).expanduser().exists():
        return []
    hub = import_extra("huggingface_hub", "hf", "A Hugging Face name")
    name, _, revision = model.partition("@")
    try:
        if hub.try_to_load_from_cache(name, filename, revision=revision or None) is not None:
            return []
        header = hub.parse_safetensors_file_metadata(name, filename, revision=revision or None)
    except Exception:  # There is no such file or no network, which `find_file` tells apart.
        return []
    return list(header.tensors)


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object from one of a model's files."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return content


def read_config(model: str) -> dict[str, Any]:
    """The model's `config.json`."""
    if (path := find_file(model, "config.json", must_know=True)) is None:
        raise ConfigError(f"'{model}' has no config.json, so it is not a Hugging Face model.")
    return read_json(path)
