"""Recognises the plain inference requests, which a connection answers without ASGI's task, futures and messages.

Those cost as much as all the rest of a small request. Any other request, and any refusal of a head, is left to the
application.
"""

from dataclasses import dataclass
from urllib.parse import unquote

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from netkiln.serve.http.app import App
from netkiln.serve.http.calls import JSON, Headers, Reply
from netkiln.serve.http.compression import preferred_encoding
from netkiln.serve.http.inference import Inference
from netkiln.serve.messages import ServeError

MAX_PLAIN_BYTES = 2**16  # of a body. A larger one needs flow control, and takes long enough to hide ASGI's cost
_NOT_PLAIN = frozenset([b"content-encoding", b"transfer-encoding", b"expect", b"upgrade"])


@dataclass(slots=True)
class PlainHead:
    text: bytes  # with the blank line
    headers: dict[bytes, bytes]
    fields: Headers  # as they were spelled
    body_length: int
    accept_encoding: bytes  # empty, unless the reply is to be compressed
    inference: Inference


class _Fields:
    def __init__(self) -> None:
        self.url = b""
        self.headers: dict[bytes, bytes] = {}
        self.spelled: list[tuple[bytes, bytes]] = []

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.rstrip(b" \t")
        self.spelled.append((name, value.rstrip(b" \t")))


def plain_head(app: App, data: bytes) -> PlainHead | None:
    """The head with which `data` starts, if it is all there and is that of a plain request."""
    if not data.startswith(b"POST ") or (end := data.find(b"\r\n\r\n", 0, MAX_PLAIN_BYTES)) < 0:
        return None
    text, fields = data[: end + 4], _Fields()
    parser, headers = httptools.HttpRequestParser(fields), fields.headers
    try:
        parser.feed_data(text)
        handler = app.admit("POST", unquote(httptools.parse_url(fields.url).path.decode("ascii")), headers)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade, ServeError, AttributeError, ValueError):
        return None
    length, accepted = int(headers.get(b"content-length", 0)), headers.get(b"accept-encoding", b"")
    stays_open = parser.get_http_version() == "1.1" and parser.should_keep_alive()
    if (
        isinstance(handler, Inference)
        and stays_open
        and 0 < length <= MAX_PLAIN_BYTES
        and _NOT_PLAIN.isdisjoint(headers)
    ):
        return PlainHead(
            text, headers, fields.spelled, length, accepted if preferred_encoding(accepted) else b"", handler
        )
    return None


def head_of(reply: Reply) -> bytes:
    fields = b"content-type: application/json\r\n"
    if reply.headers is not JSON:
        fields = b"".join([b"%b: %b\r\n" % header for header in reply.headers])
    return b"%b%bcontent-length: %d\r\n\r\n" % (STATUS_LINE[reply.code], fields, len(reply.body))
