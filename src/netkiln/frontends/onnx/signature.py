"""What a model says about its inputs and outputs, for when its graph cannot be built yet."""

from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto

from netkiln.base.dtypes import Array, DType
from netkiln.frontends.onnx.interface import declared_dtype, declared_inputs
from netkiln.frontends.onnx.structure import initializer_names
from netkiln.frontends.onnx.tensors import read_tensor

# A name, a dtype, a shape and whether the input is optional. The shape ("...",) stands for an unknown rank.
Declaration = tuple[str, DType, tuple[int | str, ...], bool]


def declarations(model: ModelProto) -> tuple[list[Declaration], list[Declaration]]:
    """The inputs, and those outputs whose type the model states."""
    stored = set(initializer_names(model.graph))
    outputs = [info for info in model.graph.output if info.type.tensor_type.elem_type or _is_container(info)]
    inputs = declared_inputs(model)
    return [_declare(each, each.name in stored) for each in inputs], [_declare(each) for each in outputs]


def default_of(model: ModelProto, folder: Path | None, name: str) -> Array:
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    sparse = {tensor.values.name: tensor for tensor in model.graph.sparse_initializer}
    return read_tensor(tensors[name] if name in tensors else sparse[name], folder)


def _is_container(info: ValueInfoProto) -> bool:
    return info.type.WhichOneof("value") in ("sequence_type", "optional_type", "map_type")


def _declare(info: ValueInfoProto, optional: bool = False) -> Declaration:
    if _is_container(info):
        return info.name, np.dtype(object), ("...",), info.type.HasField("optional_type")
    type = info.type.tensor_type
    shape = tuple(size.dim_value if size.HasField("dim_value") else size.dim_param or "?" for size in type.shape.dim)
    dtype = np.dtype(object) if type.elem_type == TensorProto.STRING else declared_dtype(info)
    return info.name, dtype, shape if type.HasField("shape") else ("...",), optional
