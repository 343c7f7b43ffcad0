"""`netkiln agent`: starts the programs that clients with the token send, and passes frames to and from them."""

import hashlib
import logging
import math
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from netkiln.base.errors import Error, InputError
from netkiln.remote.authentication import admit_client
from netkiln.remote.channel import SILENCE_SECONDS, Channel
from netkiln.remote.local import LocalTransport
from netkiln.remote.protocol import BoardError, Frame, Kind, ProtocolError
from netkiln.remote.streams import HangUp, SocketStream, Stream

HANDSHAKE_SECONDS = 5.0
MAX_STRANGERS = 32  # connections that have yet to prove themselves
MAX_CLIENTS = 64
MAX_PROGRAM = 2**28

_log = logging.getLogger(__name__)


class Agent:
    def __init__(self, host: str, port: int, token: str, launcher: Sequence[str] = ()) -> None:
        if not token:
            raise InputError("an agent needs a token")
        self._token, self._machine = token, LocalTransport(launcher)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family)
        except (OSError, OverflowError, TypeError) as error:
            raise InputError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', None) or error}") from None
        self.url = f"tcp://{f'[{host}]' if ':' in host else host}:{self._listener.getsockname()[1]}"
        self.target = self._machine.processor().target
        self._lock = threading.Lock()
        self._threads: dict[Stream, threading.Thread] = {}
        self._strangers: list[Stream] = []
        self._places = threading.BoundedSemaphore(MAX_CLIENTS)

    def serve(self) -> None:
        """Until an exception such as KeyboardInterrupt, which ends every client's program."""
        try:
            while True:
                try:
                    self._accept()
                except OSError:  # out of descriptors, or the client has already gone
                    time.sleep(0.1)
        finally:
            self._listener.close()
            with self._lock:
                threads = list(self._threads.values())
                for stream in self._threads:
                    stream.interrupt()
            for thread in threads:
                thread.join(SILENCE_SECONDS)

    def _accept(self) -> None:
        connection, address = self._listener.accept()
        stream = SocketStream(connection)
        thread = threading.Thread(target=self._attend, args=(stream, address[0]), daemon=True)
        with self._lock:
            # The oldest goes, so that idle connections cannot keep out a client, who needs only a moment.
            if len(self._strangers) >= MAX_STRANGERS:
                self._strangers.pop(0).interrupt()
            try:
                thread.start()
            except RuntimeError:  # out of threads
                stream.close()
                return
            self._strangers.append(stream)
            self._threads[stream] = thread

    def _attend(self, stream: Stream, address: str) -> None:
        client = Channel(stream, HANDSHAKE_SECONDS)
        try:
            try:
                admit_client(client, self._token)
            finally:
                with self._lock, suppress(ValueError):
                    self._strangers.remove(stream)
            if not self._places.acquire(blocking=False):
                raise BoardError(f"the agent already runs {MAX_CLIENTS} models")
            try:
                serve_client(client, self._machine)
            finally:
                self._places.release()
        except HangUp:
            pass
        except Error as error:
            if client.seal:  # strangers do not get to fill the log
                _log.warning("%s: %s", address, error)
            _tell(client, error)
        finally:
            with self._lock:
                del self._threads[stream]
                stream.close()


def serve_client(client: Channel, machine: LocalTransport) -> None:
    """Answers a client that has proved itself."""
    client.seconds = SILENCE_SECONDS
    request = client.receive(Kind.DESCRIBE, Kind.PROGRAM)
    if request.kind == Kind.DESCRIBE:
        client.send(Kind.DONE, machine.processor().encode())
        return
    size, digest = int.from_bytes(request.payload[:8], "little"), request.payload[8:]
    if len(digest) != hashlib.sha256().digest_size or size > MAX_PROGRAM:
        raise ProtocolError(f"a program is named by its SHA-256, and has at most {MAX_PROGRAM:,} bytes")
    path = machine.store.find_program(digest)
    if path is None:
        client.send(Kind.NEED)
        program = bytes(client.receive_data(size))
        if hashlib.sha256(program).digest() != digest:
            raise BoardError("the program does not match its SHA-256")
        path = machine.store.add_program(program)
    runner = machine.launch(path, math.inf)
    with closing(runner.stream):
        client.send(Kind.DONE)
        _relay(client, runner)


def _tell(client: Channel, error: Error) -> None:
    with suppress(BoardError):
        client.write_frame(Frame(Kind.ERROR, str(error).encode(errors="replace")), 1)


def _relay(client: Channel, runner: Channel) -> None:
    """Until either side ends. A client may be idle for any time, but neither side may stop reading for long."""
    failures: list[BoardError] = []

    def pass_requests() -> None:
        try:
            while True:
                frame = client.read_frame(math.inf, math.inf)
                with suppress(HangUp):  # the other direction reports why the runner ended
                    runner.write_frame(frame, SILENCE_SECONDS)
        except BoardError as error:
            failures.append(error)
            runner.stream.interrupt()

    requests = threading.Thread(target=pass_requests, daemon=True)
    requests.start()
    try:
        while True:
            client.write_frame(runner.read_frame(math.inf, math.inf), SILENCE_SECONDS)
    except BoardError as error:
        _tell(client, failures[0] if failures else error)
    finally:
        runner.stream.interrupt()
        requests.join(1)  # closing a socket with unread data could cost the client the last frame
        client.stream.interrupt()
        requests.join()
