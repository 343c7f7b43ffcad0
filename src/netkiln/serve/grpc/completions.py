"""Brings the events of gRPC's C core to the event loop.

grpc.aio spends two tasks and four wake-ups between threads on each call, which is more than the rest of a small request
costs. It also accepts one call a turn, so an overload piles up where nothing can refuse it.
"""

import asyncio
import threading
from typing import Any

from grpc._cython import cygrpc

_EVENTS_A_TURN = 256  # more calls than a turn of the loop answers, so that a backlog reaches our own limits
_COMPLETE = cygrpc.CompletionType.operation_complete


class Completions:
    """An event's tag is the function to call with it. A thread waits for one event, and the loop takes the rest."""

    def __init__(self) -> None:
        self.queue = cygrpc.CompletionQueue()
        self._loop = asyncio.get_running_loop()
        self._may_wait = threading.Lock()  # held while the loop has the queue
        self._thread = threading.Thread(target=self._wait, name="gRPC events", daemon=True)

    def start(self) -> None:
        self._thread.start()

    async def stop(self) -> None:
        self.queue.shutdown()
        await asyncio.to_thread(self._thread.join)

    def _wait(self) -> None:
        while self._may_wait.acquire() and (event := self.queue.poll()).completion_type == _COMPLETE:
            self._loop.call_soon_threadsafe(self._take, event)
            del event  # it would keep its call, and so the server, from ending

    def _take(self, event: Any = None) -> None:
        is_empty = False
        try:
            if event:
                event.tag(event)
            for _ in range(_EVENTS_A_TURN):
                event = self.queue.poll(0)
                if is_empty := event.completion_type != _COMPLETE:
                    break
                event.tag(event)
        finally:
            if is_empty:
                self._may_wait.release()
            else:
                self._loop.call_soon(self._take)
