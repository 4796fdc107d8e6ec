"""Imports a worker's libraries once for each host, and forks standbys that have them.

Importing takes seconds of the processors that train, and every recovery needs a new standby. That
must still be a real actor: jobs call Ray, and Ray's memory monitor should kill it before the
keeper. So Ray starts a worker as usual, with `fork_hook.py` on its path, which passes its command
here for a fork to carry out. The server starts no backend and never joins Ray, so forking is safe.

The runs of a sweep share a node's servers, and so their first workers are forks too.
"""

import errno
import fcntl
import gc
import hashlib
import importlib
import json
import os
import runpy
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from select import select
from typing import IO

import ray

from raytrain.clock import in_background
from raytrain.host import fork_hook
from raytrain.ray_internals import session_folder

LINGER_SECONDS = 15
"""How long a sweep's server waits for the keeper of another run, before it ends."""


class ForkServer:
    """A keeper's handle on its server. A server ends once no keeper holds the lock beside it."""

    def __init__(self, environment: Mapping[str, str | None], sweep: str | None = None) -> None:
        """JAX reads the worker's `environment` as it is imported. The keepers of one `sweep` that
        have the same environment share a server."""
        self._environment, self._is_shared = environment, sweep is not None
        identity = json.dumps([sweep or secrets.token_hex(), environment], sort_keys=True)
        name = f"raytrain-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
        self._path = Path(session_folder(), name)
        self._lock: IO[str] | None = None
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        if self._is_shared:
            return self._lock is not None and self._path.exists()
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        if self.is_running or sys.platform != "linux":  # macOS's libraries do not survive a fork.
            return
        if self._lock is None:
            self._lock = open(f"{self._path}.lock", "a")  # noqa: SIM115  Held until the keeper ends.
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        if not self._is_shared:
            self._path.unlink(missing_ok=True)
        env = {**os.environ, **self._environment, "PYTHONPATH": os.pathsep.join(sys.path)}
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(str(self._path))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:  # Another keeper was first.
                    return
                raise
            self._path.chmod(0o600)
            listener.listen()
            command = [sys.executable, "-P", "-m", __name__, str(listener.fileno())]
            self._process = subprocess.Popen(
                [*command, str(LINGER_SECONDS * self._is_shared)],
                stdin=subprocess.DEVNULL,
                env={name: value for name, value in env.items() if value is not None},
                pass_fds=[listener.fileno()],
                start_new_session=self._is_shared,
            )
        in_background(self._process.wait)

    def actor_variables(self, folder: Path) -> dict[str, str]:
        """What makes one actor a fork, if the server runs. Its hook goes below `folder`."""
        if not self.is_running:
            return {}
        (site := folder / "site").mkdir()
        shutil.copy(fork_hook.__file__, site / "sitecustomize.py")
        (site / "server").symlink_to(self._path)
        of_job = ray.get_runtime_context().runtime_env.get("env_vars", {}).get("PYTHONPATH")
        rest = of_job or ("${PYTHONPATH}" if os.environ.get("PYTHONPATH") else "")
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), rest]))}


def _is_wanted(lock: str) -> bool:
    """Whether any keeper holds the lock."""
    try:
        with open(lock) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _fork_on_request(listener: socket.socket, linger: float) -> socket.socket:
    """Returns in each child, with its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    path, wanted = listener.getsockname(), time.monotonic()
    while (is_wanted := _is_wanted(f"{path}.lock")) or time.monotonic() - wanted < linger:
        wanted = time.monotonic() if is_wanted else wanted
        if select([listener], [], [], 1)[0]:
            request = listener.accept()[0]
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                return request
            request.close()
    for name in (path, f"{path}.lock"):
        Path(name).unlink(missing_ok=True)
    os._exit(0)


def _become_worker(request: socket.socket) -> None:
    os.setpgid(0, 0)  # Ray kills a worker's whole group, which must not be the keeper's.
    for number, descriptor in enumerate(socket.recv_fds(request, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with request.makefile("rb") as lines:
        sys.argv, environment, directory = json.loads(lines.readline())
    request.sendall(b"f")
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.modules["numpy"].random.seed()  # As in a new process. Python reseeds its own generator.
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if (linger := float(sys.argv[2])) and os.fork():  # Ray kills a keeper's children with it.
        os._exit(0)
    gc.disable()
    importlib.import_module("raytrain.host.rank").warm_up(lambda: True)
    gc.freeze()  # Or each fork's collections would copy every page.
    gc.enable()
    _become_worker(_fork_on_request(socket.socket(fileno=int(sys.argv[1])), linger))
