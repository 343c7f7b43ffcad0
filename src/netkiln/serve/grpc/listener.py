"""Runs the service on grpcio's C core, inside the server's own event loop."""

import asyncio
import socket
from typing import Any

import grpc
from grpc._cython import cygrpc

from netkiln.base.errors import InputError
from netkiln.serve.core import Core
from netkiln.serve.grpc.call import Call
from netkiln.serve.grpc.completions import Completions
from netkiln.serve.grpc.errors import GrpcError
from netkiln.serve.grpc.service import PROBES, Service
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.settings import Settings, Tls
from netkiln.serve.unread import UnreadReplies

MAX_CALLS = 4096
STALL_SECONDS = 60  # for a client to read a message, when others need the room that it takes
_ROOM_FOR_PROBES = 256  # a server that fails them is restarted, however many requests it holds
_MAX_UNSEEN_CALLS = 4 * MAX_CALLS  # past these grpcio cancels a call, with no reason given. Its default is 1,000
_ACCEPTED_AT_ONCE = 64


class Listener:
    def __init__(
        self, core: Core, settings: Settings, bound: socket.socket, tls: Tls | None, grace_seconds: float
    ) -> None:
        self._service = Service(core, settings)
        self._settings, self._socket, self._tls, self._grace_seconds = settings, bound, tls, grace_seconds
        self._calls: set[Call] = set()
        self._unread = UnreadReplies(settings.max_held_bytes, on_full=self._end_stalled_calls)
        self._is_stopping = False

    async def start(self, max_connections: int = MAX_CALLS) -> None:
        options = {
            b"grpc.so_reuseport": 0,  # or a busy port would be shared in silence
            b"grpc.max_allowed_incoming_connections": max_connections,
            b"grpc.max_receive_message_length": min(self._settings.max_body_bytes, 2**31 - 1),
            b"grpc.server.max_pending_requests": _MAX_UNSEEN_CALLS,
            b"grpc.server.max_pending_requests_hard_limit": _MAX_UNSEEN_CALLS,
            b"grpc.http2.bdp_probe": 0,  # it would let each call send megabytes before its turn to be read
            b"grpc.http2.max_frame_size": 2**20,  # which the probe would have raised
            b"grpc.enable_channelz": 0,
            b"grpc.max_send_message_length": -1,
        }
        if self._settings.grpc_compression:
            options[b"grpc.default_compression_algorithm"] = int(grpc.Compression.Gzip)
        self._server, self._completions = cygrpc.Server(tuple(options.items()), False), Completions()
        self._server.register_completion_queue(self._completions.queue)
        host, port = self._socket.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._socket.close()  # it only kept the port: grpcio makes a socket of its own
        if not self._server.add_http2_port(address.encode(), _credentials(self._tls) if self._tls else None):
            raise InputError(f"cannot listen for gRPC on {address}; choose another port with --grpc-port")
        self._server.start()
        self._completions.start()
        for _ in range(_ACCEPTED_AT_ONCE):
            self._ask_for_call()

    async def stop(self) -> None:
        self._is_stopping = True
        self._service.end_streams()
        has_ended = asyncio.Event()
        self._server.shutdown(self._completions.queue, lambda _: has_ended.set())
        last_resort = asyncio.get_running_loop().call_later(max(1, self._grace_seconds), self._server.cancel_all_calls)
        await has_ended.wait()
        last_resort.cancel()
        self._server.destroy()
        await self._completions.stop()

    def _end_stalled_calls(self) -> None:
        for call in self._calls:
            call.end_if_stalled(STALL_SECONDS)

    def _ask_for_call(self) -> None:
        self._server.request_call(self._completions.queue, self._completions.queue, self._accept)

    def _accept(self, event: Any) -> None:
        if not self._is_stopping:
            self._ask_for_call()
        if not event.success:
            return
        call, method = Call(event, self._calls, self._unread), event.call_details.method.decode(errors="replace")
        try:
            if self._is_stopping:
                raise ServeError("the server is stopping", Status.UNAVAILABLE)
            if len(self._calls) > MAX_CALLS + _ROOM_FOR_PROBES * (method in PROBES):
                problem = f"the server has {MAX_CALLS} calls in progress; try again shortly"
                raise GrpcError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
            self._service.handle(method, call)
        except Exception as error:
            call.fail(error)


def _credentials(tls: Tls) -> Any:
    authority = tls.client_authority.read_bytes() if tls.client_authority else None
    pair = (tls.key.read_bytes(), tls.certificate.read_bytes())
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)._credentials
