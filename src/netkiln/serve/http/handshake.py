"""Accepts connections over TLS. The event loop would tell of one only after its handshake, which may never come."""

import asyncio
import socket
import ssl
from collections.abc import Callable

from netkiln.serve.http.admission import Admission

_RETRY_SECONDS = 0.1  # when the process is out of descriptors


class Handshakes:
    def __init__(self, connect: Callable[[], asyncio.Protocol], context: ssl.SSLContext, admission: Admission) -> None:
        self._connect, self._context, self._admission = connect, context, admission
        self._under_way: set[asyncio.Task[object]] = set()

    async def accept_from(self, listening: socket.socket) -> None:
        """Until it is cancelled."""
        listening.setblocking(False)
        try:
            while True:
                try:
                    client, _ = await asyncio.get_running_loop().sock_accept(listening)
                except OSError:
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    self._begin(client)
        finally:
            for handshake in self._under_way:
                handshake.cancel()

    def _begin(self, client: socket.socket) -> None:
        def end(handshake: asyncio.Task[object]) -> None:
            self._under_way.discard(handshake)
            if handshake.cancelled() or handshake.exception():  # the client has gone, or is not to be trusted
                self._admission.forget(connection)

        connection, loop = self._connect(), asyncio.get_running_loop()
        handshake = asyncio.create_task(loop.connect_accepted_socket(lambda: connection, client, ssl=self._context))
        self._under_way.add(handshake)
        handshake.add_done_callback(end)
        self._admission.admit(connection, handshake.cancel)
