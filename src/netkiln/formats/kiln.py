"""The `.kiln` file: a compiled model. Numbers are little-endian.

header     magic (8 bytes), format version (u32), CRC-32 of all that follows it (u32),
           then the lengths of the sections (u64 each)
manifest   JSON in UTF-8
code       the model's object file
pool       the thread pool's object file
texts      from version 2: nothing, or a JSON object of strings, compressed by zlib. A tokenizer is one
weights    in the target's byte order, after zeros up to a multiple of 4096 bytes
"""

import itertools
import json
import os
import re
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from netkiln.base import dtypes, system
from netkiln.base.dtypes import Array, DType
from netkiln.base.errors import CheckKind, FileError
from netkiln.base.files import PathLike, reading, writing
from netkiln.base.lazy import cached_property
from netkiln.base.limits import MAX_NODES, MAX_RANK, MAX_SIZE
from netkiln.base.pages import fresh_pages, in_pieces
from netkiln.base.state import SESSIONS, StateInfo
from netkiln.formats.fields import field, items

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 2
TOKENS = "input_ids"

_START = struct.Struct("<8sII")
_LENGTHS = {1: struct.Struct("<4Q"), 2: struct.Struct("<5Q")}
IMPLIED = ("attention_mask", "position_ids", "cache_position", "use_cache_branch")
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
    state: tuple[StateInfo, ...] = ()
    checks_after_writes: tuple[int, ...] = ()  # a range of those that can fail once state is overwritten in place
    page_bytes: int = 0  # of a KV cache
    # As in a graph's `Traits`.
    sequence_input: str = ""
    is_ragged: bool = False
    context: int = 0
    edges: str = ""
    pool_version: int = 1

    @property
    def has_state(self) -> bool:
        return bool(self.state or self.page_bytes)

    @cached_property
    def by_name(self) -> dict[str, TensorInfo]:
        return {each.name: each for each in self.inputs}

    @cached_property
    def hidden(self) -> frozenset[str]:
        """The inputs that a session gives."""
        return frozenset([*(each.input for each in self.state), *([SESSIONS] if self.page_bytes else [])])

    @cached_property
    def implied(self) -> tuple[str, ...]:
        """A decoder's usual inputs that follow from a session's length and its tokens, and so may be left out."""
        grows = self.page_bytes or any(each.axis is not None for each in self.state)
        if not grows or TOKENS not in self.by_name or len(self.by_name[TOKENS].shape) != 2:
            return ()
        return tuple(each.name for each in self.inputs if each.name in IMPLIED and each.name not in self.hidden)

    @cached_property
    def user_inputs(self) -> tuple[TensorInfo, ...]:
        shown = (each for each in self.inputs if each.name not in self.hidden)
        return tuple(each._replace(optional=True) if each.name in self.implied else each for each in shown)

    @cached_property
    def user_outputs(self) -> tuple[TensorInfo, ...]:
        feeding = {each.output for each in self.state}
        return tuple(each for each in self.outputs if each.name not in feeding)


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    code: bytes
    pool_code: bytes
    weights: Array
    texts: bytes = b""  # as `pack_attachments` makes them

    def attachments(self) -> dict[str, str]:
        try:
            found = json.loads(zlib.decompress(self.texts)) if self.texts else {}
            return {name: field(found, name, str) for name in found}
        except (RecursionError, TypeError, ValueError, zlib.error) as error:
            raise FileError(f"the model is damaged: its texts cannot be read ({error})") from None


def pack_attachments(attachments: Mapping[str, str]) -> bytes:
    return zlib.compress(json.dumps(dict(attachments)).encode()) if attachments else b""


def is_kiln(path: PathLike) -> bool:
    """By its contents. People run a stranger's ONNX model, so that name must never bring native code."""
    with reading(path) as file:
        found = file.read(len(MAGIC)) == MAGIC
    if found and Path(path).suffix.lower() == ".onnx":
        raise FileError(f"'{path}' is not an ONNX model: it holds native code. If you trust it, name it .kiln.")
    return found


def write(artifact: Artifact, path: PathLike, *, is_durable: bool = True) -> None:
    sections = [_encode(artifact.manifest), artifact.code, artifact.pool_code, artifact.texts]
    front = b"".join([_LENGTHS[VERSION].pack(*map(len, sections), artifact.weights.nbytes), *sections])
    front += bytes(-(_START.size + len(front)) % _PAGE)
    checksum = zlib.crc32(front)
    for piece in in_pieces(artifact.weights):
        checksum = zlib.crc32(piece.data, checksum)
    with writing(path, is_durable=is_durable) as file:
        file.write(_START.pack(MAGIC, VERSION, checksum) + front)
        file.writelines(piece.data for piece in in_pieces(artifact.weights))


def read(path: PathLike) -> Artifact:
    with reading(path) as file:
        if not MAGIC.startswith(file.read(len(MAGIC))):
            raise FileError(f"'{path}' is not a .kiln file. To run a model such as an .onnx file, compile it.")
        data = _private_copy(file)
    if len(data) < _START.size + _LENGTHS[VERSION].size:
        raise FileError(f"'{path}' is truncated: it ends inside its header")
    _, version, checksum = _START.unpack_from(data)
    if version not in _LENGTHS:
        raise FileError(f"'{path}' has format version {version}: it is damaged, or needs a newer netkiln")
    header = _START.size + _LENGTHS[version].size
    *lengths, weight_bytes = _LENGTHS[version].unpack_from(data, _START.size)
    weights_start = -(-(header + sum(lengths)) // _PAGE) * _PAGE
    if len(data) != (expected := weights_start + weight_bytes):
        raise FileError(f"'{path}' is truncated or damaged: it has {len(data):,} bytes, not {expected:,}")
    if zlib.crc32(data[_START.size :]) != checksum:
        raise FileError(f"'{path}' is damaged: its checksum does not match")
    ends = np.cumsum([header, *lengths]).tolist()
    manifest, code, pool_code, *texts = (data[start:stop].tobytes() for start, stop in itertools.pairwise(ends))
    try:
        return Artifact(_decode(manifest), code, pool_code, np.frombuffer(data, np.uint8)[weights_start:], *texts)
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
    fields = {name: getattr(manifest, name) for name in manifest.__dataclass_fields__}
    for key in ("inputs", "outputs"):
        fields[key] = [
            {**tensor._asdict(), "dtype": tensor.dtype.name, "shape": list(map(symbol_of, tensor.shape))}
            for tensor in fields[key]
        ]
    fields["kernels"] = [kernel._asdict() for kernel in manifest.kernels]
    fields["state"] = [each._asdict() for each in manifest.state]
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
        edges=field(fields, "edges", str) if "edges" in fields else "",
        pool_version=field(fields, "pool_version", int) if "pool_version" in fields else 1,
        **(_state_fields(fields, inputs, outputs) if "state" in fields else {}),
    )


def _state_fields(fields: Any, inputs: tuple[TensorInfo, ...], outputs: tuple[TensorInfo, ...]) -> dict[str, Any]:
    input_ranks, output_ranks = ({each.name: len(each.shape) for each in side} for side in (inputs, outputs))
    state = tuple(map(_state, items(fields, "state", dict)))
    for each in state:
        fits = input_ranks.get(each.input) == output_ranks.get(each.output) == len(each.order)
        if not fits or sorted(each.order) != list(range(len(each.order))) or each.axis not in (None, *each.order):
            raise ValueError(f"the state {each.input!r} is impossible")
    page_bytes, sequence_input = field(fields, "page_bytes", int), field(fields, "sequence_input", str)
    if page_bytes and (page_bytes < 0 or SESSIONS not in input_ranks or input_ranks.get(sequence_input, 0) < 2):
        raise ValueError("the KV cache is impossible")
    return {
        "state": state,
        "checks_after_writes": items(fields, "checks_after_writes", int)[:2],
        "page_bytes": page_bytes,
        "sequence_input": sequence_input,
        "is_ragged": field(fields, "is_ragged", bool),
        "context": field(fields, "context", int),
    }


def _state(entry: dict[str, Any]) -> StateInfo:
    update: Any = field(entry, "update", str)
    return StateInfo(
        input=field(entry, "input", str),
        output=field(entry, "output", str),
        order=items(entry, "order", int),
        axis=None if entry.get("axis") is None else field(entry, "axis", int),
        update=update,
        in_place=field(entry, "in_place", bool),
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
