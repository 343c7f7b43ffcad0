"""Content encodings: gzip and deflate."""

import zlib
from functools import lru_cache

from netkiln.serve.http.errors import HttpError, too_large
from netkiln.serve.messages import ServeError
from netkiln.serve.protocol.tensors import brief

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_MAX_MEMBERS = 1024
_PIECE = 2**16  # at a member's end zlib copies whatever else it was given


def decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    """Stops as soon as the result passes `limit`."""
    encoding = encoding.strip().lower()
    if encoding in (b"", b"identity"):
        return body
    if encoding not in _WINDOW_BITS:
        raise HttpError(415, f"the Content-Encoding must be gzip or deflate, not {brief(encoding.decode('latin-1'))}")
    problem = f"the request's body is not valid {encoding.decode()}"
    parts, room, rest = [], limit, memoryview(body)
    for _ in range(_MAX_MEMBERS if encoding == b"gzip" else 1):
        stream = zlib.decompressobj(_WINDOW_BITS[encoding])
        while not stream.eof:
            if not (piece := rest[:_PIECE]):
                raise ServeError(f"{problem}: it ends too soon")
            try:
                parts.append(stream.decompress(piece, room + 1))
            except zlib.error as error:
                raise ServeError(f"{problem}: {error}") from None
            room -= len(parts[-1])
            if room < 0:
                raise too_large(limit, "the request's body, once decompressed,")
            rest = rest[len(piece) - len(stream.unused_data) :]
        if not rest:
            return b"".join(parts)
    raise ServeError(f"{problem}: more data follows its end")


def compress(body: bytes, encoding: bytes) -> bytes:
    return zlib.compress(body, 1, _WINDOW_BITS[encoding])


@lru_cache(maxsize=32)
def preferred_encoding(accept_encoding: bytes) -> bytes | None:
    best, best_weight = None, 0.0
    for choice in accept_encoding.lower().replace(b" ", b"").split(b","):
        encoding, _, weight_text = choice.partition(b";q=")
        try:
            weight = float(weight_text or 1)
        except ValueError:
            continue
        if weight > best_weight and (encoding in _WINDOW_BITS or encoding == b"identity"):
            best, best_weight = encoding, weight
    return None if best == b"identity" else best
