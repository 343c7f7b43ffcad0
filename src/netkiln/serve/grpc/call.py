"""One call, on gRPC's C core."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import grpc
from grpc._cython import cygrpc

from netkiln.serve.grpc.errors import status_of
from netkiln.serve.unread import UnreadReplies

Answering: TypeAlias = Callable[["Call"], Coroutine[Any, Any, bytes | None]]

_OK = grpc.StatusCode.OK


class Call:
    def __init__(self, event: Any, open_calls: set["Call"], unread: UnreadReplies) -> None:
        self._call, self._open_calls, self._has_sent_head = event.call, open_calls, False
        self.metadata: tuple[tuple[str, Any], ...] = event.invocation_metadata
        self.on_cancel: Callable[[], object] | None = None
        self.unread = unread
        self._sending_since: float | None = None
        open_calls.add(self)
        self._call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), self._end)

    @property
    def is_over(self) -> bool:
        return self._call is None

    def receive(self, then: Callable[[bytes | None], None]) -> None:
        """None stands for the end of the client's messages."""
        if self._call is not None:
            self._call.start_server_batch((cygrpc.ReceiveMessageOperation(0),), partial(_deliver, then))

    def finish(self, data: bytes | None = None, code: grpc.StatusCode = _OK, details: str = "") -> None:
        """Raises `ServeError`, and sends nothing, if too many replies are unread."""
        self.on_cancel = None
        held = self.unread.hold(len(data)) if data and not self.is_over else 0
        operations = [] if data is None else [cygrpc.SendMessageOperation(data, 0)]
        operations.append(cygrpc.SendStatusFromServerOperation(None, code.value[0], details.encode(), 0))
        self._send(operations, held)

    def end_if_stalled(self, seconds: float) -> None:
        """gRPC does not tell how much of a message has gone, only when all of it has."""
        if self._call is not None and self._sending_since is not None and monotonic() - self._sending_since > seconds:
            self._call.cancel(grpc.StatusCode.RESOURCE_EXHAUSTED.value[0], b"the client has left a reply unread")

    def fail(self, error: Exception) -> None:
        self.finish(None, *status_of(error))

    def answer_with(self, answering: Answering) -> None:
        """Runs it as a task, which may use `read` and `write`, and which is cancelled if the call is."""

        async def run() -> None:
            try:
                self.finish(await answering(self))
            except Exception as error:
                self.fail(error)

        self.on_cancel = asyncio.create_task(run()).cancel

    async def read(self) -> bytes | None:
        future: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
        self.receive(partial(_settle, future))
        return await future

    async def write(self, data: bytes) -> None:
        future = asyncio.get_running_loop().create_future()
        self._send([cygrpc.SendMessageOperation(data, 0)], future=future)
        await future

    def _send(self, operations: list[Any], held: int = 0, future: asyncio.Future[None] | None = None) -> None:
        if self._call is not None:
            if not self._has_sent_head:
                self._has_sent_head = True
                operations.insert(0, cygrpc.SendInitialMetadataOperation(None, 0))
            self._sending_since = monotonic()
            self._call.start_server_batch(operations, partial(self._on_sent, held, future))

    def _on_sent(self, held: int, future: asyncio.Future[None] | None, event: Any) -> None:
        self._sending_since = None
        self.unread.release(held)
        if future is not None:
            _settle(future, None)

    def _end(self, event: Any) -> None:
        """An end before `finish` counts as a cancellation, whether the client or gRPC itself chose it."""
        on_cancel, self.on_cancel, self._call = self.on_cancel, None, None
        self._open_calls.discard(self)
        if on_cancel:
            on_cancel()


def _deliver(then: Callable[[bytes | None], None], event: Any) -> None:
    then(event.batch_operations[0].message())


def _settle(future: asyncio.Future[Any], result: object) -> None:
    if not future.done():
        future.set_result(result)
