"""Describes attention to its kernel."""

from netkiln.base.dtypes import FLOAT32
from netkiln.compiler.fuse.views import Position, broadcast_position, indices_for, position_of
from netkiln.compiler.lower.attention import Operation
from netkiln.compiler.select.builder import StepBuilder
from netkiln.compiler.select.tracing import Tracer
from netkiln.ir import Node, Value
from netkiln.kernels.attention import Attention
from netkiln.kernels.core.formula import Apply, Formula, Given, Index, index
from netkiln.kernels.core.loops import count_of
from netkiln.kernels.gemm import micro
from netkiln.kernels.gemm.tile import choose_tile


def attention(step: StepBuilder, node: Node) -> Attention:
    (queries, keys, values, *extras), (*sizes, rows, columns) = node.inputs, node.output.shape
    batch, query, column = indices_for(sizes, "batch"), index("query", rows), index("column", columns)
    key, depth = index("key", node.attrs["keys"]), index("depth", queries.shape[-1])

    def place(value: Value, *last: Index) -> Position:
        return broadcast_position(position_of((*batch, *last)), (*sizes, *(each.extent for each in last)), value.shape)

    def chain(operations: tuple[Operation, ...]) -> Formula:
        tracer = Tracer(step.operands)
        terms = [tracer.add(Given())]
        for op, arguments, dtype in operations:
            given = [terms[n] if n >= 0 else tracer.read(extras[n], place(extras[n], query, key)) for n in arguments]
            terms.append(tracer.add(Apply(op, tuple(given), dtype)))
        return tracer.formula(tracer.as_last(terms[-1], FLOAT32))

    floats = micro.plain(step.target, FLOAT32)
    step.flops = 2 * count_of((*batch, query, key)) * (depth.extent + columns)
    return Attention(
        batch=batch,
        query=query,
        key=key,
        depth=depth,
        column=column,
        queries=step.source(queries, (*place(queries, query, depth)[:-1], depth.at)),
        keys=step.source(keys, (*place(keys, depth, key)[:-2], depth.at, place(keys, depth, key)[-1])),
        values=step.source(values, (*place(values, key, column)[:-2], key.at, column.at)),
        logits=chain(node.attrs["logits"]),
        weights=chain(node.attrs["weights"]) if node.attrs["weights"] else None,
        epilogue=step.epilogue(position_of((*batch, query, column))),
        key_tile=choose_tile(step.target, floats, rows=rows, depth=depth.extent, columns=key.extent),
        value_tile=choose_tile(step.target, floats, rows=rows, depth=key.extent, columns=columns),
    )
