"""A child process that builds a source and reads from it, so that reading holds no trainer's GIL.

It is a new interpreter and no fork, which JAX's threads would not survive. It gets the job's code
as a worker does, sees no accelerator, and dies with its parent.
"""

import contextlib
import ctypes
import mmap
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle
from loguru import logger

from raytrain.data.loading.readers import Progress, Tasks
from raytrain.errors import RaytrainError
from raytrain.storage import outages
from raytrain.tracebacks import user_traceback

_PAGE_BYTES = 256
_PR_SET_PDEATHSIG = 1
_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
_START = f"import sys; sys.path[:] = sys.argv[4:]; import {__name__} as child; child.serve()"


class LoaderCrashed(RuntimeError):
    """A loader's process has died. It counts as an error in the job's code, and is retried."""


class Child:
    """The parent's handle on a loader process, which lives as long as the thread that made it."""

    def __init__(self, code: bytes, opener: bytes, progress: Progress) -> None:
        """`code` is a pickled `CodeBundle`, and `opener` a pickled maker of the source."""
        self._progress = progress
        self._connection, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as file:
            file.truncate(_PAGE_BYTES)
            self._page = mmap.mmap(file.fileno(), _PAGE_BYTES)
            shared = theirs.fileno(), file.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, (os.getpid(), *shared)), *sys.path],
                stdin=subprocess.DEVNULL,
                env=os.environ | _NO_ACCELERATOR,
                pass_fds=shared,
            )
        self._unsent = [(code, opener, outages.timeout())]

    def do(self, task: str, *arguments: Any) -> Any:
        """Run `Tasks.do` in the child, and pass on its progress and warnings meanwhile."""
        try:
            while self._unsent:
                self._connection.send(self._unsent.pop())
            self._connection.send((task, *arguments))
            while True:
                match self._receive():
                    case "result", value:
                        return value
                    case "error", (pickled, text):
                        break
                    case "progress", text:
                        self._progress(text)
                    case "log", (level, text):
                        logger.log(level, text)
        except (EOFError, ConnectionError):
            raise self._crash() from None
        raise _rebuilt(pickled, text)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _receive(self) -> Any:
        # A process that the source has forked would hold the pipe open after a crash.
        while not self._connection.poll(1):
            if self._process.poll() is not None and not self._connection.poll():
                raise EOFError
        return self._connection.recv()

    def _crash(self) -> LoaderCrashed:
        status = self._process.wait()
        how = f"was ended by {_signal_name(-status)}" if status < 0 else f"exited with {status}"
        doing = self._page[:].rstrip(b"\0").decode(errors="replace") or "starting"
        return LoaderCrashed(f"A loader process {how} while {doing}.")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # Most real-time signals have no name.
        return f"signal {number}"


def _rebuilt(pickled: bytes | None, text: str) -> BaseException:
    """The child's exception, with its traceback as a note."""
    try:
        error = pickle.loads(pickled or b"")
    except Exception:  # Its class cannot be made from its arguments.
        error = RuntimeError("A loader process raised an exception.")
    if not isinstance(error, RaytrainError):
        error.add_note(f"In a loader process:\n{text}")
    return error


def serve() -> None:
    """The child's main function."""
    parent, pipe, page_file = map(int, sys.argv[1:4])
    del sys.argv[1:]
    if sys.platform == "linux":  # Elsewhere, the end of the pipe ends it between two reads.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    for number in (signal.SIGINT, signal.SIGTERM):  # The run saves first, and may need more data.
        signal.signal(number, signal.SIG_IGN)
    connection, page, lock = Connection(pipe), mmap.mmap(page_file, _PAGE_BYTES), threading.Lock()

    def send(kind: str, content: Any) -> None:
        with lock:
            connection.send((kind, content))

    def show(doing: str) -> None:
        page[:] = doing.encode()[:_PAGE_BYTES].ljust(_PAGE_BYTES, b"\0")

    logger.remove()
    logger.add(
        lambda line: send("log", (line.record["level"].name, line.record["message"])),
        level="WARNING",
    )
    with contextlib.suppress(EOFError, ConnectionError):
        code, opener, timeout = connection.recv()
        # While it waits for storage it shows signs of life, so the wait is taken for no stall.
        with outages.OutagePolicy(timeout, lambda reason: send("progress", None)):
            _do_tasks(connection, code, opener, send, show)


def _do_tasks(
    connection: Connection,
    code: bytes,
    opener: bytes,
    send: Callable[[str, Any], None],
    show: Callable[[str], None],
) -> None:
    """Answer tasks until the pipe closes. `show` notes what is under way, for a crash report."""
    tasks = None
    while True:
        task = connection.recv()
        try:
            if tasks is None:
                show("opening the source")
                pickle.loads(code).install()
                source = pickle.loads(opener)()
                tasks = Tasks(
                    source,
                    lambda text: send("progress", text),
                    lambda name: show(f"reading {name}"),
                )
            result = tasks.do(*task)
        except Exception as error:
            pickled = None
            with contextlib.suppress(Exception):
                pickled = cloudpickle.dumps(error)
            send("error", (pickled, user_traceback(error)))
        else:
            show("idle")
            send("result", result)
