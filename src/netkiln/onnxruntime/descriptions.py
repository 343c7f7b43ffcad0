"""A model's inputs, outputs and metadata, in ONNX Runtime's terms."""

from dataclasses import dataclass

from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto, helper

from netkiln.formats.kiln import TensorInfo

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name,
        graph_name=model.graph.name,
        domain=model.domain,
        description=model.doc_string,
        graph_description=model.graph.doc_string,
        version=model.model_version if model.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={each.key: each.value for each in model.metadata_props},
    )


def element_text(code: int) -> str:
    return str(TensorProto.DataType.Name(code)).lower()


def type_text(type: TypeProto) -> str:
    match type.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_text(type.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_text(type.optional_type.elem_type)})"
        case "map_type":
            return f"map({element_text(type.map_type.key_type)},{type_text(type.map_type.value_type)})"
    return f"tensor({element_text(type.tensor_type.elem_type)})"


def describe(info: ValueInfoProto, found: TensorInfo | None = None) -> NodeArg:
    """As the model declares it, with what it leaves out from what compiling has `found`."""
    type = info.type
    if found and not type.WhichOneof("value"):
        type = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(found.dtype), None)
    tensor = (type.optional_type.elem_type if type.HasField("optional_type") else type).tensor_type
    sizes = [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None for x in tensor.shape.dim
    ]
    if found and type.HasField("tensor_type") and "..." not in found.shape:
        known = [size if isinstance(size, int) else None for size in found.shape]
        if not tensor.HasField("shape"):
            sizes = [str(size) if isinstance(size, str) and size.isidentifier() else None for size in found.shape]
        if len(sizes) == len(known):
            sizes = [declared if size is None else size for declared, size in zip(sizes, known, strict=True)]
    return NodeArg(info.name, type_text(type), sizes)
