"""Reads the messages of a few calls at a time.

gRPC tells a message's size only once all of it is in memory, so a flood of large ones cannot be refused by size.
A call that waits its turn holds no more than its flow-control window.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TypeAlias

from netkiln.serve.grpc.call import Call
from netkiln.serve.messages import ServeError, Status

READ_AT_ONCE = 32
TURN_SECONDS = 1.0  # a slower message is still read, but no longer holds up the others
WAIT_SECONDS = 5.0
_CHECK_SECONDS = 0.1

Receiver: TypeAlias = Callable[[Call, bytes | None], None]


class Intake:
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._reading: dict[Call, float] = {}  # each since when
        self._waiting: deque[tuple[Call, float]] = deque()
        self._check: asyncio.TimerHandle | None = None

    def add(self, call: Call) -> None:
        if len(self._reading) < READ_AT_ONCE:
            self._read(call)
        else:
            self._waiting.append((call, monotonic()))
            self._check_later()

    def _read(self, call: Call) -> None:
        self._reading[call] = monotonic()
        call.receive(partial(self._deliver, call))

    def _deliver(self, call: Call, data: bytes | None) -> None:
        self._reading.pop(call, None)
        self._advance()
        if not call.is_over:
            self._receiver(call, data)

    def _advance(self) -> None:
        while self._waiting and len(self._reading) < READ_AT_ONCE:
            call, _ = self._waiting.popleft()
            if not call.is_over:
                self._read(call)

    def _check_later(self) -> None:
        if self._waiting and not self._check:
            self._check = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._end_long_waits)

    def _end_long_waits(self) -> None:
        self._check, now = None, monotonic()
        self._reading = {call: since for call, since in self._reading.items() if now - since < TURN_SECONDS}
        self._advance()
        while self._waiting and now - self._waiting[0][1] > WAIT_SECONDS:
            problem = "the server is sent more data than it can read; try again shortly"
            self._waiting.popleft()[0].fail(ServeError(problem, Status.UNAVAILABLE))
        self._check_later()
