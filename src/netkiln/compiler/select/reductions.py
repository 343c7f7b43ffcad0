"""Describes reductions, and what needs a whole row, to their kernels."""

from netkiln.compiler.fuse.views import indices_for, position_of, unflatten
from netkiln.compiler.select.builder import StepBuilder
from netkiln.ir import Node, dim
from netkiln.kernels import rows
from netkiln.kernels.core.formula import index
from netkiln.kernels.core.loops import merge_indices
from netkiln.kernels.elements import Compact
from netkiln.kernels.reduce import Reduce
from netkiln.kernels.sorting import TopIndices
from netkiln.kernels.sweep import CumulativeColumns, Sweep
from netkiln.ops import nn
from netkiln.ops.reduction import CUMULATIVE, TOP_INDICES


def reduction(step: StepBuilder, node: Node) -> Reduce | Sweep:
    (x,), axes = node.inputs, node.attrs["axes"]
    indices = indices_for(x.shape, "i")
    kept = tuple(each for axis, each in enumerate(indices) if axis not in axes)
    reduced = tuple(indices[axis] for axis in axes)
    source = step.source(x, position_of(indices))
    epilogue = step.epilogue(tuple(0 if axis in axes else each.at for axis, each in enumerate(indices)))
    return Reduce.plan(kept, reduced, node.attrs["combine"], x.dtype, [source, epilogue], step.target)


def true_positions(step: StepBuilder, node: Node) -> Compact:
    (flags,) = node.inputs
    along, rank = index("along", flags.size), index("rank", node.output.size)
    return Compact(along, rank, source=step.source(flags, (along.at,)), epilogue=step.epilogue((rank.at,)))


def row_kernel(step: StepBuilder, node: Node) -> rows.RowKernel | Sweep:
    (x,), attrs = node.inputs, node.attrs
    first = attrs["axes"][0] if "axes" in attrs else x.rank - 1
    outer, along = indices_for(x.shape[:first], "i"), index("along", dim.product(x.shape[first:]))
    at = along.extent - 1 - along.at if attrs.get("reverse") else along.at
    position = (*position_of(outer), *unflatten(at, x.shape[first:]))
    common = outer, along, x.dtype, step.source(x, position)
    if node.op is TOP_INDICES:
        rank = index("rank", attrs["count"])
        return TopIndices(*common, step.epilogue((*position[:-1], rank.at)), rank, attrs["largest"])
    of_row = (*position_of(outer), *[0] * (x.rank - first))
    statistics = tuple(step.statistic(value, of_row) for value in node.outputs[1:])
    epilogue = step.epilogue(position)
    if node.op is CUMULATIVE:
        return _scan(rows.Cumulative(*common, epilogue, attrs["combine"]), step)
    if node.op in (nn.softmax_over, nn.log_softmax_over):
        return (rows.Softmax if node.op is nn.softmax_over else rows.LogSoftmax)(*common, epilogue)
    centres = node.op in (nn.standardize, nn.standardize_and_measure)
    return (rows.Standardize if centres else rows.RmsNormalize)(*common, epilogue, attrs["epsilon"], statistics)


def _scan(by_row: rows.Cumulative, step: StepBuilder) -> rows.Cumulative | Sweep:
    """Many columns at once, if they lie side by side."""
    kept, formulas = merge_indices(by_row.rows, [by_row.source, by_row.epilogue])
    column = kept[-1]
    is_wide = dim.bounds(column.extent)[1] >= step.target.lanes() and formulas[0].is_contiguous_anywhere(column)
    if not is_wide or formulas[0].scattered_accesses(column):
        return by_row
    lanes = Sweep.lanes_for(column, formulas, step.target, vectors=2)  # more would spill registers
    return CumulativeColumns(
        *Sweep.arranged(kept, column), (by_row.along,), lanes, by_row.combine, by_row.dtype, *formulas
    )
