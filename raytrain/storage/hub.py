"""Downloads from the Hugging Face hub, into this host's cache."""

from pathlib import Path

from raytrain.errors import ConfigError, import_extra


class HubUnreachable(ConfigError):
    """A file is not in the cache, and the hub cannot be asked for it."""


def download(name: str, filename: str, *, prefer_cache: bool) -> Path | None:
    """A file of NAME[@REVISION], or None if it has no such file. Other errors are the client's.

    With `prefer_cache`, what this host knows wins, so that a restart needs no network.
    """
    hub = import_extra("huggingface_hub", "hf", "A Hugging Face name")
    errors = import_extra("huggingface_hub.errors", "hf", "A Hugging Face name")
    repository, _, revision = name.partition("@")
    place = {"repo_id": repository, "filename": filename, "revision": revision or None}
    if prefer_cache and (known := hub.try_to_load_from_cache(**place)) is not None:
        return Path(known) if isinstance(known, str) else None
    try:
        return Path(hub.hf_hub_download(**place))
    except errors.LocalEntryNotFoundError as error:
        raise HubUnreachable(
            f"'{name}' is not a folder, its {filename} is not in the Hugging Face cache, and the "
            "hub cannot be reached. Check the name and the network, or give a folder."
        ) from error
    except errors.EntryNotFoundError:
        return None
