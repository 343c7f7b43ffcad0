"""The frames that clients, agents and runners exchange. Nothing here reads or writes; `c/wire.h` is its twin.

A frame is "NK", the version (u8), its kind (u8), its payload's length (u32), then the payload. Numbers are
little-endian, and 64 bits wide in a payload. Bytes in bulk follow the frame that announces them, as `DATA` frames.
"""

import hmac
import struct
from enum import IntEnum
from typing import NamedTuple

from netkiln.base.errors import Error

VERSION = 1
MAX_DATA = 2**20
TAG_BYTES = 32  # that end each payload between a client and an agent, once they know each other
MAX_PAYLOAD = MAX_DATA + TAG_BYTES

_MAGIC = b"NK"
_HEADER = struct.Struct("<2sBBI")


class BoardError(Error):
    """A board cannot be reached, or has failed."""


class ProtocolError(BoardError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"the other side does not follow netkiln's protocol: {problem}")


class Kind(IntEnum):
    """Each comment gives the payload, then any answer."""

    ERROR = 0  # text in UTF-8. The sender then hangs up
    DATA = 1
    DONE = 2
    NEED = 3  # asks for the contents of what was offered
    BUSY = 4  # a sign of life, which may come at any time
    # With a runner.
    SETUP = 5  # threads or 0, milliseconds for a request, buffers, kernels, inputs, outputs; then DATA with each
    # tensor's element size and rank -> DONE with the threads, and the bits in a word
    WEIGHTS = 6  # size, CRC-32, SHA-256 (32 bytes) -> perhaps NEED, then DONE
    TENSOR = 7  # position, whether it is given, and if so its shape; then DATA. An input stays until it is replaced
    RUN = 8  # a seed -> a TENSOR for each output, or FAILED
    TIME = 9  # calls, whether to time kernels -> DONE and DATA with a row for each call, or FAILED
    FAILED = 10  # 1 + the position of a check in the manifest, and its two details
    # With an agent.
    CHALLENGE = 11  # a nonce -> PROOF
    PROOF = 12  # from the client a nonce and an HMAC -> PROOF with an HMAC
    DESCRIBE = 13  # -> DONE with the board's CPU in JSON
    PROGRAM = 14  # size, SHA-256 (32 bytes) -> perhaps NEED, then DONE. Later frames pass to and from the program
    # With a runner, for the KV caches of sessions.
    ALLOCATE = 15  # size -> DONE with an address, or 0
    FREE = 16  # address
    COPY = 17  # destination, source, size -> DONE


class Frame(NamedTuple):
    kind: Kind
    payload: bytes = b""

    def encode(self) -> bytes:
        return _HEADER.pack(_MAGIC, VERSION, self.kind, len(self.payload)) + self.payload

    def numbers(self, count: int) -> tuple[int, ...]:
        if len(self.payload) != 8 * count:
            raise ProtocolError(f"a {self.kind.name} frame has {len(self.payload)} bytes, not {8 * count}")
        return struct.unpack(f"<{count}q", self.payload)


def pack(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *(number % 2**64 for number in numbers))


def take_frame(buffer: bytearray, max_payload: int = MAX_PAYLOAD) -> Frame | None:
    """Removes the first frame from `buffer`, if all of it is there. A bad header raises before its payload comes."""
    if not _MAGIC.startswith(buffer[: len(_MAGIC)]):
        raise ProtocolError(f"a frame is garbled, and starts with {bytes(buffer[:24])!r}")
    if len(buffer) < _HEADER.size:
        return None
    _, version, kind, length = _HEADER.unpack_from(buffer)
    if version != VERSION:
        raise ProtocolError(f"it speaks version {version}, not {VERSION}. Use the same netkiln on both sides.")
    if kind >= len(Kind):
        raise ProtocolError(f"a frame is of the unknown kind {kind}")
    if length > max_payload:
        raise ProtocolError(f"a frame of {length:,} bytes is over the limit of {max_payload:,}")
    if len(buffer) < (end := _HEADER.size + length):
        return None
    frame = Frame(Kind(kind), bytes(buffer[_HEADER.size : end]))
    del buffer[:end]
    return frame


class Seal:
    """Each direction has a key and a count, so a frame is good only once, in its place, on its connection."""

    def __init__(self, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending_key, self._receiving_key = sending_key, receiving_key
        self._sent = self._received = 0

    def add_tag(self, frame: Frame) -> Frame:
        self._sent += 1
        return Frame(frame.kind, frame.payload + _tag(self._sending_key, self._sent, frame))

    def check_tag(self, frame: Frame) -> Frame:
        self._received += 1
        bare = Frame(frame.kind, frame.payload[:-TAG_BYTES])
        if not hmac.compare_digest(frame.payload[-TAG_BYTES:], _tag(self._receiving_key, self._received, bare)):
            raise ProtocolError("a frame was changed, inserted or repeated on its way")
        return bare


def _tag(key: bytes, number: int, frame: Frame) -> bytes:
    return hmac.digest(key, pack(number, frame.kind) + frame.payload, "sha256")


def foreign_text(data: bytes | bytearray) -> str:
    """What the other side said, short and with nothing that a terminal would obey."""
    lines = data[-2000:].decode(errors="replace").strip().splitlines()
    return "\n".join("".join(each if each.isprintable() else "?" for each in line) for line in lines)
