"""What a handler is given and what it replies."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeAlias

import orjson

from netkiln.serve.http.compression import compress, preferred_encoding
from netkiln.serve.http.errors import HttpError, code_of
from netkiln.serve.memory import require_memory
from netkiln.serve.openai.errors import openai_error
from netkiln.serve.protocol.errors import for_client
from netkiln.serve.unread import UnreadReplies

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]
JSON: Headers = ((b"content-type", b"application/json"),)
_EVENTS: Headers = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
)
COMPRESSED_ASIDE = 2**18  # a reply of this many bytes is worth a thread
PIECE_BYTES = 2**18  # a body goes out in these, so that what is unread stays where it is counted, even under TLS
_COMPRESSION_COPIES = 2  # zlib's blocks, and their joining


@dataclass(slots=True)
class Call:
    headers: dict[bytes, bytes]
    body: bytes
    fields: Headers = ()  # the headers as they were spelled
    unread: UnreadReplies = field(default_factory=lambda: UnreadReplies(0))
    cleanup: ExitStack = field(default_factory=ExitStack)  # closed once the reply has gone, or the client has


@dataclass(slots=True)
class Reply:
    body: bytes = b""
    headers: Headers = JSON
    code: int = 200
    pieces: AsyncIterator[bytes] | None = None  # in place of a body


Handler: TypeAlias = Callable[[Call], Awaitable[Reply]]


def encoded(reply: Reply, accept_encoding: bytes) -> Reply:
    """Compressed, if the client takes that. Errors stay readable."""
    encoding = preferred_encoding(accept_encoding)
    if encoding is None or reply.code != 200 or not reply.body:
        return reply
    try:
        require_memory(_COMPRESSION_COPIES * len(reply.body))
        return Reply(compress(reply.body, encoding), [*reply.headers, (b"content-encoding", encoding)])
    except MemoryError as error:
        return refusal(error)


async def encoded_aside(reply: Reply, accept_encoding: bytes) -> Reply:
    """Likewise, but a large reply does not hold up the event loop."""
    if len(reply.body) < COMPRESSED_ASIDE or not preferred_encoding(accept_encoding):
        return encoded(reply, accept_encoding)
    return await asyncio.to_thread(encoded, reply, accept_encoding)


def event(data: bytes) -> bytes:
    """A server-sent event. The data has no line break."""
    return b"data: %b\n\n" % data


def event_stream(events: AsyncIterator[bytes]) -> Reply:
    return Reply(headers=_EVENTS, pieces=events)


def error_body(error: Exception) -> bytes:
    message = for_client(error, "a request over HTTP").message
    return orjson.dumps({"error": message.encode(errors="replace").decode() or "the request failed"})


def refusal(error: Exception, path: str = "") -> Reply:
    """In OpenAI's form, if the path is one of theirs."""
    told = for_client(error, "a request over HTTP")
    body = openai_error(told) if f"{path}/".startswith("/v1/") else error_body(told)
    return Reply(body, [*JSON, *(error.headers if isinstance(error, HttpError) else ())], code_of(told))
