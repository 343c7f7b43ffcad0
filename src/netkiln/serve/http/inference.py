"""The handler of one model's /infer."""

import asyncio
from collections.abc import Callable

from netkiln.serve.core import Core
from netkiln.serve.http.aside import ASIDE_BYTES, read_aside
from netkiln.serve.http.calls import Call, Headers, Reply, refusal
from netkiln.serve.http.reading import read_raw_request, read_request
from netkiln.serve.http.responses import take_http_headers
from netkiln.serve.http.writing import write_response
from netkiln.serve.messages import Request, Response, ServeError
from netkiln.serve.protocol.granting import Granting
from netkiln.serve.protocol.tensors import brief
from netkiln.serve.protocol.wishes import NO_WISHES, Wishes

_HEADER_LENGTH = b"inference-header-content-length"
_BINARY = (b"content-type", b"application/octet-stream")


class Inference:
    def __init__(self, core: Core, name: str, version: str) -> None:
        self._core, self._name, self._version = core, name, version
        self._reads_headers = bool(core.options.http_forwarded or core.tracing.is_exporting)

    async def __call__(self, call: Call) -> Reply:
        header_length = _header_length(call.headers)
        json_bytes = len(call.body) if header_length is None else header_length
        if json_bytes < ASIDE_BYTES:
            request, wishes = self._read(call.headers, call.body)
        else:
            self._core.catalog.find(self._name, self._version)
            arguments = self._name, self._version, call.body, header_length
            request, wishes = await read_aside(json_bytes, read_request, *arguments)
        granting = Granting.if_needed(self._core, request, wishes)
        take_http_headers(self._core, request, call.fields)
        future: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        self._core.submit(request, lambda each: None if future.done() else future.set_result(each), is_stream=False)
        try:
            response = await future
        except asyncio.CancelledError:
            request.cancel()
            raise
        if json_bytes < ASIDE_BYTES:
            return _reply(request, response, wishes, granting)
        return await asyncio.to_thread(_reply, request, response, wishes, granting)  # it is likely to be large too

    def start(
        self, headers: dict[bytes, bytes], fields: Headers, body: bytes, send: Callable[[Reply], None]
    ) -> Request:
        """Raises `ServeError` if the request is refused. Otherwise it calls `send` once, perhaps before it returns."""
        request, wishes = self._read(headers, body)
        granting = None if wishes is NO_WISHES else Granting.if_needed(self._core, request, wishes)
        if self._reads_headers:
            take_http_headers(self._core, request, fields)
        self._core.submit(request, lambda response: send(_reply(request, response, wishes, granting)), False)
        return request

    def _read(self, headers: dict[bytes, bytes], body: bytes) -> tuple[Request, Wishes]:
        model = self._core.catalog.find(self._name, self._version)
        header_length = _header_length(headers) if _HEADER_LENGTH in headers else None
        if header_length == 0:
            return read_raw_request(self._name, self._version, body, model.signature)
        return read_request(self._name, self._version, body, header_length)


def _reply(request: Request, response: Response, wishes: Wishes, granting: Granting | None) -> Reply:
    if response.error:
        return refusal(response.error)
    try:
        if granting:
            response.outputs = granting.finish(response.outputs)
        text, length = write_response(request, response, wishes)
    except Exception as error:
        return refusal(error)
    return Reply(text) if length is None else Reply(text, (_BINARY, (_HEADER_LENGTH, b"%d" % length)))


def _header_length(headers: dict[bytes, bytes]) -> int | None:
    if (text := headers.get(_HEADER_LENGTH)) is None:
        return None
    if not text.isdigit() or len(text) > 20:
        raise ServeError(f"Inference-Header-Content-Length must be a byte count, not {brief(text.decode('latin-1'))}")
    return int(text)
