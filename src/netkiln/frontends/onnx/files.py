"""A model's file, and the files beside it that hold its weights."""

import os
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from netkiln.base.dtypes import Array
from netkiln.base.errors import FileError
from netkiln.base.files import PathLike, reading
from netkiln.base.pages import LEAST_SPILLED, spill
from netkiln.frontends.onnx.large_files import read_without_weights
from netkiln.frontends.onnx.structure import subgraphs_of

_PROTOBUF_LIMIT = 2**31
_LEAST_MAPPED = 2**18  # bytes of a tensor
_FOREIGN_STARTS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x1f\x8b": "a gzip archive",
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": "a GGUF model",
    b"<": "a web page or XML",
}

_spilled: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()  # while a graph holds a tensor


def read_model(path: PathLike, *, leaves_weights: bool = False) -> ModelProto:
    """The model in the file at `path`. External data stays in its files, and so may a large model's own weights."""
    with reading(path) as file:
        start = file.read(8)
        for magic, kind in _FOREIGN_STARTS.items():
            if start.startswith(magic):
                raise FileError(f"'{path}' is not an ONNX model; it looks like {kind}")
        if (size := os.fstat(file.fileno()).st_size) >= _PROTOBUF_LIMIT:
            raise FileError(f"'{path}' is not an ONNX model: one of over 2 GB keeps its weights in other files")
        file.seek(0)
        try:
            if leaves_weights and size >= LEAST_SPILLED and _can_be_named(Path(path)):
                model = read_without_weights(file, size, Path(path).name)
            else:
                model = ModelProto.FromString(file.read())
        except (DecodeError, UnicodeDecodeError):
            raise FileError(f"'{path}' is not an ONNX model, or is truncated or damaged") from None
    if not model.HasField("graph") or not model.opset_import:
        lacking = "operator set" if model.HasField("graph") else "graph"
        raise FileError(f"'{path}' is not an ONNX model, or is truncated: it has no {lacking}")
    return model


def _can_be_named(path: Path) -> bool:
    """As its own external data. A link that leads out of its folder cannot."""
    try:
        tensor = TensorProto(external_data=[{"key": "location", "value": path.name}])
        return _locate(_location_of(tensor), path.parent) == path
    except (FileError, ValueError):
        return False


def external_files(model: ModelProto, folder: Path | None) -> list[Path]:
    """The files in `folder` that hold the model's weights."""
    return sorted({_locate(location, folder) for location in external_locations(model)})


def external_locations(model: ModelProto) -> list[str]:
    """The names of those files, from the model's folder. None leads out of it."""
    return sorted({_location_of(tensor) for tensor in _tensors_of(model) if is_external(tensor)})


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def read_external(tensor: TensorProto, folder: Path | None, length: int) -> Array:
    """The `length` bytes of a tensor whose data is external."""
    entries = _entries(tensor)
    path = _locate(_location_of(tensor), folder)
    try:
        offset, stated = int(entries.get("offset") or 0), int(entries.get("length") or length)
    except ValueError:
        raise FileError(f"the offset or the length of its data in '{path}' is not a number") from None
    if offset < 0 or stated != length:
        raise FileError(f"it takes {length:,} bytes, not the {stated:,} at offset {offset:,} of '{path}'")
    if not length:
        return np.empty(0, np.uint8)
    with reading(path) as file:
        available = (status := os.fstat(file.fileno())).st_size
        if offset + length > available:
            raise FileError(f"'{path}' is truncated: it has {available:,} bytes and needs {offset + length:,}")
        if available >= LEAST_SPILLED and length >= _LEAST_MAPPED:
            identity = status.st_dev, status.st_ino, available, status.st_mtime_ns, status.st_ctime_ns
            whole = _spilled.get(identity)
            whole = spill(iter(partial(file.read, _LEAST_MAPPED), b"")) if whole is None else whole
            if whole is not None and len(whole) == available:
                return _spilled.setdefault(identity, whole)[offset : offset + length]
        file.seek(offset)
        return np.frombuffer(file.read(length), np.uint8)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in tensor.external_data}


def _location_of(tensor: TensorProto) -> str:
    location = _entries(tensor).get("location", "")
    if not location or "\0" in location:
        raise FileError("the model has external data with no file name")
    either_style = PureWindowsPath(location)
    if either_style.anchor or ".." in either_style.parts:
        raise _outside(location)
    return location


def _outside(location: str) -> FileError:
    return FileError(f"the external data '{location}' lies outside the model's folder")


def _locate(location: str, folder: Path | None) -> Path:
    if folder is None:
        raise FileError(f"the model keeps weights in '{location}'. Pass the model's path, so that they can be found.")
    path = Path(folder, location)
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)) and not _is_hub_link(path):
        raise _outside(location)
    if not os.path.isfile(path):
        raise FileError(f"the model keeps weights in '{path}', which is missing. Copy it there with the model.")
    return path


def _is_hub_link(path: Path) -> bool:
    """Whether `path` links from a repository's `snapshots` to its `blobs`, as Hugging Face's cache does."""
    if not path.is_symlink():
        return False
    folder = Path(os.path.realpath(path.parent))
    target_folder = Path(os.path.realpath((folder / path.readlink()).parent))
    return target_folder.name == "blobs" and folder.is_relative_to(target_folder.with_name("snapshots"))


def _tensors_of(model: ModelProto) -> Iterator[TensorProto]:
    graphs: list[GraphProto] = [model.graph]
    nodes: list[NodeProto] = [node for function in model.functions for node in function.node]
    nodes += [NodeProto(attribute=function.attribute_proto) for function in model.functions]
    while graphs or nodes:
        if graphs:
            graph = graphs.pop()
            nodes += graph.node
            yield from graph.initializer
            for sparse in graph.sparse_initializer:
                yield from (sparse.values, sparse.indices)
            continue
        node = nodes.pop()
        graphs += subgraphs_of(node)
        for attribute in node.attribute:
            yield from (attribute.t, attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
