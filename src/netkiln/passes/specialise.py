"""Gives a graph's symbolic sizes numbers or other names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from netkiln.base.errors import InputError
from netkiln.frontends.shapes import NamedShape, check_input_names, size_replacements
from netkiln.ir import Graph, Node, Requirement, Shape, Size, Symbol, TensorType, Value, dim
from netkiln.ir.node import map_dims
from netkiln.ir.types import fill_message


def specialise(graph: Graph, shapes: Mapping[str, NamedShape], outputs: Sequence[str] | None) -> Graph:
    if outputs is not None:
        known = {**graph.values, **graph.outputs}
        if unknown := [name for name in outputs if name not in known]:
            raise InputError(f"the graph has no value named '{unknown[0]}'")
        graph = graph.with_outputs({name: known[name] for name in outputs})
    return with_input_shapes(graph, shapes) if shapes else graph


def with_input_shapes(graph: Graph, shapes: Mapping[str, NamedShape]) -> Graph:
    declared = {str(value.name): _named(value.shape) for value in graph.inputs}
    check_input_names(shapes, declared)
    given = size_replacements(declared, shapes)
    sizes = {name: dim.symbol(size) if isinstance(size, str) else size for name, size in given.items()}
    graph = _substitute(graph, {symbol: sizes[symbol.name] for symbol in graph.input_symbols if symbol.name in sizes})
    for each in graph.requirements:
        if dim.bounds(each.margin)[1] < 0:
            raise InputError(f"with these shapes, {fill_message(each.message, *each.sizes)}")
    return graph


def _named(shape: Shape) -> NamedShape:
    return [size if isinstance(size, int) else str(size) for size in shape]


def _substitute(graph: Graph, values: Mapping[Symbol, Size]) -> Graph:
    def change(thing: Any) -> Any:
        match thing:
            case Graph():
                return _substitute(thing, values)
            case TensorType():
                return replace(thing, shape=change(thing.shape))
            case Requirement():
                return replace(thing, margin=change(thing.margin), sizes=change(thing.sizes))
            case list() | (Graph(), *_):
                return type(thing)(map(change, thing))
        return map_dims(thing, lambda size: dim.substitute(size, values))

    new: dict[Value, Value] = {}
    binders: dict[Symbol, Node] = {}
    for old in graph.nodes:
        attrs = {name: change(attribute) for name, attribute in old.attrs.items()}
        node = Node(old.op, [new[value] for value in old.inputs], attrs, [change(value.type) for value in old.outputs])
        node.origin = old.origin
        for before, after in zip(old.outputs, node.outputs, strict=True):
            new[before], after.name = after, before.name
        binders.update(dict.fromkeys(node.binds, node))
    return Graph(
        [new[value] for value in graph.inputs],
        {name: new[value] for name, value in graph.outputs.items()},
        defaults=graph.defaults,
        _requirements=map(change, graph.requirements),
        _binders=binders,
        _traits=graph.traits,
    )
