"""Plans branches and loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from netkiln.base.dtypes import INT64
from netkiln.compiler.plan.memory import byte_factors
from netkiln.compiler.plan.program import Branch, Copy, Repeat, Write
from netkiln.compiler.select.steps import Selected
from netkiln.ir import Node, Requirement, Shape, Size, Symbol, Value, dim
from netkiln.ops.reference import UNEVEN_STACK

if TYPE_CHECKING:
    from netkiln.compiler.plan.region import Region


def _bound_sizes(node: Node, declared: Sequence[Shape], values: Sequence[Value]) -> Iterator[tuple[Symbol, Size]]:
    """Each of the node's own symbols in `declared`, with the size that `values` have in its place."""
    for shape, value in zip(declared, values, strict=True):
        for size, actual in zip(shape, value.shape, strict=True):
            if (symbol := dim.as_symbol(size)) and symbol in node.binds:
                yield symbol, actual


def add_cond(region: Region, node: Node, bodies: Sequence[Selected]) -> None:
    condition, *captured = node.inputs
    flag = dim.fresh_symbol("flag")
    region.read(flag, region.allocation(condition).location, condition)
    results, branches = [region.buffer_for(value) for value in node.outputs], []
    for body in bodies:
        branch = region.nested(body, [region.allocation(value) for value in captured], results)
        branch.assign(_bound_sizes(node, [value.shape for value in node.outputs], list(body.graph.outputs.values())))
        branches.append(branch.actions)
    region.actions.append(Branch(flag.dim, *branches))


def add_loop(region: Region, node: Node, selected: Selected) -> None:
    graph, count, memory = selected.graph, node.attrs["carried"], region.memory
    limit_value, start, *values = node.inputs
    carried, stacks = node.outputs[:count], node.outputs[count:]
    flag_value, *given = graph.outputs.values()
    limit, go_on, trip = dim.fresh_symbol("limit", -(2**63)), dim.fresh_symbol("flag"), dim.fresh_symbol("trip")

    region.read(limit, region.allocation(limit_value).location, limit_value)
    region.read(go_on, region.allocation(start).location, start)
    region.assign((symbol, 0) for symbol in (trip, *node.binds))
    region.assign(_bound_sizes(node, [value.shape for value in carried], values[:count]))
    current = [region.buffer_for(value) for value in carried]
    for buffer, first in zip(current, values, strict=False):
        region.copy(buffer, region.allocation(first), first, node.origin)
    stack_buffers = [region.buffer_for(value) for value in stacks]
    counter, flag, *results = temporaries = [memory.take_buffer() for _ in range(2 + len(given))]
    region.actions.append(memory.reserve(counter, (INT64.itemsize,), node.origin))

    # A value that a trip passes on unchanged can stay where it is.
    for position, buffer in enumerate(current):
        if given[position] is graph.inputs[1 + position]:
            results[position] = buffer
    body = region.nested(selected, [counter, *current, *map(region.allocation, values[count:])], [flag, *results])
    body.actions.insert(0, Write(counter.location, trip.dim))
    body.read(go_on, flag.location, flag_value)
    for symbol, actual in _bound_sizes(node, [value.shape[1:] for value in stacks], given[count:]):
        body.assign([(symbol, dim.select(dim.minimum(trip.dim, 1), symbol.dim, actual))])
        body.require(Requirement(dim.equals(symbol.dim, actual) - 1, UNEVEN_STACK, (symbol.dim, actual), node.origin))
    for stack, buffer, part, part_buffer in zip(stacks, stack_buffers, given[count:], results[count:], strict=True):
        rows = trip.dim + 1 if dim.as_symbol(stack.shape[0]) in node.binds else stack.shape[0]
        factors, filled = byte_factors((rows, *part.shape), part.dtype.itemsize), trip.dim * part.type.nbytes
        body.actions.append(memory.reserve(buffer, factors, node.origin, keep=filled))
        body.actions.append(Copy(buffer.location, part_buffer.location, part.type.nbytes, skip=filled))
    for buffer, following, following_buffer in zip(current, given, results, strict=False):
        if following_buffer is not buffer:
            body.copy(buffer, following_buffer, following, node.origin)
    body.assign([(trip, trip.dim + 1), *_bound_sizes(node, [value.shape for value in carried], given[:count])])

    region.actions.append(Repeat(go_on.dim * dim.at_least(limit.dim, trip.dim + 1), body.actions))
    if stacks and (trips := dim.as_symbol(stacks[0].shape[0])) and trips in node.binds:
        region.assign([(trips, trip.dim)])
    for buffer in temporaries:
        memory.release(buffer)
