"""The actor that trains. It begins as a standby, serves one attempt, and is then killed."""

import faulthandler
import gc
import os
import signal
import socket
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import ray

from raytrain.host.channel import Channel
from raytrain.host.devices import set_environment
from raytrain.host.phase_page import PhasePage
from raytrain.protocol.gate import Gate
from raytrain.protocol.messages import BufferMessage, Imported, WorkerMessage
from raytrain.snapshot.buffers import open_buffers
from raytrain.snapshot.memory import BUFFERS

STACKS_SIGNAL = signal.SIGUSR2


class _Socket:
    """Connects a channel to the keeper."""

    def __init__(self, path: str) -> None:
        with socket.socket(socket.AF_UNIX) as keeper:
            keeper.connect(path)
            self.buffers = open_buffers(socket.recv_fds(keeper, 1, 2 * BUFFERS)[1])
            self._connection = Connection(keeper.detach())
        self._connection.send(os.getpid())
        self._lock = threading.RLock()
        self.channel = Channel(self.send, Gate())
        threading.Thread(target=self._listen, name="keeper-messages", daemon=True).start()

    def send(self, message: WorkerMessage | BufferMessage | Imported) -> None:
        with self._lock:
            self._connection.send((message, time.monotonic()))

    def _listen(self) -> None:
        try:
            while True:
                self.channel.obey(self._connection.recv())
        finally:
            os._exit(1)  # Without its keeper, a worker must not write another byte.


@ray.remote(num_cpus=0)
class Worker:
    """The Ray actor of a worker. It reserves nothing: its keeper holds the host's resources."""

    def serve(self, socket_path: str, folder: Path, environment: Mapping[str, str | None]) -> None:
        """Import, wait for an attempt, and train. It never returns."""
        keeper, page = _Socket(socket_path), PhasePage(folder / "phase")
        channel = keeper.channel
        set_environment(environment)  # JAX reads the platform and the devices as it is imported.
        stacks = (folder / "stacks").open("w")
        faulthandler.register(STACKS_SIGNAL, stacks)

        gc.disable()  # Imports make many lasting objects and little garbage.
        from raytrain.host.output import divert_output

        divert_output(folder / "output")
        from raytrain.host import rank

        rank.warm_up(channel.assignment.empty)
        gc.freeze()
        gc.enable()
        keeper.send(Imported())

        rank.run(channel, page, channel.assignment.get(), keeper.buffers)
        # Exiting would break the other ranks' collectives, and their errors would hide the cause.
        threading.Event().wait()
