"""Parameter files. What is read must survive being written and read again."""

import math
import struct

import numpy as np

from fuzz.targets import join, mode_of, split
from netkiln import params
from netkiln.base.dtypes import as_dtype

SPARE_BYTES = 2**20
AS_IS, ONE_TENSOR = range(2)

_FILE_START = params.to_bytes({})[:16]
_TENSOR_START = struct.pack("<QQii", 0xDD5E40F096B4A13F, 0, 1, 0)


def seeds() -> list[bytes]:
    arrays = [
        np.ones((2, 3), "float32"),
        np.ones((), "bool"),
        np.ones((0, 5), "int64"),
        np.ones(3, as_dtype("bfloat16")),
    ]
    files = [params.to_bytes({f"é{n}": each for n, each in enumerate(arrays[:count])}) for count in (0, 1, 4)]
    tensor = join(ONE_TENSOR, b"w", struct.pack("<BBH", 2, 32, 1), struct.pack("<2q", 2, 3))
    return [*(join(AS_IS, file) for file in files), tensor]


def file_of(data: bytes) -> bytes:
    """One tensor gets the rank and the length that its shape calls for, and the data too if that is little."""
    if mode_of(data) == AS_IS:
        return data[1:]
    name, element, sizes = split(data, 3)
    element, rank = element[:4].ljust(4, b"\0"), len(sizes) // 8
    length = math.prod(struct.unpack_from(f"<{rank}q", sizes)) * -(-element[1] // 8) % 2**64
    names = struct.pack("<QQ", 1, len(name)) + name + struct.pack("<Q", 1)
    header = _TENSOR_START + struct.pack("<i", rank) + element + sizes[: 8 * rank] + struct.pack("<Q", length)
    return _FILE_START + names + header + b"\xff" * min(length, 4096)


def parse(data: bytes) -> None:
    arrays = params.from_bytes(file_of(data))
    try:
        again = params.from_bytes(params.to_bytes(arrays))
    except Exception as error:
        raise AssertionError("what was read cannot be written") from error
    assert _contents(again) == _contents(arrays)


def _contents(arrays: dict[str, np.ndarray]) -> list[tuple]:
    return [(name, each.dtype, each.shape, each.tobytes()) for name, each in arrays.items()]
