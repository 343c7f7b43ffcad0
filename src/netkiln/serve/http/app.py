"""A bare ASGI application: it checks the token, reads a body within the limits, and sends what a handler replies."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeAlias, TypeVar

from netkiln.serve.http.calls import PIECE_BYTES, Call, Handler, Reply, encoded_aside, refusal
from netkiln.serve.http.compression import decompress
from netkiln.serve.http.errors import HttpError, too_large
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.protocol import access
from netkiln.serve.settings import Settings
from netkiln.serve.unread import SMALL_BYTES, UnreadReplies

T = TypeVar("T")
Message: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
PROBE_PATHS = ("/v2/health/live", "/v2/health/ready")
SPELLED_HEADERS = "netkiln.spelled_headers"  # in a scope. ASGI's own have their names in lower case


class App:
    def __init__(self, route: Callable[[str, str], Handler], settings: Settings) -> None:
        """`route(method, path)` raises ServeError if there is no handler."""
        self._route, self._token, self._max_body = route, settings.token, settings.max_body_bytes
        self.room = settings.max_held_bytes  # what the bodies in progress leave of their budget
        self.unread = UnreadReplies(settings.max_held_bytes)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            raise ValueError(f"this application serves HTTP, not {scope['type']}")  # how ASGI has one decline
        with ExitStack() as cleanup:
            await self._answer(scope, receive, send, cleanup)

    async def _answer(self, scope: Message, receive: Receive, send: Send, cleanup: ExitStack) -> None:
        path, headers, held = scope["path"].removeprefix(scope.get("root_path", "")), dict(scope["headers"]), 0
        call = Call(headers, b"", scope.get(SPELLED_HEADERS) or scope["headers"], self.unread, cleanup)
        try:
            handler = self.admit(scope["method"], path, headers)
            call.body = await self._receive_body(headers, receive)
            held = self._hold(len(call.body))
            hang_up = asyncio.ensure_future(receive())  # the only message that is left to come
            cleanup.callback(hang_up.cancel)
            reply = await _unless(hang_up, handler(call))
            cleanup.callback(self.unread.release, self.unread.hold(len(reply.body)))
        except Exception as error:
            reply = refusal(error, path)
        finally:
            self.room += held
        call.body = b""  # it is no longer counted, and the client may be slow to read
        if reply.pieces is None:
            await send_reply(await encoded_aside(reply, headers.get(b"accept-encoding", b"")), send)
        else:
            with suppress(ServeError):
                await _unless(hang_up, _send_pieces(reply, reply.pieces, send))

    def admit(self, method: str, path: str, headers: dict[bytes, bytes]) -> Handler:
        """Raises ServeError if a request's head is reason enough to refuse it."""
        token = None if path in PROBE_PATHS else self._token  # probes seldom have one
        if token is not None and not access.is_authorised(headers.get(b"authorization", b""), token):
            raise HttpError(401, access.REFUSAL, (b"www-authenticate", b"Bearer"))
        handler = self._route(method, path)
        if int(headers.get(b"content-length", 0)) > self._max_body:
            raise too_large(self._max_body)
        return handler

    async def _receive_body(self, headers: dict[bytes, bytes], receive: Receive) -> bytes:
        chunks, size = [], 0
        try:
            while True:
                message = await receive()
                if message["type"] != "http.request":
                    raise ServeError("the client hung up")
                chunks.append(message.get("body", b""))
                size += self._hold(len(chunks[-1]))
                if size > self._max_body:
                    raise too_large(self._max_body)
                if not message.get("more_body"):
                    break
        finally:
            self.room += size
        body = b"".join(chunks)
        if b"content-encoding" in headers:
            return decompress(body, headers[b"content-encoding"], self._max_body)
        return body

    def _hold(self, size: int) -> int:
        if size > self.room:
            raise ServeError("the server holds as much request data as it may; try again later", Status.UNAVAILABLE)
        self.room -= size
        return size


async def send_reply(reply: Reply, send: Send) -> None:
    """`send` waits while the client is behind, so this returns only when little is left unread."""
    length, body = (b"content-length", b"%d" % len(reply.body)), reply.body
    await send({"type": "http.response.start", "status": reply.code, "headers": [*reply.headers, length]})
    if len(body) > SMALL_BYTES:
        for start in range(0, len(body), PIECE_BYTES):
            await send({"type": "http.response.body", "body": body[start : start + PIECE_BYTES], "more_body": True})
        body = b""
    await send({"type": "http.response.body", "body": body})


async def _send_pieces(reply: Reply, pieces: AsyncIterator[bytes], send: Send) -> None:
    await send({"type": "http.response.start", "status": reply.code, "headers": list(reply.headers)})
    async for piece in pieces:
        if piece:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body", "body": b""})


async def _unless(hang_up: asyncio.Future[Any], handling: Awaitable[T]) -> T:
    work = asyncio.ensure_future(handling)
    try:
        await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ServeError("the client hung up", Status.CANCELLED)
        return work.result()
    finally:
        work.cancel()
