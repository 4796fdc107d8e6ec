"""Tells TensorStore, Orbax's storage client, how to reach a `Location` with its credentials."""

import contextlib
import functools
import os
import re
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any, TypeVar

from raytrain.errors import (
    ConfigError,
    CredentialsNotFound,
    StorageError,
    StorageFull,
    StorageUnavailable,
)
from raytrain.redaction import without_secrets
from raytrain.storage import buckets, failures, fence, outages
from raytrain.storage.location import Location

T = TypeVar("T")

RETRIES = {"max_retries": 8, "initial_delay": "0.1s", "max_delay": "8s"}

# How TensorStore words its transient faults: of a server, of a network file system, and of a
# connection, unless that is about certificates.
_TRANSIENT = re.compile(
    r"retry attempts failed|^UNAVAILABLE|^DEADLINE_EXCEEDED|Input/output error|Stale file handle"
    r"|CURL error (?!SSL peer|Problem with the SSL)"
)

_google_identity: str | None = None
_first_use = threading.Lock()
"""Guards what is set up once a process, since a save's threads all ask for it at the same time."""


def check_scheme(location: Location) -> None:
    """Refuse a place where TensorStore cannot keep checkpoints."""
    if not location.is_local and location.scheme not in buckets.SCHEMES:
        raise ConfigError(
            f"Checkpoints cannot be kept at {location}. Use a folder, s3:// or gs:// as job.root, "
            "or set checkpoint.save_to_object_store."
        )


def kvstore_spec(folder: Location) -> dict[str, Any]:
    """TensorStore's description of the files below `folder`, which is in a bucket."""
    check_scheme(folder)
    bucket, _, path = folder.url.partition("://")[2].partition("/")
    spec = {"bucket": bucket, "path": f"{path}/" if path else ""}
    return _s3(folder, spec) if folder.scheme == "s3" else _gcs(folder, spec)


def _translate(error: ValueError, task: str) -> StorageError:
    """The exception to raise for a failure of TensorStore, all of which are long `ValueError`s."""
    text = re.split(r" \[(?:source locations|tensorstore_spec)", str(error))[0]
    kind = StorageUnavailable if _TRANSIENT.search(text) else StorageError
    text = without_secrets(text)[:600]
    if "No space left" in text or "quota exceeded" in text:
        return StorageFull(f"Cannot {task}: {text}. {failures.DISK_FULL}")
    return kind(f"Cannot {task}: {text}.")


def transfer(verb: str, location: Location, work: Callable[[], T], *, writes: bool = False) -> T:
    """The result of `work`, which uses TensorStore. A launch repeats it until an outage is over."""

    def attempt() -> T:
        if writes:
            fence.check(location.url)
        try:
            return work()
        except ConfigError:
            raise
        except ValueError as error:
            raise _translate(error, f"{verb} {location}") from None

    done = threading.Event()

    def watch_for_outage() -> None:
        # TensorStore retries a silent server for ten minutes without a word, which looks the same
        # as a large transfer. A small request beside it tells the two apart.
        while not done.wait(outages.NOTICE_SECONDS):
            with contextlib.suppress(StorageError):
                location.exists()

    if writes:  # Out here too, where a wait for the lease counts as a wait for storage.
        fence.check(location.url)
    if outages.timeout():
        threading.Thread(target=watch_for_outage, name="storage-check", daemon=True).start()
    try:
        return outages.retry(attempt, None)
    finally:
        done.set()


def _s3(folder: Location, spec: dict[str, str]) -> dict[str, Any]:
    settings = buckets.s3_settings(folder)
    keys = (settings["key"], settings["secret"], settings["token"])
    if not keys[0]:
        keys = _standard_keys(folder)
    with _first_use:  # A file that the cache did not keep would be closed, and its path reused.
        profile = _profile(*keys)[1]
    client = buckets.open_url(folder)[0].s3.meta
    # Amazon's own endpoint is left to TensorStore, which finds the bucket's region.
    amazon = re.fullmatch(r"https://s3([.-][a-z0-9-]+)?\.amazonaws\.com", client.endpoint_url)
    region = client.region_name if client.region_name not in (None, "aws-global") else "us-east-1"
    return {
        "driver": "s3",
        **spec,
        **({} if amazon else {"endpoint": client.endpoint_url.rstrip("/"), "aws_region": region}),
        "aws_credentials": {
            "type": "profile",
            "profile": "default",
            "credentials_file": profile,
            "config_file": profile,
        },
        "s3_request_retries": RETRIES,
        # TensorStore's stand-in for it, a HEAD with an empty If-Match, never ends on SeaweedFS.
        "use_conditional_write": True,
    }


def _standard_keys(folder: Location) -> tuple[Any, ...]:
    """The key, the secret and the token that the standard AWS settings give."""
    from botocore.exceptions import BotoCoreError, ClientError

    environment = tuple(sorted(pair for pair in os.environ.items() if "AWS_" in pair[0]))
    try:
        return tuple(_standard_credentials(environment).get_frozen_credentials())[:3]
    except (BotoCoreError, ClientError) as error:
        reason = without_secrets(str(error)).rstrip(".")
        raise CredentialsNotFound(
            f"No AWS credentials were found for {folder}: {reason}."
        ) from None


@functools.lru_cache(1)
def _standard_credentials(environment: tuple[tuple[str, str], ...]) -> Any:
    """Credentials from boto's chain, cached by `environment`.

    It knows more sources than TensorStore's, and renews what expires.
    """
    import botocore.session
    from botocore.exceptions import NoCredentialsError

    if (credentials := botocore.session.Session().get_credentials()) is None:
        raise NoCredentialsError  # Unlike None, an exception is not cached.
    return credentials


@functools.lru_cache(16)
def _profile(key: str, secret: str, token: str | None) -> tuple[IO[str], str]:
    """An open AWS credentials file with these keys, and its path.

    TensorStore takes keys only from a file. On Linux this one never touches a disk.
    """
    file: IO[str]
    if hasattr(os, "memfd_create"):
        file = os.fdopen(os.memfd_create("profile"), "w")
        path = f"/proc/self/fd/{file.fileno()}"
    else:
        file = tempfile.NamedTemporaryFile("w")  # noqa: SIM115
        path = file.name
    file.write(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")
    file.write(f"aws_session_token = {token}\n" if token else "")
    file.flush()
    return file, path


def _gcs(folder: Location, spec: dict[str, str]) -> dict[str, Any]:
    """TensorStore's spec for a folder in a Google bucket.

    TensorStore signs in to Google once a process, and the first location to ask decides as whom.
    Other identities can still read, over plain HTTP with a token.
    """
    global _google_identity
    fs = buckets.open_url(folder)[0]
    server = fs.base.removesuffix("/storage/v1/")
    identity = os.path.expanduser(folder.options.get("credentials", ""))
    native = {"driver": "gcs", **spec, "gcs_request_retries": RETRIES}
    with _first_use:
        if _google_identity is None:
            if os.environ.get("STORAGE_EMULATOR_HOST"):
                os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", server)
                os.environ.setdefault("GOOGLE_AUTH_TOKEN_FOR_TESTING", "emulator")
            if identity:
                _sign_in(folder, native, identity)
            _google_identity = identity
    if identity == _google_identity:
        return native
    headers: dict[str, str] = {}
    fs.credentials.apply(headers)
    return {
        "driver": "http",
        "base_url": f"{server}/{spec['bucket']}/",
        "path": spec["path"],
        "headers": [f"{name}: {value}" for name, value in headers.items()],
        "http_request_retries": RETRIES,
    }


def _sign_in(folder: Location, spec: dict[str, Any], file: str) -> None:
    """Have TensorStore load the credentials in `file`, which it does at its first request."""
    import tensorstore as ts

    variable = "GOOGLE_APPLICATION_CREDENTIALS"
    before = os.environ.get(variable)
    os.environ[variable] = file
    try:
        transfer(
            "sign in to", folder, lambda: ts.KvStore.open(spec).result().read("nothing").result()
        )
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before
