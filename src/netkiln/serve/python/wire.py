"""The messages between the server and a model's process: tuples of plain values, marshalled, after their length."""

import marshal
import socket
import struct
from typing import Any, TypeAlias

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.serve.memory import require_memory
from netkiln.serve.messages import Parameters, datatype_of, dtype_of

Message: TypeAlias = tuple[Any, ...]
PackedArray: TypeAlias = tuple[str, tuple[int, ...], bytes | list[bytes]]
PackedArrays: TypeAlias = dict[str, PackedArray]
PackedError: TypeAlias = tuple[str, int]  # message and status
# The key of what it answers; outputs, or None if it only marks the end; error; parameters; whether it is final.
Reply: TypeAlias = tuple[int, PackedArrays | None, PackedError | None, Parameters | None, bool]

# On the work socket, a message starts with its kind. To the model:
IMPORT = "import"  # name, label, file, source, configuration to complete. Answered by READY or FAILED
INITIALIZE = "initialize"  # arguments, whether it is decoupled. Answered likewise, with whether it has `is_ready`
EXECUTE = "execute"  # requests
PEER = "peer"  # the pickled signature. A socket for direct calls is at the door
STOP = "stop"
PROBE = b"?"  # sent on the lifeline instead, which is read even while a batch runs. Answered by READINESS
# From the model:
READY = "ready"  # result
FAILED = "failed"  # why
READINESS = "readiness"  # what the model's `is_ready` says
REPLIES = "replies"  # replies, and the nanoseconds that the batch took if this ends it

# On the call socket, the model sends a kind, a key and arguments. The server sends a `Reply`.
INFER = "infer"
CONNECT = "connect"  # asks for a socket for direct calls
CANCEL = "cancel"
LOAD = "load"
UNLOAD = "unload"
IS_READY = "is ready"
READ_METRIC = "read metric"
UPDATE_METRIC = "update metric"  # not answered, nor are CANCEL and WARN
WARN = "warn"  # of an output in a direct call that contradicts the configuration

SEQUENCE_START, SEQUENCE_END = 1, 2  # a request's flags
READ_SIZE = 1 << 16  # below the size at which malloc maps fresh pages for each read

_COPIES = 4  # of an array, on its way: two at each end
_LENGTH = struct.Struct("<Q")


def encode(message: Message) -> bytes:
    body = marshal.dumps(message, 2)  # later versions spend time looking for shared objects
    return _LENGTH.pack(len(body)) + body


class Decoder:
    """Cuts a stream into messages."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        if not self._unread and len(data) > 8 and _LENGTH.unpack_from(data)[0] == len(data) - 8:
            return [marshal.loads(data[8:])]
        unread = self._unread
        unread += data
        messages, start = [], 0
        while len(unread) - start >= 8:
            end = start + 8 + _LENGTH.unpack_from(unread, start)[0]
            if end > len(unread):
                break
            messages.append(marshal.loads(memoryview(unread)[start + 8 : end]))
            start = end
        del unread[:start]
        return messages


def receive_one(connection: socket.socket) -> Message | None:
    """From a peer that takes turns to speak. None if it has hung up."""
    data = connection.recv(READ_SIZE)
    if len(data) > 8 and _LENGTH.unpack_from(data)[0] == len(data) - 8:
        message: Message = marshal.loads(data[8:])
        return message
    decoder = Decoder()
    while data:
        if messages := decoder.feed(data):
            return messages[0]
        data = connection.recv(READ_SIZE)
    return None


def as_bytes(element: object) -> bytes:
    return bytes(element) if isinstance(element, bytes | bytearray | memoryview) else str(element).encode()


def pack_array(array: Array) -> PackedArray:
    if array.dtype.kind in "OSU":
        elements = array.ravel().tolist()
        if set(map(type, elements)) != {bytes}:
            elements = [as_bytes(element) for element in elements]
        require_memory(_COPIES * (array.nbytes + sum(map(len, elements))))
        return "BYTES", array.shape, elements
    require_memory(_COPIES * array.nbytes)
    return datatype_of(array.dtype), array.shape, array.tobytes()


def unpack_array(packed: PackedArray) -> Array:
    """The array is writable, as models expect of their inputs."""
    datatype, shape, data = packed
    if isinstance(data, list):
        return np.array(data, dtype=object).reshape(shape)
    return np.ndarray(shape, dtype_of(datatype), bytearray(data))


def pack_arrays(arrays: dict[str, Array]) -> PackedArrays:
    return {name: pack_array(array) for name, array in arrays.items()}


def unpack_arrays(packed: PackedArrays) -> dict[str, Array]:
    return {name: unpack_array(array) for name, array in packed.items()}
