"""Runs an ASGI application on uvicorn, inside the server's own event loop."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator
from functools import partial

import uvicorn

from netkiln.serve.http.admission import MAX_CONNECTIONS, Admission
from netkiln.serve.http.app import App
from netkiln.serve.http.connection import Connection
from netkiln.serve.http.handshake import Handshakes
from netkiln.serve.settings import Tls

STALL_SECONDS = 60  # for a client that neither finishes its request nor reads its reply


class Listener(uvicorn.Server):
    def __init__(self, app: App, bound: socket.socket, tls: Tls | None, grace_seconds: float) -> None:
        authority = tls.client_authority if tls else None
        self._admission = Admission()
        config = uvicorn.Config(
            app,
            http=partial(Connection, admission=self._admission),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_graceful_shutdown=max(1, round(grace_seconds)),
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
            ssl_ca_certs=str(authority) if authority else None,
            ssl_cert_reqs=ssl.CERT_REQUIRED if authority else ssl.CERT_NONE,
        )
        super().__init__(config)
        self._socket = bound
        self._accepting: asyncio.Task[None] | None = None

    async def start(self, max_connections: int = MAX_CONNECTIONS) -> None:
        self._admission.limit = max_connections
        self._socket.listen(self.config.backlog)
        self.config.load()
        if self.config.ssl:
            connect = partial(
                Connection, config=self.config, server_state=self.server_state, app_state={}, admission=self._admission
            )
            handshakes = Handshakes(connect, self.config.ssl, self._admission)
            self._accepting = asyncio.create_task(handshakes.accept_from(self._socket))
        self._serving = asyncio.create_task(self.serve([] if self._accepting else [self._socket]))

    async def stop(self) -> None:
        self.should_exit = True
        if self._accepting:
            self._accepting.cancel()
        await self._serving

    async def on_tick(self, counter: int) -> bool:
        if counter % round(10 * STALL_SECONDS) == 0:  # uvicorn ticks ten times a second
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.end_if_stalled()
        return await super().on_tick(counter)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process has several listeners, and stops them itself."""
        yield
