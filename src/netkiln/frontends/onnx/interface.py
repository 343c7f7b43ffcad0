"""A model's inputs as placeholders, with the shapes that the model and its user give them."""

from collections.abc import Callable, Collection, Mapping, Sequence

from onnx import ModelProto, ValueInfoProto

from netkiln import ops
from netkiln.base.dtypes import DType
from netkiln.base.errors import Error, InputError, ModelError, UnsupportedError
from netkiln.frontends.deferred import Undecided
from netkiln.frontends.onnx.size_names import build_with_needed_ties
from netkiln.frontends.onnx.structure import initializer_names
from netkiln.frontends.onnx.tensors import dtype_of
from netkiln.frontends.shapes import NamedShape, check_fits, check_input_names, size_replacements
from netkiln.ir import Graph, Value

_NO_NAMES = ("", "?", "None", "-1")
_OTHER_KINDS = {
    "sequence_type": "a sequence",
    "optional_type": "an optional",
    "map_type": "a map",
    "sparse_tensor_type": "a sparse tensor",
    "opaque_type": "an opaque value",
}


def _check_kind(role: str, info: ValueInfoProto, refused: Collection[str]) -> None:
    if not isinstance(info.name, str) or not info.name:
        raise ModelError(f"an {role} has no name, or one that is not UTF-8")
    if (kind := info.type.WhichOneof("value")) in refused:
        raise UnsupportedError(f"{role} '{info.name}' is {_OTHER_KINDS[kind]}, which is not supported here")


def check_output(info: ValueInfoProto) -> None:
    _check_kind("output", info, ("map_type", "sparse_tensor_type", "opaque_type"))


def declared_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """Before IR version 4, every initializer had to be listed as an input too."""
    stored = set(initializer_names(model.graph))
    return [info for info in model.graph.input if model.ir_version >= 4 or info.name not in stored]


def declared_dtype(info: ValueInfoProto) -> DType:
    _check_kind("input", info, _OTHER_KINDS)
    try:
        return dtype_of(info.type.tensor_type.elem_type)
    except Error as error:
        raise type(error)(f"input '{info.name}': {error}") from None


def build_on_inputs(
    inputs: Sequence[ValueInfoProto], given: Mapping[str, NamedShape], build: Callable[[dict[str, Value]], Graph]
) -> Graph:
    """What `build` makes of the inputs' placeholders. It may be called again, with other names for their sizes."""
    dtypes = {info.name: declared_dtype(info) for info in inputs}
    if len(dtypes) != len(inputs):
        raise ModelError("two of the model's inputs have one name")
    check_input_names(given, dtypes)
    declared = _declared_shapes(inputs)
    if unranked := [name for name in dtypes if name not in declared and name not in given]:
        raise Undecided(f"the model does not state the rank of input '{unranked[0]}'", shapes=frozenset(unranked))
    for name in filter(declared.__contains__, given):
        check_fits(name, declared[name], given[name])

    def with_placeholders(shapes: Mapping[str, NamedShape]) -> Graph:
        return build({name: ops.placeholder(name, shapes[name], dtype) for name, dtype in dtypes.items()})

    binding = {size for shape in given.values() for size in shape}
    try:
        replacements = size_replacements(declared, given)
    except InputError as conflict:  # one name was given as two sizes, which the graph may allow
        try:
            return build_with_needed_ties(with_placeholders, {**declared, **given}, binding)
        except ModelError:
            raise conflict from None
    shapes = {name: declared[name] if name in declared else given[name] for name in dtypes}
    replaced = {name: [replacements.get(size, size) for size in shape] for name, shape in shapes.items()}
    return build_with_needed_ties(with_placeholders, replaced, binding)


def _declared_shapes(inputs: Sequence[ValueInfoProto]) -> dict[str, NamedShape]:
    """The shapes of the inputs whose rank is known, with a name of its own for each size that has none."""
    taken = {size.dim_param for info in inputs for size in info.type.tensor_type.shape.dim}
    shapes: dict[str, NamedShape] = {}
    for info in inputs:
        if not info.type.tensor_type.HasField("shape"):
            continue
        shape: list[int | str] = []
        for axis, size in enumerate(info.type.tensor_type.shape.dim):
            if size.HasField("dim_value") and size.dim_value >= 0:
                shape.append(size.dim_value)
            elif size.dim_param not in _NO_NAMES:
                shape.append(str(size.dim_param))
            else:
                name = f"{info.name}_{axis}"
                while name in taken:
                    name += "_"
                taken.add(name)
                shape.append(name)
        shapes[info.name] = shape
    return shapes
