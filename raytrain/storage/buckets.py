"""The fsspec clients of S3 and Google Cloud Storage: credentials, timeouts, conditional writes."""

import configparser
import contextlib
import errno
import json
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.errors import ConfigError, import_extra
from raytrain.redaction import keys_in_use, without_secrets

if TYPE_CHECKING:
    from raytrain.storage.location import Location

SCHEMES = ("s3", "gs")
ALIASES = {"gcs": "gs", "s3a": "s3"}

REQUEST_SECONDS = 30
"""A request that is silent for this long is tried again."""
CONNECT_SECONDS = 5

_OWN_OPTIONS = ("credentials", "endpoint", "region")
_filesystems: dict[str, Any] = {}
_lock = threading.Lock()


def s3_credentials(file: str) -> dict[str, str]:
    """The settings in a JSON file, or in an AWS credentials file, under boto's names."""
    text = _read_credentials(file)
    try:
        if text.lstrip().startswith("{"):
            found = json.loads(text)
        else:
            parser = configparser.ConfigParser(interpolation=None)
            parser.read_string(text)
            names = parser.sections()
            profile = names[0] if len(names) == 1 else os.environ.get("AWS_PROFILE", "default")
            found = dict(parser[profile])
    except (ValueError, KeyError, configparser.Error):
        found = {}  # The parsers' messages quote the file.
    if not (found.get("aws_access_key_id") and found.get("aws_secret_access_key")):
        raise ConfigError(
            f"The credentials file {file} must set aws_access_key_id and aws_secret_access_key, "
            "as JSON or in AWS's format under [default]."
        ) from None
    settings = {name: str(value) for name, value in found.items() if value}
    keys_in_use.update(value for name, value in settings.items() if name.startswith("aws_"))
    return settings


def _read_credentials(file: str) -> str:
    try:
        if (path := Path(file).expanduser()).is_fifo():  # Opening it would wait for a writer.
            raise OSError(errno.ESPIPE, "It is a pipe, not a file")
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ConfigError(
            f"Cannot read the credentials file {without_secrets(file)}: {error.strerror}. "
            "It must be at that path on the driver and on every host."
        ) from None


def s3_settings(location: "Location") -> dict[str, Any]:
    """s3fs's arguments. What is left out follows the standard AWS settings."""
    options = location.options
    file = s3_credentials(options["credentials"]) if options.get("credentials") else {}
    region = options.get("region") or file.get("region_name") or file.get("region")
    return {
        "key": file.get("aws_access_key_id"),
        "secret": file.get("aws_secret_access_key"),
        "token": file.get("aws_session_token"),
        "endpoint_url": options.get("endpoint") or file.get("endpoint_url"),
        "client_kwargs": {"region_name": region or os.environ.get("AWS_REGION")},
        "config_kwargs": {
            "retries": {"total_max_attempts": 1},
            "read_timeout": REQUEST_SECONDS,
            "connect_timeout": CONNECT_SECONDS,
        },
    }


def _gs_settings(location: "Location") -> dict[str, Any]:
    import aiohttp

    options = location.options
    token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None
    if file := options.get("credentials"):
        try:
            json.loads(_read_credentials(file))["type"]
        except (json.JSONDecodeError, KeyError, TypeError):
            raise ConfigError(
                f"The credentials file {file} is not a Google credentials file in JSON."
            ) from None
        token = os.path.expanduser(file)
    return {
        "token": token,
        "endpoint_url": options.get("endpoint"),
        # A bare number would limit the whole transfer, however well it is going.
        "requests_timeout": aiohttp.ClientTimeout(
            total=None, sock_connect=CONNECT_SECONDS, sock_read=REQUEST_SECONDS
        ),
    }


def open_url(location: "Location") -> tuple[Any, str]:
    """The fsspec file system that serves a remote location, and its path there."""
    import fsspec

    options = {k: v for k, v in location.options.items() if k not in _OWN_OPTIONS}
    if location.scheme not in SCHEMES:
        try:
            fs, path = fsspec.url_to_fs(location.url, **options)
        except (ValueError, ImportError) as error:
            raise ConfigError(f"Cannot open {location}: {without_secrets(str(error))}") from None
        fs.invalidate_cache()
        return fs, path

    # A client reads the environment once, and does not survive a fork.
    prefixes = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR")
    environment = sorted((k, os.environ.get(k)) for k in os.environ if k.startswith(prefixes))
    key = repr((location.scheme, location.options, environment, os.getpid()))
    with _lock:
        if key not in _filesystems:
            options |= {"use_listings_cache": False, "skip_instance_cache": True}
            if location.scheme == "s3":
                s3fs = import_extra("s3fs", "s3", "An s3:// URL")
                fs = s3fs.S3FileSystem(**s3_settings(location) | options)
                fs.retries = 1  # `Location` retries; nested retries would multiply.
            else:
                gcsfs = import_extra("gcsfs", "gcs", "A gs:// URL")
                fs = gcsfs.GCSFileSystem(**_gs_settings(location) | options)
            _filesystems[key] = fs
        return _filesystems[key], location.url.partition("://")[2]


def forget_client(fs: Any) -> None:
    """Have `open_url` make a new client in place of `fs`, which looks for credentials only once."""
    with _lock:
        for key in [key for key, client in _filesystems.items() if client is fs]:
            del _filesystems[key]


def remove_empty_folders(fs: Any, path: str) -> None:
    """Remove the folders at and below `path`, which a hierarchical Google bucket keeps."""
    found = fs.find(path, withdirs=True, detail=True)
    folders = {name.rstrip("/") for name, info in found.items() if info["type"] == "directory"}
    for folder in sorted(folders | {path}, reverse=True):
        # The top of a bucket has no "/", and removing it would delete the bucket.
        if "/" in folder and f"{folder}/".startswith(f"{path}/"):
            with contextlib.suppress(Exception):  # Its own permission may be lacking. No harm done.
                fs.rmdir(folder)


def if_unchanged(scheme: str, fs: Any, path: str) -> dict[str, Any]:
    """Arguments for `pipe_file` that make it fail if the file has changed since this call."""
    if scheme not in SCHEMES:
        return {}
    try:
        info = fs.info(path)
    except FileNotFoundError:
        return {"mode": "create"}
    if info["type"] != "file":
        return {"mode": "create"}
    if scheme == "s3":
        return {"IfMatch": info["ETag"]}
    return {"if_generation_match": int(info["generation"])}
