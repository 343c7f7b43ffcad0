"""The handler of one model's /infer."""

import asyncio
from collections.abc import Callable

from netkiln.serve.core import Core
from netkiln.serve.http.calls import Call, Reply, refusal
from netkiln.serve.http.reading import read_raw_request, read_request
from netkiln.serve.http.writing import write_response
from netkiln.serve.messages import Request, Response, ServeError
from netkiln.serve.protocol.classification import Classifier
from netkiln.serve.protocol.tensors import brief

_HEADER_LENGTH = b"inference-header-content-length"
_BINARY = (b"content-type", b"application/octet-stream")


class Inference:
    def __init__(self, core: Core, name: str, version: str) -> None:
        self._core, self._name, self._version = core, name, version

    async def __call__(self, call: Call) -> Reply:
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        request = self.start(call.headers, call.body, lambda reply: None if future.done() else future.set_result(reply))
        try:
            return await future
        except asyncio.CancelledError:
            request.cancel()
            raise

    def start(self, headers: dict[bytes, bytes], body: bytes, send: Callable[[Reply], None]) -> Request:
        """Raises `ServeError` if the request is refused. Otherwise it calls `send` once, perhaps before it returns."""
        core, name, version = self._core, self._name, self._version
        model = core.catalog.find(name, version)
        header_length = _header_length(headers[_HEADER_LENGTH]) if _HEADER_LENGTH in headers else None
        if header_length == 0:
            request, wishes = read_raw_request(name, version, body, model.signature)
        else:
            request, wishes = read_request(name, version, body, header_length)
        classify = Classifier(core, request, wishes.classes) if wishes.classes else None

        def respond(response: Response) -> None:
            if response.error:
                send(refusal(response.error))
                return
            try:
                if classify:
                    response.outputs = classify(response.outputs)
                text, length = write_response(request, response, wishes)
                reply = Reply(text) if length is None else Reply(text, (_BINARY, (_HEADER_LENGTH, b"%d" % length)))
            except Exception as error:
                reply = refusal(error)
            send(reply)

        core.submit(request, respond, is_stream=False)
        return request


def _header_length(text: bytes) -> int:
    if not text.isdigit() or len(text) > 20:
        raise ServeError(f"Inference-Header-Content-Length must be a byte count, not {brief(text.decode('latin-1'))}")
    return int(text)
