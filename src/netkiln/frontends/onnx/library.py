"""Where a node's meaning comes from: the model's own function, a converter, or ONNX's function body."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import onnx
from onnx import FunctionProto, ModelProto, NodeProto, OperatorSetIdProto, TypeProto, defs, helper

from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.base.limits import MAX_NODES
from netkiln.frontends.onnx import operators as operators  # fills the registry
from netkiln.frontends.onnx.registry import MICROSOFT, USERS_CONVERTERS, Item, find_converter
from netkiln.frontends.onnx.structure import check_nesting, describe, standard_domain, subgraphs_of
from netkiln.ir import Value

Opsets: TypeAlias = Mapping[str, int]
_FunctionKey: TypeAlias = tuple[str, str, str]

NEWEST_OPSET = 29
TOO_MANY_NODES = f"the model has more than {MAX_NODES:,} nodes with its functions expanded, which is the limit"
_NAMES_SHOWN = 3


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {standard_domain(each.domain): each.version for each in imports}
    if opsets.get("", 0) > NEWEST_OPSET:
        raise UnsupportedError(f"the model uses opset {opsets['']}; the newest that is supported is {NEWEST_OPSET}")
    return opsets


def may_use_users_operators(model: ModelProto) -> bool:
    """ONNX's function bodies may call any standard operator, and ONNX Runtime's domain needs no import."""
    imports = [*model.opset_import, *(each for function in model.functions for each in function.opset_import)]
    return not {"", MICROSOFT, *(each.domain for each in imports)}.isdisjoint(domain for domain, _ in USERS_CONVERTERS)


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def has_body(schema: defs.OpSchema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def standard_body(schema: defs.OpSchema, opset: int, node: NodeProto, inputs: Sequence[Item | None]) -> FunctionProto:
    """The function by which ONNX defines `node`, with the defaults of its attributes."""

    def best(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        version = best(schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
        types = [_type_of(each).SerializeToString() for each in inputs]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        try:
            encoded = build(version, node.SerializeToString(), types)
        except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(f"ONNX does not define it for these inputs and attributes: {error}") from None
    else:
        encoded = schema.get_function_with_opset_version(best(schema.function_opset_versions))  # type: ignore[attr-defined]
    function: FunctionProto = FunctionProto.FromString(encoded)
    if not function.node:
        raise ModelError("ONNX does not define it for these inputs and attributes")
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.name
    )
    return function


def _type_of(item: Item | None) -> TypeProto:
    if isinstance(item, Value):
        shape = [size if isinstance(size, int) else str(size) for size in item.shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(item.dtype), shape)
    if isinstance(item, list) and item:
        return helper.make_sequence_type_proto(_type_of(item[0]))
    return TypeProto()


class Library:
    """The functions that a model defines."""

    def __init__(self, model: ModelProto) -> None:
        self._functions = {(standard_domain(each.domain), each.name, each.overload): each for each in model.functions}
        if len(self._functions) != len(model.functions):
            raise ModelError("the model defines one function twice")

    def function_for(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get(_key_of(node)) if self._functions else None

    def check_support(self, nodes: Iterable[NodeProto], opsets: Opsets) -> None:
        """Refuses, before any work is done, a model that is too large or that has unsupported operators."""
        survey = _Survey(self)
        survey.count(nodes, opsets, 0)
        lines = []
        for operator, names in survey.unsupported.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"  {operator}: {', '.join(names[:_NAMES_SHOWN])}{more}")
        if lines:
            raise UnsupportedError("\n".join(["the model uses operators that are not supported:", *lines]))


def _key_of(node: NodeProto) -> _FunctionKey:
    return standard_domain(node.domain), node.op_type, node.overload


def opset_for(node: NodeProto, opsets: Opsets) -> int:
    domain = standard_domain(node.domain)
    if domain == MICROSOFT:
        return opsets.get(domain, 1)  # its only version, which ONNX Runtime imports for every model
    if domain not in opsets:
        raise ModelError(f"the model imports no operator set for the domain '{domain or 'ai.onnx'}'")
    return opsets[domain]


class _Survey:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.unsupported: dict[str, list[str]] = defaultdict(list)
        self._function_sizes: dict[_FunctionKey, int | None] = {}  # None while the function is being counted

    def count(self, nodes: Iterable[NodeProto], opsets: Opsets, depth: int) -> int:
        """How many nodes these expand to."""
        check_nesting(depth)
        total = 0
        for node in nodes:
            total += 1 + sum(self.count(graph.node, opsets, depth + 1) for graph in subgraphs_of(node))
            if (function := self.library.function_for(node)) is not None:
                total += self._count_call(node, function, opsets, depth)
            else:
                self._note_if_unsupported(node, opsets)
            if total > MAX_NODES:
                raise UnsupportedError(TOO_MANY_NODES)
        return total

    def _count_call(self, node: NodeProto, function: FunctionProto, opsets: Opsets, depth: int) -> int:
        key = _key_of(node)
        if key not in self._function_sizes:
            self._function_sizes[key] = None
            own_opsets = {**opsets, **opsets_of(function.opset_import)}
            self._function_sizes[key] = self.count(function.node, own_opsets, depth + 1)
        if (size := self._function_sizes[key]) is None:
            raise ModelError(f"the function '{function.name}' calls itself")
        return size

    def _note_if_unsupported(self, node: NodeProto, opsets: Opsets) -> None:
        domain = standard_domain(node.domain)
        opset = opsets.get(domain, NEWEST_OPSET)  # converting the node reports a domain that is not imported
        if find_converter(domain, node.op_type, opset) or has_body(schema_of(domain, node.op_type, opset)):
            return
        operator = f"{domain}.{node.op_type}" if domain else str(node.op_type)
        if find_converter(domain, node.op_type, NEWEST_OPSET):
            operator += f" in opset {opset}"
        self.unsupported[operator].append(describe(node).removesuffix(f" ({node.op_type})"))
