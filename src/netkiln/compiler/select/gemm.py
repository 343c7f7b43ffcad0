"""Describes products, convolutions and attention to their kernels."""

from netkiln.base.dtypes import FLOAT32
from netkiln.compiler.fuse.groups import Group
from netkiln.compiler.fuse.views import Position, broadcast_position, indices_for, position_of, unflatten
from netkiln.compiler.lower.attention import Operation
from netkiln.compiler.lower.operators import WORKSPACE
from netkiln.compiler.select.builder import Bands, StepBuilder, under_window
from netkiln.compiler.select.tracing import Tracer
from netkiln.ir import Node, TensorType, Value, dim
from netkiln.ir.node import originating_from
from netkiln.kernels.attention import Attention
from netkiln.kernels.conv.winograd import Patches, WinogradInput, WinogradProduct, Workspace, patch_counts
from netkiln.kernels.core.formula import Apply, Formula, Given, Index, Load, index
from netkiln.kernels.core.loops import count_of
from netkiln.kernels.gemm.driver import MatMul
from netkiln.kernels.gemm.tile import Factors, Tile

_BAND_BYTES = 4 * 2**20  # of transformed patches, which then stay in the last-level cache
_LEAST_BAND = 128  # patches, enough to repay reading the weights again
_LINE = 16  # floats in a cache line


def matmul(step: StepBuilder, node: Node) -> MatMul:
    (x, panels), shape = node.inputs, node.output.shape
    # With one right operand for the whole batch, the batch is just more rows.
    batch = indices_for(shape[:-2] if panels.rank > 3 else (), "batch")
    row, column = index("row", dim.product(shape[len(batch) : -1])), index("column", shape[-1])
    leading = (*position_of(batch), *unflatten(row.at, shape[len(batch) : -1]))
    left = step.address(node, 0, (*broadcast_position(leading, shape[:-1], x.shape[:-1]), 0))
    right = step.address(
        node, 1, (*broadcast_position(position_of(batch), shape[: len(batch)], panels.shape[:-3]), 0, 0, 0)
    )
    epilogue = step.epilogue((*leading, column.at))
    step.flops = 2 * node.output.size * x.shape[-1]
    tile, cache = node.attrs["tile"], step.target.l2_bytes
    return MatMul(batch, row, column, (), panels.shape[-2], left, None, right, epilogue, tile, cache)


def conv(step: StepBuilder, node: Node) -> MatMul:
    (x, panels, *_), shape, window = node.inputs, node.output.shape, node.attrs["window"]
    groups, run = panels.shape[0], x.shape[-1] // panels.shape[0]
    group, row = index("group", groups), index("row", dim.product(shape[:-1]))
    column, taps = index("column", shape[-1] // groups), indices_for(window.kernel, "tap")
    pixel = unflatten(row.at, shape[:-1])
    under, guards = under_window(x, window, pixel[1:], taps)
    left = step.address(node, 0, (pixel[0], *under, group.at * run), guards)
    tile, cache = node.attrs["tile"], step.target.l2_bytes
    while taps and taps[-1] not in dim.symbols_of(*guards):
        by_tap = dim.linear_in(left.offset, taps[-1])
        if by_tap is None or (by_tap[1] != run and taps[-1].extent != 1):
            break
        # This tap's runs lie end to end.
        left, run, taps = Load(left.operand, by_tap[0], left.dtype, guards), run * taps[-1].extent, taps[:-1]
    padding = step.address(node, 2, (0,)).operand if guards else None
    right = step.address(node, 1, (group.at, 0, 0, 0))
    epilogue = step.epilogue((*pixel, group.at * column.extent + column.at))
    step.flops = 2 * node.output.size * panels.shape[-2] * tile.factors.group
    return MatMul((group,), row, column, taps, run // tile.factors.group, left, padding, right, epilogue, tile, cache)


def winograd(step: StepBuilder, node: Node) -> Bands:
    """The input's transform and the product take turns, so that only one band is ever held transformed."""
    transforms, channels, target = node.attrs["transforms"], node.inputs[0].shape[-1], step.target
    points, total = (
        transforms[0].points * transforms[1].points,
        dim.product(patch_counts(node.output.shape[:3], transforms)),
    )
    patch_stride = dim.ceil_div(channels, target.lanes()) * target.lanes()
    assert isinstance(patch_stride, int)
    most = max(_BAND_BYTES // (points * patch_stride * FLOAT32.itemsize), _LEAST_BAND)
    bands = dim.maximum(dim.ceil_div(total, most), 1)
    per_band = dim.ceil_div(total, bands)
    # Points an odd number of lines apart do not compete for the same few places in the cache.
    point_stride = dim.ceil_div(per_band * patch_stride, 2 * _LINE) * 2 * _LINE + _LINE
    with originating_from(node.origin):
        memory = WORKSPACE(type=TensorType(FLOAT32, (points * point_stride + per_band,)))

    def inputs_of(user: StepBuilder) -> tuple[Patches, Workspace]:
        picture, y, x, channel = indices_for(node.inputs[0].shape, "under")
        patches = Patches(
            transforms=transforms,
            results=(node.output.shape[0], node.output.shape[1], node.output.shape[2]),
            pads=node.attrs["pads"],
            bands=bands,
            pixel=(picture, y, x),
            channel=channel,
            channels=user.address(node, 0, (picture.at, y.at, x.at, 0)),
            zeros=user.address(node, 1, (0,)).operand,
        )
        return patches, Workspace(user.operands.place(memory, 0)[0], points, point_stride, patch_stride)

    first = StepBuilder(memory, memory, Group(), step.fusion, target)
    picture, y, x, column = indices = indices_for(node.output.shape, "i")
    product = WinogradProduct(
        *inputs_of(step),
        weights=step.address(node, 2, (0, 0, 0, 0)).operand,
        direct_weights=step.address(node, 3, (0, 0, 0, 0)).operand,
        pixel=(picture, y, x),
        column=column,
        epilogue=step.epilogue(position_of(indices)),
        tile=node.attrs["tile"],
        cache_bytes=target.l2_bytes,
    )
    step.flops = 2 * node.output.size * channels * node.inputs[3].shape[1] // bands  # as the direct way counts
    return Bands(bands, (first.build(WinogradInput(*inputs_of(first))), step.build(product)))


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

    floats = Factors(FLOAT32, FLOAT32)
    step.flops = 2 * count_of((*batch, query, key)) * (depth.extent + columns)
    return Attention(
        *(batch, query, key, depth, column),
        queries=step.source(queries, (*place(queries, query, depth)[:-1], depth.at)),
        keys=step.source(keys, (*place(keys, depth, key)[:-2], depth.at, place(keys, depth, key)[-1])),
        values=step.source(values, (*place(values, key, column)[:-2], key.at, column.at)),
        logits=chain(node.attrs["logits"]),
        weights=chain(node.attrs["weights"]) if node.attrs["weights"] else None,
        epilogue=step.epilogue(position_of((*batch, query, column))),
        key_tile=Tile.choose(step.target, floats, rows, depth.extent, key.extent),
        value_tile=Tile.choose(step.target, floats, rows, key.extent, columns),
    )
