"""One call of ModelStreamInfer.

Responses come in the order of their requests, as Triton's do, but a model that streams sends them as they are made.
"""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import grpc
from tritonclient.grpc import service_pb2

from netkiln.serve.core import Core
from netkiln.serve.grpc.call import Call
from netkiln.serve.grpc.errors import GrpcError
from netkiln.serve.grpc.translation import parse, read_request, write_response
from netkiln.serve.memory import describe_shortage
from netkiln.serve.messages import Request, Response, ServeError, Status
from netkiln.serve.protocol.granting import Granting
from netkiln.serve.protocol.headers import take_headers
from netkiln.serve.protocol.wishes import NO_WISHES, Wishes
from netkiln.serve.unread import SMALL_BYTES

log = logging.getLogger("netkiln.serve")

# Past either of these the stream reads no more requests, which slows the client down.
WINDOW_REQUESTS = 512
WINDOW_BYTES = 16 * 2**20
_MESSAGE_OVERHEAD = 256  # bytes, so that empty responses count too


@dataclass(slots=True, eq=False)
class _Exchange:
    request: Request
    wishes: Wishes = field(default_factory=lambda: NO_WISHES)
    granting: Granting | None = None
    is_decoupled: bool = False
    wants_empty_final: bool = False


@dataclass(slots=True)
class _Outgoing:
    data: bytes | None  # None if there is nothing to say
    error: ServeError | None
    is_final: bool
    held: int = 0  # of the limit on unread replies

    @property
    def size(self) -> int:
        return len(self.data or b"") + _MESSAGE_OVERHEAD


class Stream:
    def __init__(self, core: Core, call: Call) -> None:
        self._core, self._call = core, call
        self._ends_on_error = dict(call.metadata).get("triton_grpc_error") == "true"
        self._running: set[_Exchange] = set()
        self._order: deque[_Exchange] = deque()  # those whose responses must keep their order
        self._early: dict[_Exchange, _Outgoing] = {}  # responses that wait for earlier ones
        self._outbox: deque[_Outgoing] = deque()
        self._unfinished = 0  # requests whose final response has not been written
        self._unsent_bytes = 0
        self._has_work, self._has_room = asyncio.Event(), asyncio.Event()
        self._is_over = False
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(lambda _: self._has_work.set())

    async def run(self) -> None:
        try:
            await self._write()
        finally:
            self._reader.cancel()
            self._abandon()

    def stop_reading(self) -> None:
        self._reader.cancel()

    async def _read(self) -> None:
        while (data := await self._call.read()) is not None:
            self._accept(data)
            while self._unfinished >= WINDOW_REQUESTS or self._unsent_bytes >= WINDOW_BYTES:
                self._has_room.clear()
                await self._has_room.wait()

    async def _write(self) -> None:
        while self._unfinished or not self._reader.done():
            if self._is_over:
                problem = "the stream was ended, since clients have left too many responses unread"
                raise GrpcError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
            if not self._outbox:
                self._has_work.clear()
                await self._has_work.wait()
                continue
            await self._write_one(self._outbox.popleft())
        if self._reader.cancelled():
            raise ServeError("the server is stopping", Status.UNAVAILABLE)
        self._reader.result()

    async def _write_one(self, outgoing: _Outgoing) -> None:
        try:
            if outgoing.error and self._ends_on_error:
                raise outgoing.error
            if outgoing.data is not None:
                await self._call.write(outgoing.data)
        finally:
            self._call.unread.release(outgoing.held)
        self._unsent_bytes -= outgoing.size
        self._unfinished -= outgoing.is_final
        self._has_room.set()

    def _accept(self, data: bytes) -> None:
        exchange = _Exchange(Request(""))
        self._unfinished += 1
        self._running.add(exchange)
        self._order.append(exchange)
        try:
            message = parse(service_pb2.ModelInferRequest, data)
            exchange.request = Request(message.model_name, message.model_version, message.id)  # for an error to name
            exchange.request, exchange.wishes = read_request(message)
            request = exchange.request
            exchange.granting = Granting.if_needed(self._core, request, exchange.wishes)
            take_headers(self._core, request, self._call.metadata, self._core.options.grpc_forwarded)
            if self._core.catalog.find(request.model, request.version).may_stream:
                request.is_unread = lambda: self._unsent_bytes > SMALL_BYTES
                self._order.pop()
                exchange.is_decoupled = True
                exchange.wants_empty_final = message.parameters["triton_enable_empty_final_response"].bool_param
            self._core.submit(request, partial(self._respond, exchange))
        except ServeError as error:
            self._respond(exchange, Response(error=error))
        except MemoryError as shortage:
            refusal = GrpcError(grpc.StatusCode.RESOURCE_EXHAUSTED, describe_shortage(shortage))
            self._respond(exchange, Response(error=refusal))

    def _respond(self, exchange: _Exchange, response: Response) -> None:
        if self._is_over:
            return
        if response.final:
            self._running.discard(exchange)
        outgoing = _outgoing(exchange, response)
        try:
            backlog = self._unsent_bytes if exchange.is_decoupled or not outgoing.error else 0
            outgoing.held = self._call.unread.hold(outgoing.size, backlog)
        except ServeError as error:
            if exchange.is_decoupled:  # it cannot be made to wait for its client, and nothing bounds its responses
                self._abandon()
                return
            outgoing = _outgoing(_Exchange(exchange.request), Response(error=error.with_traceback(None)))
        if exchange.is_decoupled:
            self._outbox.append(outgoing)
        else:
            self._early[exchange] = outgoing
            while self._order and self._order[0] in self._early:
                self._outbox.append(self._early.pop(self._order.popleft()))
        self._unsent_bytes += outgoing.size
        self._has_work.set()

    def _abandon(self) -> None:
        self._is_over = True
        self._reader.cancel()
        self._call.unread.release(sum(each.held for each in (*self._outbox, *self._early.values())))
        self._outbox.clear()
        self._early.clear()
        self._has_work.set()
        while self._running:
            self._running.pop().request.cancel()


def _outgoing(exchange: _Exchange, response: Response) -> _Outgoing:
    if response.is_empty and not response.error and not exchange.wants_empty_final:
        return _Outgoing(None, None, response.final)
    message = service_pb2.ModelStreamInferResponse()
    try:
        if exchange.granting:
            response.outputs = exchange.granting.finish(response.outputs)
        write_response(exchange.request, response, exchange.wishes, message.infer_response)
        if response.error:
            message.error_message = response.error.message.encode(errors="replace") or "the request failed"
        message.infer_response.parameters["triton_final_response"].bool_param = response.final
        return _Outgoing(message.SerializeToString(), response.error, response.final)
    except Exception as error:  # this runs inside the core, which must not see it
        if isinstance(error, MemoryError):
            error = GrpcError(grpc.StatusCode.RESOURCE_EXHAUSTED, describe_shortage(error))
        elif not isinstance(error, ServeError):
            log.exception("a response could not be written")
            error = ServeError(f"the response could not be written: {error}", Status.INTERNAL)
        # Its traceback would keep the outputs for as long as it is unread.
        return _outgoing(_Exchange(exchange.request), Response(error=error.with_traceback(None), final=response.final))
