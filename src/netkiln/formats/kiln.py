"""The `.kiln` file: a compiled model. Numbers are little-endian.

header     magic (8 bytes), format version (u32), CRC-32 of all that follows it (u32),
           then the lengths of the four sections (u64 each)
manifest   JSON in UTF-8
code       the model's object file
pool       the thread pool's object file
weights    in the target's byte order, after zeros up to a multiple of 4096 bytes
"""

import json
import os
import re
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from netkiln.base import dtypes, system
from netkiln.base.dtypes import Array, DType
from netkiln.base.errors import CheckKind, FileError
from netkiln.base.files import PathLike, reading, writing
from netkiln.base.limits import MAX_NODES, MAX_RANK, MAX_SIZE
from netkiln.base.pages import fresh_pages
from netkiln.formats.fields import field, items

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 1

_START = struct.Struct("<8sII")
_LENGTHS = struct.Struct("<4Q")
_PAGE = 4096


class SizeName(str):
    """A size as its model names it. Sizes of one name that need not be equal have symbols of their own: n, n~2."""

    symbol: str


def size_name(symbol: str) -> str:
    name = SizeName(re.sub(r"~\d+", "", symbol))
    name.symbol = symbol
    return symbol if name == symbol else name


def symbol_of(size: int | str) -> int | str:
    return size.symbol if isinstance(size, SizeName) else size


class TensorInfo(NamedTuple):
    """An input or an output. A string in `shape` is a size that may differ from run to run."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    optional: bool = False


class KernelInfo(NamedTuple):
    kind: str
    result: str
    result_type: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    target: str
    triple: str
    features: tuple[str, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    buffers: int
    checks: tuple[str, ...]
    kernels: tuple[KernelInfo, ...]
    arena_bytes: int | None
    check_kinds: tuple[CheckKind, ...] = ()  # one for each check, or none in the earliest files of version 1


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    code: bytes
    pool_code: bytes
    weights: Array


def is_kiln(path: PathLike) -> bool:
    """By its contents. People run a stranger's ONNX model, so that name must never bring native code."""
    with reading(path) as file:
        found = file.read(len(MAGIC)) == MAGIC
    if found and Path(path).suffix.lower() == ".onnx":
        raise FileError(f"'{path}' is not an ONNX model: it holds native code. If you trust it, name it .kiln.")
    return found


def write(artifact: Artifact, path: PathLike) -> None:
    sections = [_encode(artifact.manifest), artifact.code, artifact.pool_code]
    front = b"".join([_LENGTHS.pack(*map(len, sections), artifact.weights.nbytes), *sections])
    front += bytes(-(_START.size + len(front)) % _PAGE)
    checksum = zlib.crc32(artifact.weights.data, zlib.crc32(front))
    with writing(path) as file:
        file.write(_START.pack(MAGIC, VERSION, checksum) + front)
        file.write(artifact.weights.data)


def read(path: PathLike) -> Artifact:
    with reading(path) as file:
        if not MAGIC.startswith(file.read(len(MAGIC))):
            raise FileError(f"'{path}' is not a .kiln file. To run a model such as an .onnx file, compile it.")
        data = _private_copy(file)
    header = _START.size + _LENGTHS.size
    if len(data) < header:
        raise FileError(f"'{path}' is truncated: it ends inside its header")
    _, version, checksum = _START.unpack_from(data)
    if version != VERSION:
        raise FileError(f"'{path}' has format version {version}: it is damaged, or needs a newer netkiln")
    *lengths, weight_bytes = _LENGTHS.unpack_from(data, _START.size)
    weights_start = -(-(header + sum(lengths)) // _PAGE) * _PAGE
    if len(data) != (expected := weights_start + weight_bytes):
        raise FileError(f"'{path}' is truncated or damaged: it has {len(data):,} bytes, not {expected:,}")
    if zlib.crc32(data[_START.size :]) != checksum:
        raise FileError(f"'{path}' is damaged: its checksum does not match")
    ends = np.cumsum([header, *lengths]).tolist()
    manifest, code, pool_code = (data[ends[n] : ends[n + 1]].tobytes() for n in range(3))
    try:
        return Artifact(_decode(manifest), code, pool_code, np.frombuffer(data, np.uint8)[weights_start:])
    except (RecursionError, ValueError) as error:
        raise FileError(f"'{path}' is damaged: its manifest cannot be read ({error})") from None


def _private_copy(file: BinaryIO) -> memoryview:
    """A mapping would change with the file, and end the process with SIGBUS if `cp` truncated it."""
    nbytes = os.fstat(file.fileno()).st_size
    if nbytes > system.memory_bytes():
        raise FileError(f"'{file.name}' has {nbytes:,} bytes, which do not fit in memory")
    data = fresh_pages(nbytes).data
    file.seek(0)
    return data[: file.readinto(data)].toreadonly()  # type: ignore[attr-defined]


def _encode(manifest: Manifest) -> bytes:
    fields = dict(vars(manifest))
    for key in ("inputs", "outputs"):
        fields[key] = [
            {**tensor._asdict(), "dtype": tensor.dtype.name, "shape": list(map(symbol_of, tensor.shape))}
            for tensor in fields[key]
        ]
    fields["kernels"] = [kernel._asdict() for kernel in manifest.kernels]
    return json.dumps(fields, separators=(",", ":")).encode()


def _decode(text: bytes) -> Manifest:
    fields = json.loads(text)
    inputs, outputs = (tuple(map(_tensor, items(fields, side, dict))) for side in ("inputs", "outputs"))
    if any(len({each.name for each in side}) < len(side) for side in (inputs, outputs)):
        raise ValueError("two tensors have one name")
    buffers = field(fields, "buffers", int)
    if not 0 <= buffers - len(inputs) - len(outputs) <= MAX_NODES:
        raise ValueError("the number of buffers is impossible")
    arena_bytes = None if fields.get("arena_bytes") is None else field(fields, "arena_bytes", int)
    if abs(arena_bytes or 0) >= 2**64:
        raise ValueError("the arena's size is impossible")
    checks = items(fields, "checks", str)
    kinds = items(fields, "check_kinds", str) if "check_kinds" in fields else ()
    if len(kinds) not in (0, len(checks)):
        raise ValueError("the checks and their kinds differ in number")
    return Manifest(
        target=field(fields, "target", str),
        triple=field(fields, "triple", str),
        features=items(fields, "features", str),
        inputs=inputs,
        outputs=outputs,
        buffers=buffers,
        checks=checks,
        kernels=tuple(map(_kernel, items(fields, "kernels", dict))),
        arena_bytes=arena_bytes,
        check_kinds=tuple(map(CheckKind, kinds)),
    )


def _tensor(entry: dict[str, Any]) -> TensorInfo:
    name, shape = field(entry, "name", str), items(entry, "shape", int, str)
    if len(shape) > MAX_RANK or not all(isinstance(size, str) or 0 <= size <= MAX_SIZE for size in shape):
        raise ValueError(f"the shape of {name!r} is impossible")
    if (dtype := field(entry, "dtype", str)) not in dtypes.NAMES:
        raise ValueError(f"{name!r} has the unknown type {dtype!r}")
    shape = tuple(size_name(size) if isinstance(size, str) else size for size in shape)
    return TensorInfo(name, dtypes.as_dtype(dtype), shape, field(entry, "optional", bool))


def _kernel(entry: dict[str, Any]) -> KernelInfo:
    kind, result, result_type = (field(entry, key, str) for key in ("kind", "result", "result_type"))
    return KernelInfo(kind, result, result_type, items(entry, "nodes", str))
