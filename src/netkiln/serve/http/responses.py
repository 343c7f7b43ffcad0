"""The responses to the requests that one HTTP call has made, for a handler that awaits or streams them."""

import asyncio
from collections.abc import Sequence

from netkiln.serve.core import Core
from netkiln.serve.http.calls import Call
from netkiln.serve.memory import size_of
from netkiln.serve.messages import Request, Response, ServeError
from netkiln.serve.protocol.headers import take_headers

_RESPONSE_OVERHEAD = 256  # bytes, so that empty responses count too


def take_http_headers(core: Core, request: Request, fields: Sequence[tuple[bytes, bytes]]) -> None:
    if (forwarded := core.options.http_forwarded) or core.tracing.is_exporting:
        headers = [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in fields]
        take_headers(core, request, headers, forwarded)


class Responses:
    """It submits all the requests or raises `ServeError`. Whoever makes it must close it."""

    def __init__(self, core: Core, call: Call, requests: Sequence[Request]) -> None:
        self._requests, self._unread = requests, call.unread
        self._queued: list[tuple[int, Response]] = []
        self._arrival = asyncio.Event()
        self._unfinished = set(range(len(requests)))
        self._is_away = False  # whether the handler is busy with what it took last
        self._backlog = self._held = 0
        try:
            for number, request in enumerate(requests):
                take_http_headers(core, request, call.fields)
                request.is_unread = self._is_behind
                core.submit(request, lambda response, number=number: self._receive(number, response))  # type: ignore[misc]
        except BaseException:
            self.close()
            raise

    @property
    def is_over(self) -> bool:
        return not self._unfinished and not self._queued

    async def take(self) -> list[tuple[int, Response]]:
        """Waits for at least one. Each comes with the number of its request."""
        self._is_away = False
        await self._arrival.wait()
        self._arrival.clear()
        taken, self._queued, self._is_away = self._queued, [], True
        self._release()
        return taken

    def close(self) -> None:
        self._unfinished.clear()
        self._release()
        for request in self._requests:
            request.cancel()
        self._requests = ()

    def _is_behind(self) -> bool:
        """A response can arrive while the handler is away only if the client's connection has made it wait."""
        return self._backlog > 0

    def _receive(self, number: int, response: Response) -> None:
        if number not in self._unfinished:
            return
        if self._is_away:
            nbytes = _RESPONSE_OVERHEAD + sum(map(size_of, response.outputs.values()))
            try:
                self._held += self._unread.hold(nbytes, self._backlog)
                self._backlog += nbytes
            except ServeError as error:  # a Python model cannot be made to wait for its client
                response = Response(error=error.with_traceback(None))
                self.close()
        if response.final:
            self._unfinished.discard(number)
        self._queued.append((number, response))
        self._arrival.set()

    def _release(self) -> None:
        self._unread.release(self._held)
        self._backlog = self._held = 0
