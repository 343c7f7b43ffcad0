"""Reading and writing at positions that data gives."""

from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ops
from netkiln.base.dtypes import BOOL, INT32, INT64, UINT8
from netkiln.frontends.aten.arguments import at_least, at_least_1d, axis_of, flat, require, same_type
from netkiln.frontends.aten.dtypes import tensor_of
from netkiln.frontends.aten.errors import OutOfRange, index_errors
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value, dim
from netkiln.ir.types import checking_indices
from netkiln.ops.core import as_array
from netkiln.ops.dynamic import checked, provided, read_sizes, with_shape
from netkiln.ops.indexing import OUT_OF_RANGE, along_axis
from netkiln.ops.selection import nonzero, unravel


@checking_indices()
def from_front(index: Value, size: Size) -> Value:
    """`index` as int64, for an operator that refuses the negative indices that `ops` would count from the end."""
    require(index.dtype in (INT32, INT64), f"Expected dtype int32 or int64 for index, but got {index.dtype}")
    index, known = ops.cast(index, INT64), as_array(index)
    if known is not None and (known >= 0).all():
        return index
    (least,) = read_sizes(ops.minimum(ops.reduce_min(index), 0), signed=True)
    return checked(index, lambda needs: needs.nonnegative(least, OUT_OF_RANGE, least, size))


@checking_indices()
def element_indices(x: Value, axis: int, index: Value) -> list[Value]:
    """For `gather` and `scatter`, whose index has the rank of `x`, which is not 0."""
    index = at_least_1d(index)
    require(index.rank == x.rank, "Index tensor must have the same number of dimensions as the input tensor")
    for each, size in enumerate(index.shape):
        if each != axis:
            index = at_least(index, x.shape[each], size, f"on dimension {each} the input has {{0}} and the index {{1}}")
    return along_axis(from_front(index, x.shape[axis]), axis)


@aten_op("gather")
def gather(x: Value, axis: int, index: Value, *, sparse_grad: bool = False) -> Value:
    axis, rows = axis_of(axis, x.rank), at_least_1d(x)
    if index.size == 0:
        return ops.full(index.shape, 0, x.dtype)
    return ops.reshape(ops.gather(rows, element_indices(rows, axis, index)), index.shape)


def vector(index: Value) -> Value:
    if index.rank > 1:
        raise OutOfRange(f"Index is supposed to be a vector, but is {index.type}")
    return flat(index)


@aten_op("index_select")
def index_select(x: Value, axis: int, index: Value) -> Value:
    axis, rows = axis_of(axis, x.rank), at_least_1d(x)
    result = ops.take(rows, from_front(vector(index), rows.shape[axis]), axis)
    return result if x.rank else ops.reshape(result, ())


@aten_op("take")
def take(x: Value, index: Value) -> Value:
    return ops.take(flat(x), index, 0)


class Selection(NamedTuple):
    """NumPy's advanced indexing, as indices on the leading axes of a transposition."""

    order: list[int]
    indices: list[Value]
    position: int  # where the indices' axes go in the result

    @property
    def rank(self) -> int:
        return max(index.rank for index in self.indices)

    def result_order(self) -> list[int]:
        """The transposition from what `ops.gather` gives to what PyTorch does."""
        rank, end = self.rank, self.rank + len(self.order) - len(self.indices)
        return [*range(rank, rank + self.position), *range(rank), *range(rank + self.position, end)]


def selection(x: Value, items: Sequence[Value | None]) -> Selection:
    found: dict[int, Value] = {}
    axis = 0
    for item in items:
        is_mask = item is not None and item.dtype in (BOOL, UINT8)
        count = item.rank if item is not None and is_mask else 1
        if axis + count > x.rank:
            raise OutOfRange(f"too many indices for tensor of dimension {x.rank}")
        if item is not None and is_mask:
            shape = x.shape[axis : axis + count]
            with index_errors():
                mask = with_shape(item, shape, "the mask")
            found.update(enumerate(unravel(ops.flat_nonzero(ops.cast(mask, BOOL)), shape), axis))
        elif item is not None:
            if item.dtype not in (INT32, INT64):
                raise OutOfRange("tensors used as indices must be long, int, byte or bool tensors")
            found[axis] = item
        axis += count
    require(found, "at least one index must be given")
    adjacent = max(found) - min(found) == len(found) - 1
    order = [*found, *(each for each in range(x.rank) if each not in found)]
    return Selection(order, list(found.values()), min(found) if adjacent else 0)


@aten_op("index.Tensor", "_unsafe_index")
def index(x: Value, items: Sequence[Value | None]) -> Value:
    chosen = selection(x, items)
    with index_errors():
        return ops.transpose(ops.gather(ops.transpose(x, chosen.order), chosen.indices), chosen.result_order())


@aten_op("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    require(mask.dtype == BOOL, f"expected a BoolTensor for mask, but got {mask.dtype}")
    shape = ops.where(mask, x, x).shape
    return ops.take(flat(ops.broadcast_to(x, shape)), ops.flat_nonzero(ops.broadcast_to(mask, shape)), 0)


@aten_op("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    require(mask.dtype == BOOL, f"expected a BoolTensor for mask, but got {mask.dtype}")
    same_type(x, source)
    mask = ops.broadcast_to(mask, ops.where(mask, x, x).shape)
    ones = ops.cast(flat(mask), INT64)
    (count,) = read_sizes(ops.reduce_sum(ones))
    source = at_least(flat(source), source.size, count, "the source has {0} elements, but the mask {1} ones")
    taken = ops.take(ops.pad(source, [(1, 0)]), ops.cumulative(ones, "add", 0), 0)
    return ops.where(mask, ops.reshape(taken, mask.shape), x)


@aten_op("masked_scatter_backward")
def masked_scatter_backward(gradient: Value, mask: Value, shape: Sequence[Size]) -> Value:
    chosen = masked_select(gradient, mask)
    return ops.reshape(ops.pad(chosen, [(0, dim.product(shape) - chosen.size)]), shape)


@aten_op("nonzero")
def nonzero_rows(x: Value) -> Value:
    return nonzero(x, 1)


@aten_op("nonzero_static")
def nonzero_static(x: Value, *, size: Size, fill_value: int = -1) -> Value:
    rows = nonzero(x, 1)
    return ops.pad(rows, [(0, size - rows.shape[0]), (0, 0)], fill_value)


@aten_op("repeat_interleave.Tensor")
def repeat_interleave(counts: Value, *, output_size: Size | None = None) -> Value:
    require(counts.rank == 1 and counts.dtype in (INT32, INT64), "repeats must be a vector of int32 or int64")
    wide = ops.cast(provided(counts, counts >= 0, "repeats can not be negative"), INT64)
    summed = ops.reduce_sum(wide)
    if output_size is None:
        (output_size,) = read_sizes(summed)
    else:
        wide = provided(wide, ops.equal(summed, output_size), "output_size is not the sum of repeats")
    ends = ops.scatter(ops.full([output_size + 1], 0, INT64), [ops.cumulative(wide, "add", 0)], tensor_of(1), "add")
    return ops.cast(ops.narrow(ops.cumulative(ends, "add", 0), 0, 0, output_size), counts.dtype)
