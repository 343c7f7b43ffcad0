"""Finding elements by their values. The results' sizes depend on the data."""

from typing import NamedTuple

from netkiln.base.dtypes import BOOL, INT64
from netkiln.ir import Shape, Value, dim
from netkiln.ops.control import loop
from netkiln.ops.core import constant
from netkiln.ops.dynamic import flat_nonzero
from netkiln.ops.elementwise import cast, equal, is_nan, remainder
from netkiln.ops.indexing import gather, iota, scatter, take
from netkiln.ops.movement import full, move_axis, pad_axis, reshape, stack
from netkiln.ops.reduction import cumulative, reduce_max, top_indices


def unravel(flat: Value, shape: Shape) -> list[Value]:
    """The index on each axis of flat positions in `shape`."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(remainder(flat, size))
        flat = flat / size
    return [flat, *reversed(coordinates)]


def nonzero(x: Value, axis: int) -> Value:
    """The indices of the elements that are not 0, as a matrix whose `axis` runs over the axes of `x`."""
    flat = flat_nonzero(cast(x, BOOL))
    if not x.rank:
        return full([flat.size, 0] if axis else [0, flat.size], 0, INT64)
    return stack(unravel(flat, x.shape), axis)


def ascending(keys: Value) -> Value:
    return top_indices(keys, keys.size, 0, largest=False)


def inverted(order: Value) -> Value:
    return scatter(order, [order], iota(order.size))


def _row_order(rows: Value) -> Value:
    """Sorts a matrix's rows like words: by stable sorts of its columns, the last one first."""
    count, width = rows.shape
    if width in (0, 1):
        return ascending(rows[:, 0]) if width else iota(count)

    def sort_by_column(step: Value, order: Value) -> tuple[bool, list[Value], list[Value]]:
        keys = gather(rows, [order, -1 - step])
        return True, [take(order, ascending(keys), 0)], []

    (order,), _ = loop(width, [iota(count)], sort_by_column)
    return order


class Groups(NamedTuple):
    firsts: Value  # for each group, its first row
    inverse: Value  # for each row, its group

    @property
    def counts(self) -> Value:
        return scatter(full(self.firsts.shape, 0, INT64), [self.inverse], constant(1, INT64), "add")


def group_slices(x: Value, axis: int, *, sort: bool, nans_equal: bool) -> Groups:
    """The runs of equal slices along `axis`, when they are sorted or else as they come."""
    slices = move_axis(x, axis, 0)
    rows = reshape(slices, [slices.shape[0], dim.product(slices.shape[1:])])
    order = _row_order(rows) if sort else iota(rows.shape[0])
    ordered = take(rows, order, 0)
    previous = pad_axis(ordered, 0, 1, -1)
    same = equal(ordered, previous)
    if nans_equal:
        same = same | (is_nan(ordered) & is_nan(previous))
    starts_group = reduce_max(~same, 1, keepdims=False) | equal(iota(rows.shape[0]), 0)
    groups = cumulative(cast(starts_group, INT64), "add", 0) - 1
    return Groups(take(order, flat_nonzero(starts_group), 0), take(groups, inverted(order), 0))
