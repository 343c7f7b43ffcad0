"""`.kiln` files, and all that is done with a manifest short of loading the code, which is trusted."""

import struct
import zlib
from contextlib import suppress

import numpy as np

from fuzz.targets import as_file, join, mode_of, split
from netkiln.base import dtypes
from netkiln.base.errors import CheckKind, Error
from netkiln.formats import kiln
from netkiln.formats.kiln import Artifact, KernelInfo, Manifest, TensorInfo
from netkiln.remote.detection import Processor
from netkiln.remote.export.sources import Sources
from netkiln.runtime.arrays import ArrayContext
from netkiln.runtime.inputs import check_inputs, failed_check
from netkiln.runtime.loader import Pool, check_runs_here

SPARE_BYTES = 2**25  # for the table of a model with the most buffers that the format allows
AS_IS, WITH_CHECKSUM, SECTIONS = range(3)

MANIFEST = Manifest(
    target="x86-64-v2",
    triple="x86_64-unknown-linux-gnu",
    features=("sse3", "-avx"),
    inputs=(TensorInfo("x", dtypes.FLOAT32, ("batch", 3)), TensorInfo("rows", dtypes.INT64, (2,), optional=True)),
    outputs=(TensorInfo("y", dtypes.as_dtype("bfloat16"), ("batch", 4)), TensorInfo("any", dtypes.BOOL, ())),
    buffers=6,
    checks=("index {0} is out of range for {1}",),
    check_kinds=(CheckKind.INDEX,),
    kernels=(KernelInfo("MatMul", "y", "bfloat16[batch, 4]", ("dense", "cast")),),
    arena_bytes=None,
)
_NO_POOL = Pool(0, 0, 0, np.zeros(1, np.uint8))


def seeds() -> list[bytes]:
    kiln.write(Artifact(MANIFEST, b"code", b"pool", np.arange(8, dtype=np.uint8)), path := as_file(b""))
    whole = path.read_bytes()
    manifest = whole[whole.index(b'{"target"') : whole.index(b"codepool")]
    return [join(AS_IS, whole), join(WITH_CHECKSUM, whole), join(SECTIONS, manifest, b"code", b"pool", b"", bytes(8))]


def file_of(data: bytes) -> bytes:
    mode, contents = min(mode_of(data), SECTIONS), data[1:]
    if mode == SECTIONS:
        *sections, weights = parts = split(data, 5)
        front = struct.pack("<8sII5Q", kiln.MAGIC, kiln.VERSION, 0, *map(len, parts)) + b"".join(sections)
        contents = front + bytes(-len(front) % 4096) + weights
    return contents if mode == AS_IS else contents[:12] + struct.pack("<I", zlib.crc32(contents[16:])) + contents[16:]


def parse(data: bytes) -> None:
    artifact = kiln.read(as_file(file_of(data)))
    manifest = artifact.manifest
    with suppress(Error):
        check_runs_here(manifest)
    with suppress(Error):
        Processor("x86_64", "x86-64", ("avx",)).check_runs(manifest)
    with suppress(Error):
        check_inputs(manifest.inputs, {each.name: np.zeros((2, 3), each.dtype) for each in manifest.inputs})
    shapes = [(1,) * len(each.shape) for each in manifest.inputs]
    context = ArrayContext(manifest, _NO_POOL)
    context.set_shapes(shapes)
    context.prepare([None] * len(shapes), {})
    if manifest.checks:
        failed_check(manifest, len(manifest.checks), [0, 1], shapes)
    with suppress(Error):
        artifact.attachments()
    with suppress(Error):
        assert Sources("model", manifest).binding(b"", 0).isascii()
