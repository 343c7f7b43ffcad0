"""Frames over a stream, within time limits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from netkiln.remote import protocol
from netkiln.remote.protocol import BoardError, Frame, Kind, ProtocolError, Seal
from netkiln.remote.streams import HangUp, Stream

SILENCE_SECONDS = 30.0  # a runner at work gives signs of life far more often


class Channel:
    def __init__(self, stream: Stream, seconds: float) -> None:
        """`seconds` is how long an answer may take."""
        self.stream, self.seconds = stream, seconds
        self.seal: Seal | None = None
        self.max_payload = protocol.MAX_PAYLOAD
        self._received = bytearray()

    @property
    def _silence(self) -> float:
        return min(self.seconds, SILENCE_SECONDS)

    def send(self, kind: Kind, payload: bytes = b"") -> None:
        try:
            self.write_frame(Frame(kind, payload), self._silence)
        except HangUp:
            self.receive()  # it may have said why
            raise

    def send_data(self, data: memoryview) -> None:
        for start in range(0, len(data), protocol.MAX_DATA):
            self.send(Kind.DATA, data[start : start + protocol.MAX_DATA].tobytes())

    def offer(self, kind: Kind, description: bytes, contents: memoryview) -> int:
        """Sends `contents` only if the other side lacks them, and gives the number of bytes sent."""
        self.send(kind, description)
        if self.receive(Kind.NEED, Kind.DONE).kind == Kind.DONE:
            return 0
        self.send_data(contents)
        self.receive(Kind.DONE)
        return len(contents)

    def receive(self, *expected: Kind) -> Frame:
        deadline = time.monotonic() + self.seconds
        while (frame := self.read_frame(deadline, self._silence)).kind == Kind.BUSY:
            pass
        if frame.kind == Kind.ERROR:
            raise BoardError(protocol.foreign_text(frame.payload))
        if frame.kind not in expected:
            raise ProtocolError(f"a {frame.kind.name} frame came out of turn")
        return frame

    def receive_data(self, size: int) -> bytearray:
        """Memory is taken as the bytes come, not on the other side's word."""
        data = bytearray()
        while len(data) < size:
            piece = self.receive(Kind.DATA).payload
            if not 0 < len(piece) <= size - len(data):
                raise ProtocolError("the data does not have the size that was announced")
            data += piece
        return data

    def write_frame(self, frame: Frame, silence: float) -> None:
        self.stream.write((self.seal.add_tag(frame) if self.seal else frame).encode(), silence)

    def read_frame(self, deadline: float, silence: float) -> Frame:
        while (frame := protocol.take_frame(self._received, self.max_payload)) is None:
            self._received += self.stream.read(min(silence, deadline - time.monotonic()))
        return self.seal.check_tag(frame) if self.seal else frame


@contextmanager
def closing_on_failure(stream: Stream) -> Iterator[None]:
    try:
        yield
    except BaseException:
        stream.close()
        raise
