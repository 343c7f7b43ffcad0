"""Turns an ONNX model into a graph, node by node."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, defs, helper

from netkiln import ops
from netkiln.base.dtypes import Array
from netkiln.base.errors import Error, InputError, ModelError, UnsupportedError
from netkiln.base.limits import MAX_NODES
from netkiln.formats.edges import element_name
from netkiln.frontends.deferred import NotKnown
from netkiln.frontends.onnx import interface, library
from netkiln.frontends.onnx.atan2 import Spellings
from netkiln.frontends.onnx.float16 import Float16, Items
from netkiln.frontends.onnx.library import Library, Opsets
from netkiln.frontends.onnx.registry import Body, Item, find_converter, is_users
from netkiln.frontends.onnx.strings import without_strings
from netkiln.frontends.onnx.structure import check_nesting, describe, initializer_names, running_order, standard_domain
from netkiln.frontends.onnx.tensors import read_tensor
from netkiln.frontends.shapes import NamedShape
from netkiln.ir import Graph, Value
from netkiln.ir.graph import Traits
from netkiln.ir.node import originating_from
from netkiln.ops.nn import widening
from netkiln.ops.numerics import atan2


def import_model(
    model: ModelProto,
    *,
    folder: Path | None = None,
    shapes: Mapping[str, NamedShape] | None = None,
    values: Mapping[str, Array] | None = None,
    outputs: Sequence[str] | None = None,
) -> Graph:
    """The graph of `model`, whose external data is in `folder`.

    `shapes` fixes or renames the inputs' sizes, `values` makes inputs constant, and `outputs` picks any named values
    as the outputs. Raises `Undecided` if the graph's structure depends on shapes or values that were not given.
    """
    if not model.HasField("graph"):
        raise ModelError("the model has no graph")
    wanted = _output_names(model.graph, outputs)
    model, edges = without_strings(model, wanted)
    proto, opsets = model.graph, library.opsets_of(model.opset_import)
    stored_names = set(initializer_names(proto))
    declared = interface.declared_inputs(model)
    nodes = running_order(proto.node, [*stored_names, *(info.name for info in declared)], wanted)
    functions = Library(model)
    functions.check_support(nodes, opsets)
    arrays = {name: np.asarray(array) for name, array in (values or {}).items()}
    stored = _read_initializers(proto, folder)

    def build(inputs: dict[str, Value]) -> Graph:
        defaults = {name: array for name, array in stored.items() if name in inputs and _fits(array, inputs[name])}
        scope = _Scope(opsets, names_values=True)
        for name, array in stored.items():
            scope.define(name, ops.constant(array))
        for name, value in inputs.items():
            scope.define(name, _fixed_input(value, arrays[name]) if name in arrays else value)
        try:
            _Importer(functions, folder).run(nodes, scope)
        except NotKnown as unknown:
            raise unknown.as_error(list(inputs.values())) from None
        results, lengths = _tensor_outputs({name: scope.look_up(name) for name in wanted})
        traits = Traits(edges=replace(edges, sequence_outputs=lengths).text(wanted))
        return Graph(list(inputs.values()), results, defaults=defaults, _traits=traits)

    given = {**(shapes or {}), **{name: array.shape for name, array in arrays.items()}}
    return interface.build_on_inputs(declared, given, build)


def _read_initializers(graph: GraphProto, folder: Path | None) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name, tensor in zip(initializer_names(graph), [*graph.initializer, *graph.sparse_initializer], strict=True):
        with _blaming(f"initializer '{name}'"):
            if name in arrays:
                raise ModelError("another initializer has the same name")
            arrays[name] = read_tensor(tensor, folder)
    return arrays


def _output_names(graph: GraphProto, chosen: Sequence[str] | None) -> list[str]:
    if chosen is None:
        for info in graph.output:
            interface.check_output(info)
        if not graph.output:
            raise ModelError("the model has no outputs")
        return [info.name for info in graph.output]
    known = {*initializer_names(graph), *(info.name for info in graph.input)}
    known.update(name for node in graph.node for name in node.output if name)
    if unknown := [name for name in chosen if name not in known]:
        raise InputError(f"the model has no value named '{unknown[0]}'")
    return list(chosen)


def _tensor_outputs(items: Mapping[str, Item | None]) -> tuple[dict[str, Value], dict[str, int | None]]:
    """With a sequence's tensors one by one. Also gives each sequence's length, and None for an empty optional."""
    tensors, lengths = dict[str, Value](), dict[str, int | None]()
    for name, item in items.items():
        if isinstance(item, Value):
            tensors[name] = item
            continue
        lengths[name] = len(item) if isinstance(item, list) else None
        elements = {element_name(name, n): each for n, each in enumerate(item if isinstance(item, list) else ())}
        if taken := elements.keys() & items.keys():
            raise UnsupportedError(f"output '{min(taken)}' has the name of a tensor of the sequence '{name}'")
        tensors |= elements
    return tensors or {"nothing": ops.constant(0)}, lengths  # a graph must give something


def _fits(default: Array, placeholder: Value) -> bool:
    """An input that was given a shape which its initializer lacks is no longer optional."""
    if default.dtype != placeholder.dtype:
        raise ModelError(f"input '{placeholder.name}' is {placeholder.dtype}, but its initializer is {default.dtype}")
    sizes = zip(placeholder.shape, default.shape, strict=False)
    return default.ndim == placeholder.rank and all(size == actual for size, actual in sizes if isinstance(size, int))


def _fixed_input(placeholder: Value, array: Array) -> Value:
    if array.dtype.name != placeholder.dtype.name:
        raise InputError(f"input '{placeholder.name}' has type {array.dtype}, but the model takes {placeholder.dtype}")
    return ops.constant(array.copy())


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{subject}: {error}") from error.__cause__
    except NotKnown as unknown:
        unknown.subject = unknown.subject or subject
        raise


class _Attribute(NamedTuple):
    proto: AttributeProto
    scope: _Scope  # where it was written, which is where a subgraph finds outer values


@dataclass
class _Scope:
    """The names that the nodes of one graph or function can see."""

    opsets: Opsets
    items: dict[str, Item | None] = field(default_factory=dict)
    outer: _Scope | None = None
    arguments: Mapping[str, _Attribute] = field(default_factory=dict)  # the attributes of the call being expanded
    names_values: bool = False  # only the main graph's names are unique
    names_nodes: bool = True  # the nodes of ONNX's function bodies would mean nothing to a user

    def define(self, name: str, item: Item | None) -> None:
        self.items[name] = item
        self.label(name, item)

    def label(self, name: str, item: Item | None) -> None:
        if self.names_values and isinstance(item, Value) and item.name is None:
            item.name = str(name)

    def look_up(self, name: str) -> Item | None:
        scope: _Scope | None = self
        while scope is not None:
            if name in scope.items:
                return scope.items[name]
            scope = scope.outer
        raise ModelError(f"no node, input or initializer gives the value '{name}'")

    def attributes_of(self, node: NodeProto) -> dict[str, _Attribute]:
        attributes = {}
        for proto in node.attribute:
            if not proto.ref_attr_name:
                attributes[str(proto.name)] = _Attribute(proto, self)
            elif proto.ref_attr_name in self.arguments:
                attributes[str(proto.name)] = self.arguments[proto.ref_attr_name]
        return attributes


class _Importer:
    def __init__(self, functions: Library, folder: Path | None) -> None:
        self.library, self._folder = functions, folder
        self._converted = self._depth = 0
        self._float16 = Float16()

    def run(self, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        spellings = Spellings(nodes, scope.look_up)
        for node in nodes:
            self._count_node()
            if scope.names_nodes:
                origin = describe(node)
                with originating_from(origin), _blaming(f"node {origin}"):
                    self._run_node(node, scope, spellings)
            else:
                self._run_node(node, scope, spellings)

    def _count_node(self) -> None:
        self._converted += 1
        if self._converted > MAX_NODES:
            raise UnsupportedError(library.TOO_MANY_NODES)

    def _run_node(self, node: NodeProto, scope: _Scope, spellings: Spellings) -> None:
        results = self._apply(node, [scope.look_up(name) if name else None for name in node.input], scope)
        if operands := spellings.operands(node):
            results = self._float16.apply("atan2", _atan2_in_place_of, [*operands, results[0]], {})
        for position, name in enumerate(node.output):
            if name and (position >= len(results) or results[position] is None):
                raise ModelError(f"it has no result for its output '{name}'")
            if name:
                result = scope.items[name] = results[position]
                scope.label(name, self._float16.unrounded(result) if isinstance(result, Value) else result)

    def _apply(self, node: NodeProto, inputs: list[Item | None], scope: _Scope) -> Sequence[Item | None]:
        attributes = scope.attributes_of(node)
        if (function := self.library.function_for(node)) is not None:
            return self._call(function, node, inputs, attributes, scope, scope.names_nodes)
        domain, opset = standard_domain(node.domain), library.opset_for(node, scope.opsets)
        schema = library.schema_of(domain, node.op_type, opset)
        if schema and attributes:
            _check_attribute_types(attributes, schema)
        if converter := find_converter(domain, node.op_type, opset):
            decoded = {name: self._decode(attribute) for name, attribute in attributes.items()}

            def convert(items: Items, arguments: Mapping[str, Any]) -> Items:
                results = converter(items, arguments, {"opset": opset, "outputs": tuple(map(bool, node.output))})
                return results if isinstance(results, tuple) else [results]

            if is_users(converter):  # it may count on the model's own types
                return convert(inputs, decoded)
            return self._float16.apply(node.op_type, convert, inputs, decoded)
        if schema is None or not library.has_body(schema):
            raise UnsupportedError(f"it needs the operator {node.op_type}, which is not supported")
        body = library.standard_body(schema, opset, _as_called(node, schema, inputs, attributes), inputs)
        return self._call(body, node, inputs, attributes, scope, names_nodes=False)

    def _decode(self, attribute: _Attribute) -> Any:
        proto = attribute.proto
        match proto.type:
            case AttributeProto.UNDEFINED:
                raise ModelError(f"its attribute '{proto.name}' has no type")
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="replace") for text in proto.strings)
            case AttributeProto.TENSOR:
                return read_tensor(proto.t, self._folder)
            case AttributeProto.SPARSE_TENSOR:
                return read_tensor(proto.sparse_tensor, self._folder)
            case AttributeProto.GRAPH:
                run = functools.partial(self._run_subgraph, proto.g, attribute.scope)
                ranks = tuple(len(info.type.tensor_type.shape.dim) for info in proto.g.input)
                return Body(run, ranks, len(proto.g.output))
        value = helper.get_attribute_value(proto)
        return tuple(value) if isinstance(value, list) else value

    def _run_subgraph(self, graph: GraphProto, outer: _Scope, *inputs: Item) -> list[Item]:
        if len(inputs) != len(graph.input):
            raise ModelError(f"its subgraph takes {len(graph.input)} inputs, not {len(inputs)}")
        stored = _read_initializers(graph, self._folder)
        items: dict[str, Item | None] = {name: ops.constant(array) for name, array in stored.items()}
        items.update(zip((info.name for info in graph.input), inputs, strict=True))
        scope = replace(outer, items=items, outer=outer, names_values=False)
        results = self._run_nested(graph.node, scope, [info.name for info in graph.output])
        if None in results:
            raise ModelError("an output of its subgraph has no value")
        return [result for result in results if result is not None]

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Item | None],
        attributes: Mapping[str, _Attribute],
        caller: _Scope,
        names_nodes: bool,
    ) -> list[Item | None]:
        if len(inputs) > len(function.input):
            raise ModelError(f"it has {len(inputs)} inputs, but takes at most {len(function.input)}")
        scope = _Scope({**caller.opsets, **library.opsets_of(function.opset_import)}, names_nodes=names_nodes)
        scope.items = {**dict.fromkeys(function.input), **dict(zip(function.input, inputs, strict=False))}
        scope.arguments = {**{proto.name: _Attribute(proto, scope) for proto in function.attribute_proto}, **attributes}
        wanted = [inner if outer else "" for inner, outer in zip(function.output, node.output, strict=False)]
        return self._run_nested(function.node, scope, wanted)

    def _run_nested(self, nodes: Sequence[NodeProto], scope: _Scope, wanted: Sequence[str]) -> list[Item | None]:
        self._count_node()
        self._depth += 1
        try:
            check_nesting(self._depth)
            self.run(running_order(nodes, scope.items, wanted), scope)
        finally:
            self._depth -= 1
        return [scope.look_up(name) if name else None for name in wanted]


def _atan2_in_place_of(items: Sequence[Any], attributes: Mapping[str, Any]) -> Items:
    y, x, spelled = items
    return [ops.broadcast_to(widening(atan2)(y, x), spelled.shape)]


def _check_attribute_types(attributes: Mapping[str, _Attribute], schema: defs.OpSchema) -> None:
    declared: Mapping[str, Any] = schema.attributes
    for name, attribute in attributes.items():
        if name in declared and attribute.proto.type != int(declared[name].type):
            raise ModelError(f"its attribute '{name}' must be of type {declared[name].type.name}")


def _as_called(
    node: NodeProto, schema: defs.OpSchema, inputs: Sequence[Item | None], attributes: Mapping[str, _Attribute]
) -> NodeProto:
    """`node` with its references resolved, checked well enough for ONNX to build its function body."""
    if unknown := attributes.keys() - schema.attributes.keys():
        raise UnsupportedError(f"the attribute '{min(unknown)}' is not supported")
    if missing := [name for name, each in schema.attributes.items() if each.required and name not in attributes]:
        raise ModelError(f"its attribute '{missing[0]}' is missing")
    if not schema.min_input <= len(inputs) <= schema.max_input or None in inputs[: schema.min_input]:
        raise ModelError(f"it cannot take {sum(each is not None for each in inputs)} inputs")
    names = [f"input{position}" if item is not None else "" for position, item in enumerate(inputs)]
    called = NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=node.output)
    for name, attribute in attributes.items():
        called.attribute.append(attribute.proto)
        called.attribute[-1].name = name
    return called
