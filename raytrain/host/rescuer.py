"""The rescuer: a small process that shares a keeper's buffers, and outlives it.

Ray kills a keeper without warning when its driver dies. The rescuer is no child of Ray's. It then
writes the snapshot to storage, and ends within `recovery.rescue_timeout` whatever happens.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from raytrain.clock import in_background
from raytrain.protocol.commands import RescueTarget
from raytrain.snapshot.buffers import Buffer, open_buffers

MODULE = "raytrain.host.rescuer"


class RescuerProcess:
    """A keeper's handle on its rescuer."""

    def __init__(
        self, target: RescueTarget, buffers: Sequence[int], env: Mapping[str, str], directory: str
    ) -> None:
        """`env` and `directory` are the worker's, since they may hold the storage's credentials."""
        self._target, self._buffers, self._env, self._directory = target, buffers, env, directory
        self._connection: Connection | None = None
        self._sending, self._rescuing = threading.Lock(), threading.Lock()

    def prepare(self, attempt: int, hosts: int) -> None:
        with self._sending:
            try:
                (self._connection or self._start()).send((attempt, hosts))
            except OSError:  # It was killed, or ran out of time.
                self._start().send((attempt, hosts))

    def rescue(self) -> str | None:
        with self._rescuing:
            try:
                with self._sending:
                    connection = self._connection or self._start()
                    connection.send(None)
                return connection.recv()
            except (OSError, EOFError):
                return "The rescuer died, or did not finish within recovery.rescue_timeout."

    def _start(self) -> Connection:
        ours, theirs = socket.socketpair()
        env = {**os.environ, **self._env}
        path = [str(Path(__file__).parents[2]), env.get("PYTHONPATH")]
        with theirs:
            first = subprocess.Popen(
                [sys.executable, "-P", "-m", MODULE],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**env, "PYTHONPATH": os.pathsep.join(filter(None, path))},
                pass_fds=self._buffers,
                start_new_session=True,
            )
        in_background(first.wait)
        self._connection = Connection(ours.detach())
        self._connection.send((self._target, self._buffers, self._directory))
        return self._connection


def _rescue(
    target: RescueTarget, order: tuple[int, int], buffers: Sequence[Buffer], patience: float
) -> str | None:
    """Write the snapshot to storage, and return what went wrong.

    `order` is the attempt and its number of hosts. An outage gets up to `patience` seconds.
    """
    if not any(buffer.label for buffer in buffers):
        return None
    signal.alarm(target.timeout)  # With no handler, this ends the process wherever it is stuck.
    try:
        # Most rescuers never get here, and so stay small.
        from raytrain.snapshot.rescue.writer import write_rescue
        from raytrain.storage.outages import OutagePolicy

        with OutagePolicy(patience, lambda why: None):
            write_rescue(target, *order, buffers)
    except Exception as error:
        return str(error) or repr(error)
    finally:
        signal.alarm(0)
    return None


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # A machine that shuts down sends these to all.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if os.fork():  # Ray kills a keeper's children with it.
        os._exit(0)
    keeper = Connection(0)
    target, descriptors, directory = keeper.recv()
    with contextlib.suppress(OSError):
        os.chdir(directory)
    buffers, order, is_done = open_buffers(descriptors), (0, 0), True
    with contextlib.suppress(EOFError, OSError):
        while True:
            if message := keeper.recv():
                order, is_done = message, False
            else:
                error = _rescue(target, order, buffers, patience=0)
                is_done = error is None
                keeper.send(error)
    if not is_done:
        _rescue(target, order, buffers, target.patience)
    os._exit(0)  # No library's thread may keep it alive.


if __name__ == "__main__":
    main()
