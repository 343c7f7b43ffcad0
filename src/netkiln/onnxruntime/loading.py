"""From a session's arguments to the model that it compiles."""

import os
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, numpy_helper

from netkiln.api.sources import OnnxSource
from netkiln.base.errors import FileError
from netkiln.base.files import writing
from netkiln.frontends import onnx
from netkiln.onnxruntime.errors import InvalidArgument, InvalidProtobuf, NoSuchFile, refusal
from netkiln.onnxruntime.options import SessionOptions

_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_ORT_MARK = slice(4, 8), b"ORTM"


def source_for(model: str | bytes | os.PathLike[str], options: SessionOptions) -> OnnxSource:
    if isinstance(model, bytes):
        source = OnnxSource(_parsed(model), None)
    elif isinstance(model, str | os.PathLike):
        source = _read(Path(model).absolute())
    else:
        raise TypeError(f"Unable to load from type '{type(model)}'")
    if folder := options._entries.get(_FOLDER_KEY):
        source = replace(source.whole(), folder=Path(folder))
    if options._sizes or options._initializers or options.optimized_model_filepath:
        source = source.whole()
        _override(source.proto, options)
    if options.optimized_model_filepath:
        _save(source, options.optimized_model_filepath)
    return source


def _refuse_ort_format(start: bytes) -> None:
    if start[_ORT_MARK[0]] == _ORT_MARK[1]:
        raise refusal(".ort format", "give the .onnx file that it was made from")


def _parsed(data: bytes) -> ModelProto:
    _refuse_ort_format(data)
    try:
        model: ModelProto = ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidProtobuf("the bytes are not an ONNX model, or are truncated or damaged") from None
    if not model.HasField("graph"):
        raise InvalidArgument("the bytes are not an ONNX model: they hold no graph")
    return model


def _read(path: Path) -> OnnxSource:
    if not path.is_file():
        raise NoSuchFile(f"there is no file '{path}'")
    try:
        return OnnxSource(onnx.read_model(path, leaves_weights=True), path.parent, path)
    except FileError as error:
        if os.access(path, os.R_OK):
            with path.open("rb") as file:
                _refuse_ort_format(file.read(8))
        raise InvalidProtobuf(str(error)) from None


def _override(model: ModelProto, options: SessionOptions) -> None:
    for size in (size for info in model.graph.input for size in info.type.tensor_type.shape.dim):
        for (field, text), fixed in options._sizes.items():
            if getattr(size, field) == text:
                size.dim_value = fixed
    for tensor in model.graph.initializer:
        if tensor.name in options._initializers:
            tensor.CopyFrom(numpy_helper.from_array(options._initializers[tensor.name].numpy(), tensor.name))


def _save(source: OnnxSource, path: str) -> None:
    """The model as it came, which gives the same results. Callers go on to load this file."""
    if os.fspath(path).endswith(".ort") or onnx.external_files(source.proto, source.folder):
        raise refusal("optimized_model_filepath", "it writes no .ort file, and no external data")
    with writing(path) as file:
        file.write(source.proto.SerializeToString())
