"""A keeper's handle on one worker or standby: starts it, listens to it, and kills it."""

import contextlib
import secrets
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.engine.allocator import ARENAS
from raytrain.host import vitals
from raytrain.host.fork_server import ForkServer
from raytrain.host.phase_page import PhasePage
from raytrain.host.worker import STACKS_SIGNAL, Worker
from raytrain.protocol.commands import WorkerCommand
from raytrain.protocol.messages import BufferMessage, Failure, Imported, KilledByRay, WorkerMessage
from raytrain.ray_internals import session_folder

OUTPUT_BYTES = 2**16
EXIT_SECONDS = 30


class Owner(Protocol):
    """The keeper. It is called on a thread of the `WorkerProcess`."""

    def hear(
        self, source: Any, message: WorkerMessage | BufferMessage | KilledByRay, at: float
    ) -> None: ...
    def on_exit(self, source: Any) -> None: ...


class WorkerProcess:
    """The handle on one worker or standby.

    They talk over a Unix socket, which keeps what the worker has sent when it dies.
    """

    def __init__(
        self,
        environment: Mapping[str, str | None],
        buffers: Sequence[int],
        forks: ForkServer,
        owner: Owner,
    ) -> None:
        """`buffers` are the file descriptors of the snapshots' memory."""
        self._buffers = buffers
        self.attempt: int | None = None
        self.is_imported = False
        self.ended = threading.Event()
        self._owner = owner
        self._oom_kills = vitals.out_of_memory_kills()
        self._folder = Path(tempfile.mkdtemp(prefix="raytrain-worker-", dir=session_folder()))
        self.page = PhasePage(self._folder / "phase")
        self.page.show("start", 0)
        self._process: psutil.Process | None = None
        self._connection: Connection | None = None
        self._unsent: list[WorkerCommand] = []
        self._lock = threading.Lock()
        self._vital_sign = (0.0, time.monotonic())

        # Socket paths must be short. This one is shorter than those that Ray has there.
        self._socket_path = Path(session_folder(), f"raytrain-{secrets.token_hex(4)}")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._socket_path))
        self._socket_path.chmod(0o600)
        self._listener.listen()
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options: dict[str, Any] = {"scheduling_strategy": here}
        variables = forks.actor_variables(self._folder)
        if arenas := environment.get(ARENAS):  # It is read before any Python runs.
            variables[ARENAS] = arenas
        if variables:
            options["runtime_env"] = {"env_vars": variables}
        self._actor: Any = Worker.options(**options).remote()  # type: ignore[attr-defined]
        self._serving = self._actor.serve.remote(str(self._socket_path), self._folder, environment)
        self._failure: BaseException | None = None
        self._serving.future().add_done_callback(self._on_actor_end)
        threading.Thread(target=self._listen, name="worker-messages", daemon=True).start()

    def send(self, command: WorkerCommand) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._connection is None:
                self._unsent.append(command)
            else:
                self._connection.send(command)

    def _on_actor_end(self, future: Any) -> None:
        """Note why the actor ended: Ray knows of deaths that the socket cannot show or explain."""
        self._failure = error = future.exception()
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            self._owner.hear(self, KilledByRay(str(error)), time.monotonic())

    def _accept(self) -> Connection | None:
        self._listener.settimeout(0.2)
        try:
            while self._failure is None and not self.ended.is_set():
                with contextlib.suppress(TimeoutError):
                    worker = self._listener.accept()[0]
                    socket.send_fds(worker, [b"b"], self._buffers)
                    return Connection(worker.detach())
            return None
        finally:
            self._listener.close()
            self._socket_path.unlink(missing_ok=True)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError, psutil.Error):
            if connection := self._accept():
                self._process = psutil.Process(connection.recv())
                with self._lock:
                    self._connection = connection
                    while self._unsent:
                        connection.send(self._unsent.pop(0))
                while self._has_more(connection):
                    message, at = connection.recv()
                    if isinstance(message, Imported):
                        self.is_imported = True
                    else:
                        self._owner.hear(self, message, at)
        self._owner.on_exit(self)
        self.ended.set()

    def _has_more(self, connection: Connection) -> bool:
        # A child that the worker forked holds the socket open, so an open socket proves nothing.
        while not connection.poll(0.5):
            if self._process is None or vitals.is_gone(self._process):
                return connection.poll(0)
        return True

    def explain_death(self) -> Failure:
        output = self.output().decode(errors="replace")[-8000:]
        killed = vitals.out_of_memory_kills() > self._oom_kills
        kind, cause = vitals.explain_death(output, oom_killed=killed)
        return Failure(kind, cause, f"{self._failure or ''}\n{output}".strip())

    def last_ran(self) -> float:
        """When the process was last seen to run, on the monotonic clock."""
        now = time.monotonic()
        if not self.ended.is_set():  # Kills up to now were of other processes.
            self._oom_kills = vitals.out_of_memory_kills()
        with contextlib.suppress(OSError, psutil.Error):
            if self._process and vitals.processor_time(self._process) == self._vital_sign[0]:
                return self._vital_sign[1]
            self._vital_sign = (vitals.processor_time(self._process) if self._process else 0, now)
        return now

    def stacks(self) -> str:
        """Every Python thread's stack, written by a signal handler that needs no GIL."""
        file = self._folder / "stacks"
        with contextlib.suppress(OSError, psutil.Error):
            if self._process and file.exists():
                self._process.send_signal(STACKS_SIGNAL)
                size, deadline = 0, time.monotonic() + 2
                while time.monotonic() < deadline and (not size or size != file.stat().st_size):
                    size = file.stat().st_size
                    time.sleep(0.05)
                return file.read_text(errors="replace")
        return ""

    def output(self) -> bytes:
        """The end of what the process and its libraries wrote."""
        with contextlib.suppress(OSError), (self._folder / "output").open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - OUTPUT_BYTES))
            return file.read()
        return b""

    def kill(self) -> bool:
        """Kill it and its children. Returns whether it is gone, with all its messages delivered."""
        process = self._process
        if process is None:
            ray.kill(self._actor)
            self.ended.set()
            return True
        with contextlib.suppress(psutil.Error):
            children = process.children(recursive=True)
            for each in (process, *children):
                with contextlib.suppress(psutil.Error):
                    each.send_signal(signal.SIGKILL)
        deadline = time.monotonic() + EXIT_SECONDS
        while not vitals.is_gone(process) and time.monotonic() < deadline:
            time.sleep(0.002)
        return vitals.is_gone(process) and self.ended.wait(EXIT_SECONDS)

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
        self.page.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._actor = self._serving = None
