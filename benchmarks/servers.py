"""Starts and stops the servers under test, and has a client light enough to load them from Python."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

NETKILN = [sys.executable, "-m", "netkiln", "serve", "--model-repository={repository}"]
NETKILN += ["--http-port={http}", "--grpc-port={grpc}", "--metrics-port={metrics}"]
_START_SECONDS = 300


@dataclass(frozen=True)
class Server:
    pid: int
    http: int
    grpc: int


@contextmanager
def running(command: Sequence[str], repository: Path) -> Iterator[Server]:
    """The command's words may hold {repository}, and {http}, {grpc} and {metrics}: three ports in a row."""
    port = _three_free_ports()
    words = [word.format(repository=repository, http=port, grpc=port + 1, metrics=port + 2) for word in command]
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{words[0]} did not become ready:\n{log.read().decode(errors='replace')}")
                time.sleep(0.1)
            yield Server(process.pid, port, port + 1)
        finally:
            process.terminate()
            try:
                process.wait(45)
            except subprocess.TimeoutExpired:
                process.kill()
                raise


def _three_free_ports() -> int:
    start = 21000 + os.getpid() % 2000 * 3  # so that two processes at once choose different ones
    for first in range(start, 30000, 3):  # below those that the system gives to clients
        with suppress(OSError), ExitStack() as sockets:
            for port in range(first, first + 3):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise RuntimeError("no ports are free")


def _is_ready(port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}/v2/health/ready", timeout=5):
            return True
    except OSError:
        return False


class Client:
    """One HTTP connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def connect(cls, port: int) -> "Client":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    def send(self, path: str, body: bytes = b"", missing_bytes: int = 0) -> None:
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body) + missing_bytes}\r\n\r\n"
        self._writer.write(head.encode() + body)

    async def post(self, path: str, body: bytes = b"") -> tuple[int, bytes]:
        self.send(path, body)
        head = await self._reader.readuntil(b"\r\n\r\n")
        length = int(re.search(rb"(?i)\ncontent-length: *(\d+)", head)[1])
        return int(head.split()[1]), await self._reader.readexactly(length)

    async def events(self, path: str, body: bytes) -> AsyncIterator[tuple[int, bytes]]:
        """The status and the data of each server-sent event, or of a refusal."""
        self.send(path, body)
        head = await self._reader.readuntil(b"\r\n\r\n")
        if length := re.search(rb"(?i)\ncontent-length: *(\d+)", head):
            yield int(head.split()[1]), await self._reader.readexactly(int(length[1]))
            return
        while size := int(await self._reader.readline(), 16):
            for event in (await self._reader.readexactly(size + 2)).split(b"\n\n")[:-1]:
                yield 200, event.removeprefix(b"data: ")
        await self._reader.readline()

    def close(self) -> None:
        self._writer.close()
