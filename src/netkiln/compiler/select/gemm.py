"""Describes products and convolutions to the GEMM's driver."""

from dataclasses import replace

from netkiln.base.dtypes import is_float
from netkiln.compiler.fuse.views import Position, broadcast_position, indices_for, position_of, unflatten
from netkiln.compiler.lower.operators import PACKED_WEIGHTS
from netkiln.compiler.select.builder import StepBuilder, under_window
from netkiln.compiler.select.tracing import Tracer
from netkiln.ir import Node, Size, dim
from netkiln.kernels.core.formula import Load, index
from netkiln.kernels.core.loops import Indices
from netkiln.kernels.gemm.blocks import BlockMicrokernel
from netkiln.kernels.gemm.driver import MatMul
from netkiln.kernels.gemm.rounding import RoundRows


def matmul(step: StepBuilder, node: Node) -> MatMul:
    (x, panels, *choices), shape = node.inputs, node.output.shape
    # With one right operand for the whole batch, the batch is just more rows.
    batch = indices_for(shape[:-2] if panels.rank > 3 else (), "batch")
    batch_shape, row_shape = shape[: len(batch)], shape[len(batch) : -1]
    row, column = index("row", dim.product(row_shape)), index("column", shape[-1])
    leading = (*position_of(batch), *unflatten(row.at, row_shape))
    left_row = broadcast_position(leading, shape[:-1], x.shape[:-1])
    choice = None
    if choices:
        tracer = Tracer(step.operands)
        chosen = tracer.add(step.address(node, 2, position_of(batch)))
        right_matrix: Position = (tracer.look_up(node, chosen, panels.shape[0]),)
        choice = tracer.formula()
    else:
        right_matrix = broadcast_position(position_of(batch), batch_shape, panels.shape[:-3])
    microkernel = node.attrs["tile"].microkernel
    depth = panels.shape[-2] * microkernel.format.size if isinstance(microkernel, BlockMicrokernel) else x.shape[-1]
    step.flops = 2 * node.output.size * depth
    return MatMul(
        batch=batch,
        row=row,
        column=column,
        taps=(),
        run=panels.shape[-2],
        left=step.address(node, 0, (*left_row, 0)),
        padding=None,
        panels=step.address(node, 1, (*right_matrix, 0, 0, 0)),
        epilogue=step.epilogue((*leading, column.at)),
        tile=node.attrs["tile"],
        target=step.target,
        streams_weights=panels.op is PACKED_WEIGHTS,
        choice=choice,
    )


def round_rows(step: StepBuilder, node: Node) -> RoundRows:
    (x,) = node.inputs
    *rows, along = indices = indices_for(x.shape, "i")
    source, (result, _) = step.source(x, position_of(indices)), step.operands.place(step.result, 0)
    return RoundRows(tuple(rows), along, source, result, node.attrs["microkernel"])


def conv(step: StepBuilder, node: Node) -> MatMul:
    """A row is a pixel of the result, and a column is a filter."""
    (x, panels, *_), shape = node.inputs, node.output.shape
    window, tile = node.attrs["window"], node.attrs["tile"]
    groups, step_depth = panels.shape[0], tile.microkernel.step_depth
    group = index("group", groups)
    row, column = index("row", dim.product(shape[:-1])), index("column", shape[-1] // groups)
    taps, run = indices_for(window.kernel, "tap"), x.shape[-1] // groups
    picture, *pixel = unflatten(row.at, shape[:-1])
    under, guards = under_window(x, window, tuple(pixel), taps)
    left = step.address(node, 0, (picture, *under, group.at * run), guards)
    left, taps, run = _join_runs(left, taps, run)
    step.flops = 2 * node.output.size * panels.shape[-2] * step_depth
    return MatMul(
        batch=(group,),
        row=row,
        column=column,
        taps=taps,
        run=run // step_depth,
        left=left,
        padding=step.address(node, 2, (0,)).operand if guards else None,
        panels=step.address(node, 1, (group.at, 0, 0, 0)),
        epilogue=step.epilogue((picture, *pixel, group.at * column.extent + column.at)),
        tile=tile,
        target=step.target,
        skips_padding=bool(guards and taps) and max(window.dilations) > 1 and is_float(x.dtype),
    )


def _join_runs(left: Load, taps: Indices, run: Size) -> tuple[Load, Indices, Size]:
    """Where the runs of the last taps lie end to end, and none can be in the padding, they are one longer run."""
    while taps and taps[-1] not in dim.symbols_of(*left.guards):
        by_tap = dim.linear_in(left.offset, taps[-1])
        if by_tap is None:
            break
        start, stride = by_tap
        if stride != run and taps[-1].extent != 1:
            break
        left, run, taps = replace(left, offset=start), run * taps[-1].extent, taps[:-1]
    return left, taps, run
