"""A model's calls to the server, from any of its threads.

No thread is set aside for reading, which would cost each call a hop: a waiting thread reads for all of them.
"""

import itertools
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

from netkiln.serve.messages import ASIDE
from netkiln.serve.python import wire
from netkiln.serve.python.channel import Channel
from netkiln.serve.python.direct.calling import Shortcuts
from netkiln.serve.python.flags import Flags

# Set for coroutines that run side by side, each on behalf of its own batch.
task_callers: ContextVar[tuple[str, ...]] = ContextVar("task_callers")


class Caller:
    def __init__(
        self,
        channel: Channel,
        door: socket.socket,
        dismiss_peers: Callable[[], None],
        model: str,
        label: str,
        folder: Path,
        flags: Flags,
    ) -> None:
        self.model, self.label, self.folder, self.flags = model, label, folder, flags
        self.callers: tuple[str, ...] = (label,)  # who waits for the batch that is running
        self.executing_threads: set[int | None] = set()  # of a decoupled model, whose others call aside
        self._channel, self.shortcuts = channel, Shortcuts(door, self._ask_for_socket)
        self._before_first_call: Callable[[], None] | None = dismiss_peers
        self._keys = itertools.count()
        self._replies: dict[int, deque[wire.Reply]] = {}
        self._lock = threading.Lock()
        self._arrival = threading.Condition(self._lock)
        self._is_reading = False
        self._waiting = 0

    def callers_now(self, is_awaited: bool) -> tuple[str, ...]:
        """Who waits for a call that this thread or coroutine makes."""
        if self.executing_threads:
            of_task = task_callers.get(())
            if (is_awaited and of_task) or threading.get_ident() not in self.executing_threads:
                return *of_task[:-1], self.label + ASIDE
        return task_callers.get(self.callers)

    def start(self, kind: str, arguments: wire.Message) -> int:
        if (prepare := self._before_first_call) and kind in (wire.INFER, wire.CONNECT):
            prepare()
            self._before_first_call = None
        key = next(self._keys)
        self._replies[key] = deque()
        self._channel.send((kind, key, arguments))
        return key

    def wait_until_answered(self, key: int) -> deque[wire.Reply]:
        replies = self._replies[key]
        while not replies:
            if self._take_turn(replies):
                self._read()
        return replies

    def wait(self, key: int) -> wire.Reply:
        """The next reply to a call."""
        reply = self.wait_until_answered(key).popleft()
        if reply[-1]:
            del self._replies[key]
        return reply

    def tell(self, kind: str, arguments: wire.Message) -> None:
        self._channel.send((kind, next(self._keys), arguments))

    def cancel(self, key: int) -> None:
        self._channel.send((wire.CANCEL, key, ()))

    def abandon(self, key: int) -> None:
        if self._replies.pop(key, None) is not None:
            self._channel.send_from_finalizer((wire.CANCEL, key, ()))

    def _ask_for_socket(self, model: str, version: str) -> bool:
        _, _, error, _, _ = self.wait(self.start(wire.CONNECT, (model, version)))
        return error is None

    def _take_turn(self, replies: deque[wire.Reply]) -> bool:
        """Waits until there is a reply (False), or it is this thread's turn to read (True)."""
        with self._lock:
            while self._is_reading and not replies:
                self._waiting += 1
                self._arrival.wait()
                self._waiting -= 1
            if replies:
                return False
            self._is_reading = True
            return True

    def _read(self) -> None:
        try:
            for reply in self._channel.receive():
                if (replies := self._replies.get(reply[0])) is not None:
                    replies.append(reply)
        finally:
            with self._lock:
                self._is_reading = False
                if self._waiting:
                    self._arrival.notify_all()


current: Caller | None = None  # None outside the server, as in a model's unit tests
