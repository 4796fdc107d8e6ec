"""Hides the death of JAX's coordinator from a worker, so that it lives to take a salvage.

JAX aborts a process the moment that its connection to rank 0 breaks. So the worker connects through
its keeper, which then stays silent until the worker is killed.
"""

import contextlib
import socket
from functools import partial

from raytrain.clock import in_background
from raytrain.protocol.snapshots import Address


class CoordinatorRelay:
    """Passes bytes between a port on loopback and the coordinator."""

    def __init__(self, coordinator: Address) -> None:
        self._coordinator = coordinator
        self._sockets = [listener := socket.create_server(("127.0.0.1", 0))]
        self.address: Address = listener.getsockname()
        in_background(partial(self._accept, listener))

    def close(self) -> None:
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(worker := listener.accept()[0])
                self._sockets.append(coordinator := socket.create_connection(self._coordinator))
                in_background(partial(_forward, worker, coordinator))
                in_background(partial(_forward, coordinator, worker))


def _forward(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while data := source.recv(2**16):
            target.sendall(data)
