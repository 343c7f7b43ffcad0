"""The callee's end of direct calls."""

import pickle
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from netkiln.serve.messages import Request, ServeError
from netkiln.serve.python import flags, wire
from netkiln.serve.python.api.control import server
from netkiln.serve.python.channel import Channel, receive_socket
from netkiln.serve.python.execution import Executor
from netkiln.serve.signature import Signature

_GO_THROUGH_SERVER = wire.encode(())
_Layout = dict[str, object]  # datatypes and shapes, by name


def _is_laid_out_like(arrays: wire.PackedArrays, layout: _Layout) -> bool:
    for name, packed in arrays.items():
        if layout.get(name) != packed[:2]:
            return False
    return len(arrays) == len(layout)


def _layout(arrays: wire.PackedArrays) -> _Layout:
    return {name: packed[:2] for name, packed in arrays.items()}


def _warn(output: str, contradiction: str) -> None:
    server().tell(wire.WARN, (output, contradiction))


class Peer:
    """One caller, which makes one call at a time. A call laid out like the last needs no checking."""

    cancelled = memoryview(b"\0")

    def __init__(self, connection: socket.socket, signature: Signature, shared: flags.Flags) -> None:
        self.connection, self._signature, self._numbers = connection, signature, shared.numbers
        self.is_owed_reply = self.is_dismissed = False
        self._admitted = Request(signature.model)
        self._asked_outputs: tuple[str, ...] | None = None
        self._request_layout: _Layout = {}
        self._response_layout: _Layout = {}
        self._started_ns = 0

    def accept(self, message: wire.Message) -> wire.Message | None:
        """The request as the server would send it, or None if it is for the server to say what is wrong with it."""
        callers, request_id, inputs, outputs, parameters = message
        if outputs != self._asked_outputs or not _is_laid_out_like(inputs, self._request_layout):
            request = Request(self._signature.model, inputs=wire.unpack_arrays(inputs), outputs=outputs)
            try:
                self._signature.admit(request)
            except ServeError:
                self._send(_GO_THROUGH_SERVER)
                return None
            request.inputs, self._response_layout = {}, {}
            self._admitted, self._asked_outputs, self._request_layout = request, outputs, _layout(inputs)
        self.is_owed_reply, self._started_ns = True, time.time_ns()
        self._numbers[flags.DIRECT_STARTED] += 1
        return 0, callers, request_id, inputs, self._admitted.outputs, parameters, 0, 0, 0, ""

    def reply(self, replies: list[wire.Reply], batch_ns: int | None = None) -> None:
        for _, outputs, error, parameters, _ in replies:
            if outputs is not None:
                outputs = self._release(outputs)
            numbers, now = self._numbers, time.time_ns()
            place = flags.tally_place(self._admitted.batch_size, error is not None)
            numbers[place + 1] += max(now - self._started_ns, 0)
            numbers[place] += 1
            numbers[flags.LAST_DIRECT_MS] = now // 1_000_000
            numbers[flags.DIRECT_FINISHED] += 1
            self._send(wire.encode((0, outputs, error, parameters, True)))
            self.is_owed_reply = False
            if self.is_dismissed:
                self.dismiss()

    def reply_from_finalizer(self, reply: wire.Reply) -> None:
        self.reply([reply])

    def dismiss(self) -> None:
        self.is_dismissed = True
        if not self.is_owed_reply:
            self._send(_GO_THROUGH_SERVER)
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    def _release(self, outputs: wire.PackedArrays) -> wire.PackedArrays:
        if not _is_laid_out_like(outputs, self._response_layout):
            self._signature.release(self._admitted, wire.unpack_arrays(outputs), _warn)
            self._response_layout = _layout(outputs)
        released = {}
        for name in self._admitted.outputs:
            if name in outputs:
                released[name] = outputs[name]
        return released

    def _send(self, data: bytes) -> None:
        try:  # noqa: SIM105, as `suppress` takes a microsecond
            self.connection.sendall(data)
        except OSError:  # the caller has died
            pass


class Peers:
    def __init__(self, work: Channel, door: socket.socket, shared: flags.Flags) -> None:
        self._work, self._door, self._shared = work, door, shared
        self._peers: dict[int, Peer] = {}
        self._poll = select.poll()
        self._poll.register(work.descriptor, select.POLLIN)
        self._is_open = True
        self.lock = threading.RLock()  # held while a reply is made, too

    def admit(self, signature: bytes) -> None:
        peer = Peer(receive_socket(self._door), pickle.loads(signature), self._shared)
        with self.lock:
            self._peers[peer.connection.fileno()] = peer
            self._poll.register(peer.connection, select.POLLIN)
            if not self._is_open:
                peer.dismiss()

    def dismiss_all(self) -> None:
        with self.lock:
            self._is_open = False
            for peer in self._peers.values():
                peer.dismiss()

    def serve_between_messages(self, executor: Executor) -> Iterator[wire.Message]:
        """The server's messages. Direct calls are served while there are none."""
        while True:
            if not self._peers:
                yield from self._work.receive()
                continue
            for descriptor, _ in self._poll.poll():
                if descriptor == self._work.descriptor:
                    yield from self._work.receive()
                elif request := self._next_request(peer := self._peers[descriptor]):
                    executor.execute([request], peer)

    def _next_request(self, peer: Peer) -> wire.Message | None:
        with self.lock:
            if self._shared.numbers[flags.IS_RETIRED]:
                self.dismiss_all()
            try:
                message = None if peer.is_dismissed else wire.receive_one(peer.connection)
            except ConnectionError:
                message = None
            if message:
                return peer.accept(message)
            self._poll.unregister(peer.connection)
            del self._peers[peer.connection.fileno()]
            peer.connection.close()
            return None
