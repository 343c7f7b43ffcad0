"""Whether large data fits in memory. It stays light, for models' processes."""

from contextlib import suppress

import numpy as np

from netkiln.base import system
from netkiln.base.dtypes import Array

ALWAYS_FITS = 2**22  # bytes. Asking the system would cost a smaller reply more than writing it
_SHARE_OF_FREE = 0.8  # the rest is for the other requests
_OBJECT_BYTES = 64  # Python's own, for each element of a BYTES tensor


def size_of(array: Array) -> int:
    """With the strings of a BYTES tensor."""
    return array.size * _OBJECT_BYTES + sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes


def require_memory(nbytes: int) -> None:
    """Raises `MemoryError` unless that much more can be had.

    It must be asked first: orjson, protobuf and gRPC end the process if they are refused memory, and so does the kernel
    when it has promised more than it has.
    """
    if nbytes < ALWAYS_FITS:
        return
    if nbytes <= _SHARE_OF_FREE * system.free_bytes():
        with suppress(MemoryError):
            np.empty(nbytes, np.uint8)  # it touches no page, and tries the limits on the address space
            return
    raise MemoryError(f"it needs {nbytes >> 20:,} MiB of memory, which is more than is free")


def describe_shortage(error: MemoryError) -> str:
    return f"the request's data is too large for the server: {str(error) or 'it ran out of memory'}"
