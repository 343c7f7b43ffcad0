"""Runs a graph with NumPy, one operator at a time. Slow, and the judge of what compiled code must give."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.base.limits import MAX_SIZE
from netkiln.ir import Graph, Node, Requirement, Size, Symbol, TensorType, Value, dim
from netkiln.ir.node import map_dims
from netkiln.ir.types import fill_message
from netkiln.ops.control import COND, LOOP
from netkiln.ops.core import PLACEHOLDER, Composite, Primitive
from netkiln.ops.dynamic import NEGATIVE_SIZE, RANDOM_STATE, READ_SIZES

UNEVEN_STACK = "a loop stacks values whose sizes differ: {0} and {1}"


def evaluate(graph: Graph, inputs: Mapping[str, Array], seed: int = 0) -> dict[str, Array]:
    """The graph's outputs. The inputs must have the types that the graph declares."""
    arrays = [np.asarray({**graph.defaults, **inputs}[str(value.name)]) for value in graph.inputs]
    evaluator = _Evaluator(seed)
    evaluator.bind([value.type for value in graph.inputs], arrays, graph.input_symbols)
    return dict(zip(graph.outputs, evaluator.run(graph, arrays), strict=True))


def _failure(origin: str, message: str) -> InputError:
    return InputError(f"node {origin}: {message}" if origin else message)


class _Evaluator:
    def __init__(self, seed: int) -> None:
        self.seed, self.draws = seed, itertools.count()
        self.sizes: dict[Symbol, int] = {}

    def resolve(self, size: Size) -> Any:
        return dim.substitute(size, {symbol: self.sizes[symbol] for symbol in dim.symbols_of(size)})

    def bind(self, types: Sequence[TensorType], arrays: Sequence[Array], symbols: Any) -> None:
        for type, array in zip(types, arrays, strict=True):
            for size, actual in zip(type.shape, array.shape, strict=True):
                if (symbol := dim.as_symbol(size)) and symbol in symbols:
                    self.sizes[symbol] = actual

    def check(self, requirements: Sequence[Requirement], unbound: set[Symbol]) -> list[Requirement]:
        """Returns those that must wait for `unbound`."""
        for each in requirements:
            if unbound.isdisjoint(each.symbols) and self.resolve(each.margin) < 0:
                raise _failure(each.origin, fill_message(each.message, *map(self.resolve, each.sizes)))
        return [each for each in requirements if not unbound.isdisjoint(each.symbols)]

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        arrays: dict[Value, Array] = dict(zip(graph.inputs, inputs, strict=True))
        uses, unbound = Counter(graph.uses), set(graph.binders)
        waiting = self.check(graph.requirements, unbound)
        for node in graph.nodes:
            if node.op is PLACEHOLDER:
                continue
            for value, result in zip(node.outputs, self.apply(node, [arrays[v] for v in node.inputs]), strict=True):
                expected = value.dtype, tuple(map(self.resolve, value.shape))
                assert (result.dtype, result.shape) == expected, f"{node} gave {result.dtype}{result.shape}"
                arrays[value] = result
            for value in node.inputs:
                uses[value] -= 1
                if not uses[value]:
                    del arrays[value]
            if node.binds:
                unbound.difference_update(node.binds)
                waiting = self.check(waiting, unbound)
        return [arrays[value] for value in graph.outputs.values()]

    def apply(self, node: Node, inputs: list[Array]) -> list[Array]:
        op = node.op
        if isinstance(op, Composite):
            return self.run(op.trace([value.type for value in node.inputs], node.attrs), inputs)
        if op is COND:
            results = self.run(node.subgraphs[0 if inputs[0] else 1], inputs[1:])
            self.bind(node.attrs["types"], results, node.binds)
            return results
        if op is LOOP:
            return self.loop(node, inputs)
        if op is RANDOM_STATE:
            return [np.array([self.seed, next(self.draws)], np.uint64)]
        if op is READ_SIZES:
            for symbol, entry in zip(node.binds, inputs[0].tolist(), strict=True):
                if entry < 0 <= symbol.low:
                    raise _failure(node.origin, NEGATIVE_SIZE.format(entry))
                self.sizes[symbol] = max(-MAX_SIZE, min(entry, MAX_SIZE))
            return []
        assert isinstance(op, Primitive)
        attrs = {name: map_dims(attribute, self.resolve) for name, attribute in node.attrs.items()}
        try:
            return [op.compute(inputs, attrs, node.output.dtype)]
        except IndexError as error:
            raise _failure(node.origin, str(error)) from None

    def loop(self, node: Node, inputs: list[Array]) -> list[Array]:
        count, types = node.attrs["carried"], node.attrs["types"]
        (limit, go_on), carried, captured = inputs[:2], inputs[2 : 2 + count], inputs[2 + count :]
        self.sizes.update(dict.fromkeys(node.binds, 0))
        trips: list[list[Array]] = []
        while go_on and len(trips) < limit:
            self.bind(types[:count], carried, node.binds)
            go_on, *results = self.run(node.subgraphs[0], [np.array(len(trips), np.int64), *carried, *captured])
            carried = results[:count]
            trips.append(results[count:])
            for first, latest in zip(trips[0], trips[-1], strict=True):
                for sizes in zip(first.shape, latest.shape, strict=True):
                    if sizes[0] != sizes[1]:
                        raise _failure(node.origin, UNEVEN_STACK.format(*sizes))
        stacks = [np.stack(parts) for parts in zip(*trips, strict=True)]
        if not trips:
            stacks = [np.empty(list(map(self.resolve, type.shape)), type.dtype) for type in types[count:]]
        self.bind(types, carried + stacks, node.binds)
        return carried + stacks
