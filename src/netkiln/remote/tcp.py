"""The client of `netkiln agent`."""

import hashlib
import socket
from contextlib import closing

from netkiln.base.errors import InputError
from netkiln.remote.authentication import prove_to_agent, token_from_environment
from netkiln.remote.channel import SILENCE_SECONDS, Channel, closing_on_failure
from netkiln.remote.detection import Processor
from netkiln.remote.protocol import BoardError, Kind, pack
from netkiln.remote.streams import SocketStream

DEFAULT_PORT = 9090


class TcpTransport:
    def __init__(self, host: str, port: int, seconds: float) -> None:
        self._address, self._seconds = (host, port), min(seconds, SILENCE_SECONDS)
        self._token = token_from_environment()
        if not self._token:
            raise InputError("an agent needs its token. Set NETKILN_TOKEN to the one that it printed or was given.")

    def processor(self) -> Processor:
        channel = self._open()
        with closing(channel.stream):
            channel.send(Kind.DESCRIBE)
            return Processor.decode(channel.receive(Kind.DONE).payload)

    def start(self, program: bytes, seconds: float) -> tuple[Channel, int]:
        channel = self._open()
        channel.seconds = seconds
        with closing_on_failure(channel.stream):
            description = pack(len(program)) + hashlib.sha256(program).digest()
            return channel, channel.offer(Kind.PROGRAM, description, memoryview(program))

    def _open(self) -> Channel:
        try:
            connection = socket.create_connection(self._address, self._seconds)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise BoardError(f"cannot connect: {reason}. Is 'netkiln agent' running there?") from None
        channel = Channel(SocketStream(connection), self._seconds)
        with closing_on_failure(channel.stream):
            prove_to_agent(channel, self._token)
        return channel
