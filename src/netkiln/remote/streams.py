"""Byte streams on which nothing waits for ever: a socket, or a child process's standard input and output."""

import math
import os
import select
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from netkiln.base import system
from netkiln.remote.protocol import BoardError, foreign_text

_CHUNK = 2**18
_EXIT_SECONDS = 2


class HangUp(BoardError):
    """The other side has gone."""


class Stream:
    """One thread may read while another writes."""

    def __init__(self, reader: int, writer: int) -> None:
        self._reader, self._writer = reader, writer
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)

    def read(self, seconds: float) -> bytes:
        """At least one byte."""
        while True:
            _wait(self._reader, select.POLLIN, seconds)
            try:
                data = os.read(self._reader, _CHUNK)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            if not data:
                raise HangUp(self._why_it_ended())
            return data

    def write(self, data: bytes, seconds: float) -> None:
        """Gives up after `seconds` with no progress."""
        rest = memoryview(data)
        while rest:
            _wait(self._writer, select.POLLOUT, seconds)
            try:
                rest = rest[os.write(self._writer, rest) :]
            except BlockingIOError:
                continue
            except OSError:
                raise HangUp(self._why_it_ended()) from None

    def interrupt(self) -> None:
        """Makes reads and writes fail, also those that wait in other threads."""
        raise NotImplementedError

    def close(self) -> None:
        """No other thread may be using the stream."""
        raise NotImplementedError

    def _why_it_ended(self) -> str:
        return "the connection was closed or lost"


def _wait(descriptor: int, event: int, seconds: float) -> None:
    poll = select.poll()
    poll.register(descriptor, event)
    if seconds <= 0 or not poll.poll(None if math.isinf(seconds) else 1e3 * seconds):
        raise BoardError("the other side did not answer in time")


class SocketStream(Stream):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection.fileno(), connection.fileno())
        self._socket = connection
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            system.keep_alive(connection)

    def interrupt(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


class ProcessStream(Stream):
    def __init__(self, command: Sequence[str], name: str, *, needs_terminal: bool = False) -> None:
        """Unless it needs the terminal, the process leads a group, so that whatever it starts ends with it."""
        environment = {key: value for key, value in os.environ.items() if key != "NETKILN_TOKEN"}
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                start_new_session=not needs_terminal,
            )
        except OSError as error:
            raise BoardError(f"cannot start {shlex.quote(command[0])}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._pipes = self._process.stdin, self._process.stdout
        super().__init__(self._process.stdout.fileno(), self._process.stdin.fileno())
        self._name, self._leads_group, self._complaints = name, not needs_terminal, b""
        self._listener = threading.Thread(target=self._keep_last_complaints, daemon=True)
        self._listener.start()

    def _keep_last_complaints(self) -> None:
        assert self._process.stderr
        with self._process.stderr as pipe:
            while data := os.read(pipe.fileno(), _CHUNK):
                self._complaints = (self._complaints + data)[-1000:]

    def interrupt(self) -> None:
        if self._process.returncode is None:  # once it is reaped, its number may be another's
            with suppress(OSError):
                (os.killpg if self._leads_group else os.kill)(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        if self._status() is None:
            self.interrupt()
            self._process.wait()

    def _status(self) -> int | None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._process.returncode

    def _why_it_ended(self) -> str:
        status = self._status()
        self._listener.join(0.5)
        if status is None:
            ending = "hung up"
        elif status < 0:
            ending = f"died of signal {-status} ({signal.strsignal(-status)})"
        else:
            ending = f"ended with status {status}"
        complaints = foreign_text(self._complaints)
        return f"{self._name} {ending}" + (f": {complaints}" if complaints else "")
