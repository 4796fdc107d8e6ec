"""Translates the exceptions of disks, S3 and Google Cloud Storage into raytrain's errors."""

import errno
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from raytrain import errors
from raytrain.redaction import without_secrets
from raytrain.storage import buckets

if TYPE_CHECKING:
    from raytrain.storage.location import Location

DISK_FULL = "The disk is full: free some space, and launch again."
_TRANSIENT_ON_DISK = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT}


def translate(location: "Location", error: Exception, fs: Any, verb: str) -> Exception:
    """The exception to raise in place of `error`, which came from the client `fs` or from a disk.

    `verb` names the operation. A client that found no credentials is dropped, so that the next try
    looks for them again.
    """
    writing = verb in ("write", "move")  # Then "not found" is a failure, not an answer.
    absent = isinstance(error, FileNotFoundError | NotADirectoryError)
    if absent and _bucket_is_missing(location, error, writing):
        return errors.StorageError(
            f"Cannot {verb} {location}: the bucket does not exist. Check its name and "
            "the endpoint, or create it; raytrain never creates a bucket."
        )
    if absent and not writing:
        return FileNotFoundError(errno.ENOENT, "No such file", str(location))
    message = f"Cannot {verb} {location}: {_explain(location, error)}"
    if _is_full(error):
        return errors.StorageFull(message)
    if location.is_local:
        transient = getattr(error, "errno", None) in _TRANSIENT_ON_DISK
    elif _found_no_credentials(location, fs, error):
        buckets.forget_client(fs)
        return errors.CredentialsNotFound(message)
    else:
        transient = _is_transient(error)
    return errors.StorageUnavailable(message) if transient else errors.StorageError(message)


def condition_failed(error: Exception) -> bool:
    """Whether a conditional write found another file than it expected."""
    return isinstance(error, FileExistsError) or _response(error)[0] == 412


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and S3 error code behind an exception."""
    classes = {base.__name__ for cause in _causes(error) for base in type(cause).__mro__}
    if "HttpProcessingError" in classes:  # aiohttp gives 400 to an answer that it cannot parse.
        return None, None
    for cause in _causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return status, response.get("Error", {}).get("Code")
        if isinstance(code := getattr(cause, "code", None), int):
            return code, None
    return None, None


def _denied(error: Exception) -> bool:
    """Whether a request was refused for its credentials or their rights."""
    return (
        isinstance(error, PermissionError)
        or _response(error)[0] in (401, 403)
        or str(error).startswith("Forbidden")  # gcsfs raises a bare OSError.
        or "Credentials" in type(error).__name__
        or type(error).__name__ == "RefreshError"
    )


def _found_no_credentials(location: "Location", fs: Any, error: Exception) -> bool:
    """Whether a request by the client `fs` failed because its lookup of credentials had."""
    names = {type(cause).__name__ for cause in _causes(error)}
    if location.scheme != "gs":
        return "NoCredentialsError" in names
    if "TransportError" in names:  # The server that issues tokens did not answer.
        return True
    # gcsfs goes on anonymously when it finds none, which is enough for a public bucket.
    looked = fs is not None and fs.storage_options["token"] is None
    return looked and fs.credentials.method == "anon" and _denied(error)


def _is_full(error: Exception) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def _bucket_is_missing(location: "Location", error: Exception, writing: bool) -> bool:
    """Whether a "not found" is about the bucket itself."""
    if location.scheme not in buckets.SCHEMES:
        return False
    return writing or _response(error)[1] == "NoSuchBucket" or "bucket does not exist" in str(error)


def _is_transient(error: Exception) -> bool:
    """Whether trying a remote operation again could help."""
    if status := _response(error)[0]:
        return status >= 500 or status in (408, 409, 429) or isinstance(error, TimeoutError)
    mistakes = (ValueError, TypeError, NotImplementedError, FileNotFoundError, IsADirectoryError)
    return not (_denied(error) or isinstance(error, mistakes) or "Param" in type(error).__name__)


def _explain(location: "Location", error: Exception) -> str:
    """Why an operation failed, and what to do about it."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    text = without_secrets(text).rstrip(".")
    if _is_full(error):
        return f"{text}. {DISK_FULL}"
    if not location.is_local and _denied(error):
        whose = location.options.get("credentials") or "the environment"
        return f"access was denied ({text}). Check the credentials from {whose} and their rights."
    return f"{text}."
