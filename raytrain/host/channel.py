"""A worker's end of the conversation with its keeper."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Collection
from typing import Any, assert_never

from raytrain.clock import in_background
from raytrain.errors import StorageError
from raytrain.protocol import commands, messages
from raytrain.protocol.gate import Gate


class Channel:
    """Carries out the keeper's commands on one thread, while others send and flush."""

    def __init__(
        self,
        send: Callable[[messages.WorkerMessage | messages.BufferMessage], None],
        gate: Gate,
        new_queue: Callable[[], Any] = queue.SimpleQueue,
        in_background: Callable[[Callable[[], None]], None] = in_background,
    ) -> None:
        self._in_background = in_background
        self.send, self.gate, self._new_queue = send, gate, new_queue
        self.assignment: queue.SimpleQueue[commands.Assignment] = new_queue()
        self._answers: dict[int, queue.SimpleQueue[Any]] = {}
        self._salvage: Callable[[Collection[int]], None] = lambda absent: None
        self._numbers = itertools.count()

    def flush(self, records: bool = True) -> None:
        """Have the driver confirm the lease and, with `records`, store all that it was sent."""
        if error := self.ask(lambda number: messages.Flush(number, records)):
            raise StorageError(error)

    def ask(self, question: Callable[[int], Any]) -> Any:
        """Send the message that `question` makes with a new number, and wait for its answer."""
        answer = self._answers[number := next(self._numbers)] = self._new_queue()
        self.send(question(number))
        return answer.get()

    def offer_salvage(self, salvage: Callable[[Collection[int]], None]) -> None:
        self._salvage = salvage

    def _run_salvage(self, absent: Collection[int]) -> None:
        with contextlib.suppress(Exception):  # The devices may be past reading.
            self._salvage(absent)
        self.send(messages.SalvageDone())

    def obey(self, command: commands.WorkerCommand) -> None:
        match command:
            case commands.Assignment():
                self.assignment.put(command)
            case commands.Hold():
                self.send(messages.Held(self.gate.hold(), self.gate.next_finish))
            case commands.Decide(step, orders):
                self.gate.decide(step, orders)
            case commands.Flushed(number=number, error=error):
                self._answers.pop(number).put(error)
            case commands.BufferAnswer(request, number):
                self._answers.pop(request).put(number)
            case commands.Salvage(absent):
                self._in_background(lambda: self._run_salvage(absent))
            case _:
                assert_never(command)
