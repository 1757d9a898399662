"""A trainer's end of the socket to its agent."""

import os
import threading
from multiprocessing.connection import Connection
from typing import TypeVar

from reslice._host.assignment import READY, Assignment, Order
from reslice._host.control import events
from reslice._host.threads import wait_to_be_killed

M = TypeVar("M", Assignment, Order)


class AgentLink:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self._lock = threading.Lock()

    def stand_by(self) -> Assignment:
        self._connection.send(READY)
        return self._receive(Assignment)

    def next_order(self) -> Order:
        return self._receive(Order)

    def _receive(self, expected: type[M]) -> M:
        try:
            return expected.model_validate(self._connection.recv())
        except EOFError:  # The agent has died, and the kernel is about to kill this process too.
            wait_to_be_killed()

    def emit(self, event: events.Event) -> None:
        with self._lock:
            self._connection.send(event)
