"""The server's end of a socket to a model's process.

It is not an asyncio transport, since one of those drops what it has yet to read when a write fails, and a process's
last replies must outlive it.
"""

import asyncio
import socket
from collections.abc import Callable

from netkiln.serve.python import wire


class Link:
    def __init__(
        self, connection: socket.socket, on_message: Callable[[wire.Message], None], on_hangup: Callable[[], None]
    ) -> None:
        self._socket, self._on_message, self._on_hangup = connection, on_message, on_hangup
        self._loop = asyncio.get_running_loop()
        self._decoder = wire.Decoder()
        self._unsent = bytearray()
        self._is_blocked = self._is_closed = False
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self._read)

    def send(self, message: wire.Message) -> None:
        """Sends it together with whatever else this turn of the loop has for the process."""
        if not self._is_closed:
            data = wire.encode(message)
            if not self._unsent:
                self._loop.call_soon(self._write)
            self._unsent += data

    def send_now(self, message: wire.Message) -> None:
        if not self._is_closed:
            self._unsent += wire.encode(message)
            self._write()

    def close(self) -> None:
        """First delivers what has already arrived."""
        while not self._is_closed and self._read():
            pass
        self._release()

    def _release(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._unsent.clear()

    def _read(self) -> bool:
        try:
            data = self._socket.recv(wire.READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        try:
            messages = self._decoder.feed(data)
        except MemoryError:  # the rest of the stream has no meaning, so the process must be replaced
            self._decoder, data = wire.Decoder(), b""
        if not data:
            self._release()
            self._on_hangup()
            return False
        for message in messages:
            self._on_message(message)
        return True

    def _write(self) -> None:
        if not self._unsent:
            return
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the reader sees the hang-up
            self._unsent.clear()
        if self._is_blocked != bool(self._unsent):
            self._is_blocked = not self._is_blocked
            if self._is_blocked:
                self._loop.add_writer(self._socket.fileno(), self._write)
            else:
                self._loop.remove_writer(self._socket.fileno())
