"""The kinds of model that `compile` takes."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from google.protobuf.message import EncodeError
from onnx import ModelProto

from netkiln.api.checkpoints import CheckpointSource
from netkiln.api.hub import local_file
from netkiln.base.dtypes import Array
from netkiln.base.errors import FileError, InputError
from netkiln.base.extras import missing_extra
from netkiln.base.files import PathLike, reading
from netkiln.base.lazy import cached_property
from netkiln.base.pages import LEAST_SPILLED, release_free_memory
from netkiln.base.parallel import in_parallel
from netkiln.formats import kiln
from netkiln.frontends import onnx
from netkiln.frontends.aten import TRACING
from netkiln.ir import Graph
from netkiln.passes.block_quantize import prepared, quantize_weights
from netkiln.passes.specialise import specialise
from netkiln.passes.state import pair_names, with_cache_width, with_state

if TYPE_CHECKING:
    from torch.export import ExportedProgram

ModelSource: TypeAlias = "PathLike | ModelProto | ExportedProgram | Graph"
Shapes: TypeAlias = Mapping[str, Sequence[int | str]]

_HASHED_AT_ONCE = 2**20
_MOST_HASHERS = 8


@dataclass(frozen=True)
class Request:
    """What to make of a model, beside its target."""

    shapes: Shapes = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    values: Mapping[str, Array] = field(default_factory=dict)  # inputs to treat as constants
    bits: int | None = None  # to which the weights are quantized
    state: str | Mapping[str, str] | None = None

    def ingredients(self) -> object:
        values = [(name, str(each.dtype), each.shape, each.tobytes()) for name, each in sorted(self.values.items())]
        state = sorted(self.state.items()) if isinstance(self.state, Mapping) else self.state
        return sorted(self.shapes.items()), self.outputs, values, self.bits, state


@dataclass(frozen=True)
class GraphSource:
    original: Graph
    digest = None  # not cached

    def graph(self, request: Request) -> Graph:
        return specialise(self.original, request.shapes, request.outputs)

    def operators(self) -> Counter[str]:
        return Counter(node.op.name for node in self.original.nodes)


@dataclass(frozen=True)
class OnnxSource:
    proto: ModelProto
    folder: Path | None
    path: Path | None = None  # where a large model's weights have stayed

    def whole(self) -> "OnnxSource":
        """One that no longer needs the model's file."""
        return OnnxSource(onnx.read_model(self.path), self.folder) if self.path else self

    @property
    def digest(self) -> list[str] | None:
        """None where a user's operator may take part: no hash covers all that a Python function depends on."""
        return None if onnx.may_use_users_operators(self.proto) else self._digest_of_files

    @cached_property
    def _digest_of_files(self) -> list[str] | None:
        try:
            digests = [hashlib.sha256(self.proto.SerializeToString()).hexdigest()]
        except (EncodeError, ValueError):  # over 2 GB
            return None
        for path in onnx.external_files(self.proto, self.folder):
            if path.stat().st_size:
                digests.append(_file_digest(path))
        return digests

    def graph(self, request: Request) -> Graph:
        return onnx.import_model(
            self.proto, folder=self.folder, shapes=request.shapes, values=request.values, outputs=request.outputs
        )

    def operators(self) -> Counter[str]:
        return Counter(str(node.op_type) for node in self.proto.graph.node)


@dataclass(frozen=True)
class TorchSource:
    """PyTorch takes seconds to import, so a file that is in the compile cache does without."""

    original: "ExportedProgram | PathLike"

    @cached_property
    def digest(self) -> list[str]:
        if isinstance(self.original, str | os.PathLike):
            return [_torch_version(), _file_digest(self.original)]
        from netkiln.frontends.aten import importer

        return [_torch_version(), importer.digest(self.original)]

    def _program(self) -> "ExportedProgram":
        _torch_version()
        with TRACING:
            from netkiln.frontends.aten import archives, importer

            given = self.original
            return importer.functional(archives.read_program(given) if isinstance(given, str | os.PathLike) else given)

    def graph(self, request: Request) -> Graph:
        program = self._program()
        from netkiln.frontends.aten import importer

        graph = importer.import_program(program, request.shapes, request.outputs)
        if importer.weight_bytes(program) >= LEAST_SPILLED:
            del program
            release_free_memory()  # of a file's tensors, which the graph now has mapped
        return graph

    def operators(self) -> Counter[str]:
        return Counter(str(node.target) for node in self._program().graph.nodes if hasattr(node.target, "_schema"))


def _torch_version() -> str:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise missing_extra("torch", "a .pt2 file") from None


def _is_zip(path: PathLike) -> bool:
    with reading(path) as file:
        return file.read(4) == b"PK\3\4"


def _file_digest(path: PathLike) -> str:
    """Of the digests of its pieces, which several cores can make."""

    def of_piece(start: int) -> bytes:
        return hashlib.sha256(os.pread(file.fileno(), _HASHED_AT_ONCE, start)).digest()

    with reading(path) as file:
        starts = range(0, os.fstat(file.fileno()).st_size, _HASHED_AT_ONCE)
        with in_parallel(of_piece, starts, _MOST_HASHERS) as pieces:
            return hashlib.sha256(b"".join(each.result() for each in pieces)).hexdigest()


Source: TypeAlias = GraphSource | OnnxSource | TorchSource | CheckpointSource


def graph_of(source: Source, request: Request) -> Graph:
    """The source's graph, with the state and the weights that are asked for."""
    graph = source.graph(request if request.state is None else replace(request, outputs=None))
    has_state = graph.traits.state or graph.traits.sequence_input
    if has_state and isinstance(request.state, Mapping):
        raise InputError("this model has its state already, so `state` cannot be given")
    pairs = {name: f"{name}_updated" for name in graph.traits.buffers}
    if request.state is not None and not has_state and not (pairs and request.state == "auto"):
        pairs |= pair_names([str(value.name) for value in graph.inputs], list(graph.outputs), request.state)
    if request.state is not None and request.outputs is not None:
        graph = source.graph(replace(request, outputs=[*request.outputs, *pairs.values()]))
    graph = with_state(graph, pairs) if pairs else graph
    return with_cache_width(quantize_weights(prepared(graph), request.bits) if request.bits else graph)


def open_source(model: ModelSource) -> Source:
    if isinstance(model, Graph):
        return GraphSource(model)
    if isinstance(model, ModelProto):
        return OnnxSource(model, None)
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.export.ExportedProgram):
        return TorchSource(model)
    if not isinstance(model, str | os.PathLike):
        kinds = "a path, an onnx.ModelProto, a torch.export.ExportedProgram or an nk.Graph"
        advice = ". Pass torch.export.export(module, inputs)." if torch and isinstance(model, torch.nn.Module) else ""
        raise InputError(f"a model is {kinds}, not {type(model).__name__}{advice}")
    model = local_file(model)
    if os.path.isdir(model):
        return CheckpointSource(Path(model))
    if kiln.is_kiln(model):
        raise FileError(
            f"'{model}' is already compiled and holds no graph. Open it with nk.load, or give the original."
        )
    suffix = Path(model).suffix.lower()
    if suffix == ".pt2" or (suffix != ".onnx" and _is_zip(model)):  # reading a .pt2 file can run code
        return TorchSource(model)
    path = Path(model).absolute()
    return OnnxSource(onnx.read_model(model, leaves_weights=True), path.parent, path)
