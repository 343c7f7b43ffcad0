"""Describes attention to its kernel."""

from netkiln.base.dtypes import FLOAT32
from netkiln.compiler.fuse.views import Position, broadcast_position, indices_for, position_of
from netkiln.compiler.lower.attention import Operation
from netkiln.compiler.select.builder import StepBuilder
from netkiln.compiler.select.tracing import Tracer
from netkiln.ir import Node, Value
from netkiln.kernels.attention import Attention, HeadGroups, Mask
from netkiln.kernels.core.formula import Apply, Formula, Given, Index, index
from netkiln.kernels.core.loops import count_of
from netkiln.kernels.gemm import micro
from netkiln.kernels.gemm.tile import choose_tile


def attention(step: StepBuilder, node: Node) -> Attention:
    queries, keys, values, *extras = node.inputs
    *batch_shape, rows, columns = node.output.shape
    batch, query, column = indices_for(batch_shape, "batch"), index("query", rows), index("column", columns)
    key, depth = index("key", node.attrs["keys"]), index("depth", queries.shape[-1])
    groups, kv_batch = None, batch
    if (heads_per_kv_head := node.attrs.get("heads_per_kv_head", 1)) != 1:
        groups = HeadGroups(index("kv_head", values.shape[-3]), heads_per_kv_head)
        kv_batch = (*batch[:-1], groups.kv_head)

    def place(value: Value, *indices: Index) -> Position:
        """Where `value`, which broadcasts over `indices`, has its element."""
        return broadcast_position(position_of(indices), tuple(each.extent for each in indices), value.shape)

    def mask() -> Mask | None:
        band, given = node.attrs.get("band"), iter(extras)
        offset, bias = (next(given) if has else None for has in (band is not None, node.attrs.get("has_bias")))
        if offset is None and bias is None:
            return None
        return Mask(
            band=band,
            offset=None if offset is None else step.source(offset, place(offset, *batch, query, key)),
            bias=None if bias is None else step.source(bias, place(bias, *batch, query, key)),
            zero_masked_rows=node.attrs["zero_masked_rows"],
        )

    def chain(operations: tuple[Operation, ...]) -> Formula:
        tracer = Tracer(step.operands)
        terms = [tracer.add(Given())]

        def term(n: int) -> int:
            return terms[n] if n >= 0 else tracer.read(extras[n], place(extras[n], *batch, query, key))

        for op, arguments, dtype in operations:
            terms.append(tracer.add(Apply(op, tuple(map(term, arguments)), dtype)))
        return tracer.formula(tracer.as_last(terms[-1], FLOAT32))

    # The axes that a product sums over never broadcast.
    at_query = (*place(queries, *batch, query, depth)[:-1], depth.at)
    *key_batch, _, which_key = place(keys, *kv_batch, depth, key)
    at_value = (*place(values, *kv_batch, key, column)[:-2], key.at, column.at)
    floats = micro.plain(step.target, FLOAT32)
    step.flops = 2 * count_of((*batch, query, key)) * (depth.extent + columns)
    return Attention(
        batch=batch,
        query=query,
        key=key,
        depth=depth,
        column=column,
        groups=groups,
        queries=step.source(queries, at_query),
        keys=step.source(keys, (*key_batch, depth.at, which_key)),
        values=step.source(values, at_value),
        logits=chain(node.attrs["logits"]),
        mask=mask(),
        weights=chain(node.attrs["weights"]) if node.attrs.get("weights") else None,
        epilogue=step.epilogue(position_of((*batch, query, column))),
        key_tile=choose_tile(step.target, floats, rows=rows, depth=depth.extent, columns=key.extent),
        value_tile=choose_tile(step.target, floats, rows=rows, depth=key.extent, columns=columns),
    )
