"""Each target has `seeds()`, a list of inputs that are accepted, and `parse(data)`, which may raise only `nk.Error`.

An input holds what a checksum, a length or a signature would cover, and the target adds those.
"""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

NAMES = ("kiln", "params", "calibration", "board", "requests")
SEPARATOR = b"\0|\0"


def join(mode: int, *parts: bytes) -> bytes:
    return bytes([mode]) + SEPARATOR.join(parts)


def split(data: bytes, count: int) -> list[bytes]:
    """The parts after the mode, with empty ones for any that are missing."""
    parts = data[1:].split(SEPARATOR, count - 1)
    return parts + [b""] * (count - len(parts))


def mode_of(data: bytes) -> int:
    return data[0] if data else 0


def as_file(contents: bytes) -> Path:
    path = Path(_scratch().name, "input")
    path.unlink(missing_ok=True)  # the last one may still be mapped
    path.write_bytes(contents)
    return path


@cache
def _scratch() -> TemporaryDirectory:
    return TemporaryDirectory(prefix="netkiln-fuzz-")
