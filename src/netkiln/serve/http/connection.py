"""One client's connection."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from netkiln.serve.http.admission import Admission
from netkiln.serve.http.app import PROBE_PATHS, SPELLED_HEADERS, App, Message, Receive, Send, send_reply
from netkiln.serve.http.calls import COMPRESSED_ASIDE, PIECE_BYTES, Reply, encoded, refusal
from netkiln.serve.http.shortcut import MAX_PLAIN_BYTES, PlainHead, head_of, plain_head
from netkiln.serve.messages import Request, ServeError, Status
from netkiln.serve.unread import SMALL_BYTES

MAX_HEAD_BYTES = 2**16
IDLE_CHECKS = 10  # calls of `end_if_stalled` for which a client that owes nothing may stay silent
_UNSENT_BYTES = 2**16  # in the kernel, which would otherwise hide for megabytes that a client has stopped reading
_MAX_UNREAD_BYTES = 2 * MAX_PLAIN_BYTES  # enough for a head and a body


class GuardedConnection(HttpToolsProtocol):
    """Adds what uvicorn lacks: a limit on headers, one on connections that spares probes, and an end for stalls."""

    def __init__(self, *arguments: Any, admission: Admission, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._admission, self._is_admitted = admission, False
        self._running: RequestResponseCycle | None = None  # `cycle` may be a later one, in a pipeline
        self._head_bytes = 0  # read since the body last grew or a message ended
        self._is_in_message = False
        self._silent_checks, self._unsent = -1, 0  # -1 if the client has been heard since the last check

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._is_admitted = self._admission.admit(self, transport.abort)
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    def resume_writing(self) -> None:
        self._silent_checks = -1
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._admission.forget(self)
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()

    def data_received(self, data: bytes) -> None:
        self._silent_checks = -1
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._is_in_message = True
        super().on_message_begin()
        self._spelled: list[tuple[bytes, bytes]] = []
        self.scope[SPELLED_HEADERS] = self._spelled  # type: ignore[literal-required]

    def on_header(self, name: bytes, value: bytes) -> None:
        self._spelled.append((name, value.rstrip(b" \t")))
        super().on_header(name, value)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes, self._is_in_message = 0, False
        super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        self._is_admitted = self._is_admitted or self._admission.admit(self, self.transport.abort)
        if not self._is_admitted:
            cycle.keep_alive = False
            app = app if cycle.scope["path"] in PROBE_PATHS else self._turn_away
        super()._start_asgi_task(cycle, app)

    async def _turn_away(self, scope: Message, receive: Receive, send: Send) -> None:
        problem = f"the server has its limit of {self._admission.limit} connections; try again later"
        await send_reply(refusal(ServeError(problem, Status.UNAVAILABLE), scope["path"]), send)

    def timeout_keep_alive_handler(self) -> None:
        """`end_if_stalled` does this, for clients that uvicorn does not hear from too."""

    def end_if_stalled(self) -> None:
        """Stalled means that the client owes something, and nothing has moved since the last call."""
        unsent = self.transport.get_write_buffer_size()
        has_moved = unsent != self._unsent or (self._owes_reply() and not unsent)
        self._silent_checks, self._unsent = 0 if has_moved else self._silent_checks + 1, unsent
        if self._silent_checks and (unsent or self._is_owed_request()):
            self.transport.abort()
        elif self._silent_checks >= IDLE_CHECKS:
            self.transport.close()

    def _owes_reply(self) -> bool:
        return bool(self._running and not self._running.more_body and not self._running.response_complete)

    def _is_owed_request(self) -> bool:
        return self._is_in_message or self.cycle is None


class Connection(GuardedConnection):
    """Answers plain requests itself, one at a time, whenever uvicorn has nothing in hand."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._application: App = self.config.app  # type: ignore[assignment]
        self._head: PlainHead | None = None  # the latest, which the next is likely to repeat
        self._unread = b""  # the start of a plain request, or what came while one was being answered
        self._held = 0  # the size of the body that is being answered
        self._accept_encoding = b""
        self._request: Request | None = None
        self._unwritten: memoryview | None = None  # the rest of a large reply
        self._counted = 0  # what that reply has of the limit on unread ones

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unread = b""
        if self._request:
            self._request.cancel()
        if self._unwritten is not None:
            self._finish()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.loop.call_soon(self._write_pieces)

    def data_received(self, data: bytes) -> None:
        self._silent_checks = -1
        data, self._unread = self._unread + data, b""
        if self._held:
            self._keep(data)
            return
        is_uvicorns = self._is_in_message or (self.cycle is not None and not self.cycle.response_complete)
        if is_uvicorns or self.flow.write_paused or not self._is_admitted:
            super().data_received(data)
            return
        head = self._head
        if not (head and data.startswith(head.text)):
            head = plain_head(self._application, data)
        if not head or head.body_length > self._application.room:
            super().data_received(data)
            return
        self._head, start = head, len(head.text)
        end = start + head.body_length
        if len(data) < end:
            self._unread = data
            return
        if len(data) > end:
            self._keep(data[end:])
        self._held, self._accept_encoding = head.body_length, head.accept_encoding
        self._application.room -= self._held
        try:
            request = head.inference.start(head.headers, head.fields, data[start:end], self._reply)
        except Exception as error:
            self._send(refusal(error))
        else:
            self._request = request if self._held else None

    def shutdown(self) -> None:
        if self._held:
            self.loop.call_later(0.01, self.shutdown)
        else:
            super().shutdown()

    def _keep(self, pipelined: bytes) -> None:
        self._unread = pipelined
        if len(pipelined) > _MAX_UNREAD_BYTES:
            self.flow.pause_reading()

    def _reply(self, reply: Reply) -> None:
        try:
            self._counted = self._application.unread.hold(len(reply.body))
        except ServeError as error:
            reply = refusal(error)
        if not self._accept_encoding:
            self._send(reply)
        elif len(reply.body) < COMPRESSED_ASIDE:
            self._send(encoded(reply, self._accept_encoding))
        else:
            encoding: asyncio.Future[Reply] = self.loop.run_in_executor(None, encoded, reply, self._accept_encoding)
            encoding.add_done_callback(lambda done: self._send(done.result()))

    def _send(self, reply: Reply) -> None:
        self._request = None
        if self.transport.is_closing():
            self._finish()
        elif len(reply.body) <= SMALL_BYTES:
            self.transport.write(head_of(reply) + reply.body)
            self._finish()
        else:
            self.transport.write(head_of(reply))
            self._unwritten = memoryview(reply.body)
            self._write_pieces()

    def _write_pieces(self) -> None:
        while self._unwritten is not None and not self.flow.write_paused and not self.transport.is_closing():
            piece, self._unwritten = self._unwritten[:PIECE_BYTES], self._unwritten[PIECE_BYTES:]
            if piece:
                self.transport.write(bytes(piece))  # a view would keep the whole body
            else:
                self._finish()

    def _finish(self) -> None:
        self._application.room += self._held
        self._application.unread.release(self._counted)
        self._held, self._counted, self._unwritten = 0, 0, None
        if self._unread:
            self.loop.call_soon(self._go_on)

    def _go_on(self) -> None:
        if self._unread and not self.transport.is_closing():
            if len(self._unread) <= _MAX_UNREAD_BYTES:
                self.flow.resume_reading()
            self.data_received(b"")

    def _owes_reply(self) -> bool:
        return bool(self._held) or super()._owes_reply()

    def _is_owed_request(self) -> bool:
        return bool(self._unread) or self._is_in_message or not (self._head or self.cycle)
