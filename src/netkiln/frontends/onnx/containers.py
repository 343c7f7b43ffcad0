"""Inputs that are sequences or optionals. A graph has only tensors, so it is built for the ones that a run has."""

from collections.abc import Mapping
from typing import TypeAlias

from onnx import ModelProto, TypeProto, helper

from netkiln.base.errors import UnsupportedError
from netkiln.formats.edges import element_name

# What is given for an input: a tensor's rank, the ranks of a sequence's tensors, or nothing.
Contents: TypeAlias = int | tuple[int, ...] | None


def container_inputs(model: ModelProto) -> dict[str, TypeProto]:
    kinds = "sequence_type", "optional_type"
    return {info.name: info.type for info in model.graph.input if info.type.WhichOneof("value") in kinds}


def held_type(type: TypeProto) -> TypeProto:
    return type.optional_type.elem_type if type.HasField("optional_type") else type


def element_code(name: str, type: TypeProto) -> int:
    """The `TensorProto.DataType` of what it holds."""
    held = held_type(type)
    tensor = held.sequence_type.elem_type if held.HasField("sequence_type") else held
    if not tensor.HasField("tensor_type"):
        raise UnsupportedError(f"input '{name}' holds something else than tensors, which is not supported")
    return int(tensor.tensor_type.elem_type)


def with_tensor_inputs(model: ModelProto, contents: Mapping[str, Contents]) -> ModelProto:
    """A copy, in which a sequence's tensors are inputs of their own, with any sizes."""
    copy, types = ModelProto(), container_inputs(model)
    copy.CopyFrom(model)
    del copy.graph.input[:]
    copy.graph.input.extend(info for info in model.graph.input if info.name not in types)
    for name, held in contents.items():
        ranks = {name: held} if isinstance(held, int) else {element_name(name, n): x for n, x in enumerate(held or ())}
        code = element_code(name, types[name])
        copy.graph.input.extend(
            helper.make_tensor_value_info(each, code, [None] * rank) for each, rank in ranks.items()
        )
        if not isinstance(held, int):
            maker = "Optional" if held is None else "SequenceConstruct" if held else "SequenceEmpty"
            copy.graph.node.append(helper.make_node(maker, list(ranks), [name]))
    return copy
