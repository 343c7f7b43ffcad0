"""What a handler is given and what it replies."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import orjson

from netkiln.serve.http.compression import compress, preferred_encoding
from netkiln.serve.http.errors import HttpError, code_of
from netkiln.serve.memory import require_memory
from netkiln.serve.protocol.errors import for_client

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]
JSON: Headers = ((b"content-type", b"application/json"),)
COMPRESSED_ASIDE = 2**18  # a reply of this many bytes is worth a thread
PIECE_BYTES = 2**18  # a body goes out in these, so that what is unread stays where it is counted, even under TLS
_COMPRESSION_COPIES = 2  # zlib's blocks, and their joining


@dataclass(slots=True)
class Call:
    headers: dict[bytes, bytes]
    body: bytes


@dataclass(slots=True)
class Reply:
    body: bytes = b""
    headers: Headers = JSON
    code: int = 200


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


def refusal(error: Exception) -> Reply:
    told = for_client(error, "a request over HTTP")
    body = orjson.dumps({"error": told.message.encode(errors="replace").decode() or "the request failed"})
    return Reply(body, [*JSON, *(error.headers if isinstance(error, HttpError) else ())], code_of(told))
