"""Embeddings, bags of them, and their gradients."""

import math
from typing import NamedTuple

from netkiln import ops
from netkiln.base import dtypes
from netkiln.frontends.aten.arguments import flat, require
from netkiln.frontends.aten.dtypes import computing, tensor_of
from netkiln.frontends.aten.errors import Missing
from netkiln.frontends.aten.operators.reductions import with_limited_norms
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value
from netkiln.ir.types import checking_indices
from netkiln.ops.dynamic import provided
from netkiln.ops.indexing import along_axis
from netkiln.ops.nn import widening

_SUM, _MAX = 0, 2  # any other mode is the mean


def _histogram(places: Value, amounts: Value | int, count: Size) -> Value:
    return ops.scatter(ops.full([count], 0, dtypes.INT64), [places], tensor_of(amounts), "add")


@checking_indices()
def _rows(indices: Value) -> Value:
    """Unlike other indices, these do not count from the end."""
    require(indices.dtype in (dtypes.INT32, dtypes.INT64), f"indices must be Long or Int, not {indices.dtype}")
    return provided(ops.cast(indices, dtypes.INT64), indices >= 0, "index out of range in self: it is negative")


@aten_op("embedding")
def embedding(
    table: Value, indices: Value, padding: Size = -1, by_frequency: bool = False, sparse: bool = False
) -> Value:
    require(table.rank == 2, "'weight' must be 2-D")
    return ops.take(table, _rows(indices), 0)


@aten_op("embedding_renorm")
def embedding_renorm(table: Value, indices: Value, limit: float, order: float) -> Value:
    rows = flat(indices)
    return ops.scatter(table, [_rows(rows)], with_limited_norms(embedding(table, rows), order, 0, limit))


@aten_op("embedding_dense_backward")
@widening
def embedding_backward(gradient: Value, indices: Value, count: Size, padding: Size, by_frequency: bool) -> Value:
    rows = _rows(indices)
    if by_frequency:
        uses = ops.gather(_histogram(rows, 1, count), [rows])
        gradient = gradient / ops.expand_dims(ops.cast(uses, gradient.dtype), -1)
    if padding != -1:
        gradient = ops.where(ops.expand_dims(ops.equal(rows, padding), -1), 0, gradient)
    return ops.scatter(ops.full([count, gradient.shape[-1]], 0, gradient.dtype), [rows], gradient, "add")


class _Bags(NamedTuple):
    """For each index: its row, its bag, and whether it counts. And for each bag, how many do."""

    rows: Value
    bags: Value
    counted: Value
    sizes: Value

    @staticmethod
    def of(indices: Value, offsets: Value, count: Size, padding: int) -> "_Bags":
        require(indices.rank == offsets.rank == 1, "indices and offsets must be 1-D")
        rows, offsets = _rows(indices), ops.cast(offsets, dtypes.INT64)
        is_sorted = (offsets <= rows.size) & (ops.pad(offsets, [(1, -1)]) <= offsets)
        is_sorted = is_sorted & ((ops.iota(offsets.size) > 0) | ops.equal(offsets, 0))
        offsets = provided(offsets, is_sorted, "offsets must start at 0, never fall, and stay within the indices")
        begun = ops.cumulative(_histogram(offsets, 1, rows.size + 1), "add", 0)
        bags = ops.narrow(begun, 0, 0, rows.size) - 1
        counted, bags = ~ops.equal(rows, padding) & (bags < count), ops.minimum(bags, count - 1)
        return _Bags(rows, bags, counted, _histogram(bags, ops.cast(counted, dtypes.INT64), count))

    def masked(self, vectors: Value, otherwise: float) -> Value:
        return ops.where(ops.expand_dims(self.counted, 1), vectors, otherwise)

    def averaged(self, sums: Value) -> Value:
        return sums / ops.cast(ops.expand_dims(ops.maximum(self.sizes, 1), 1), sums.dtype)


@aten_op("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Value,
    indices: Value,
    offsets: Value,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Value | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> list[Value]:
    found = _Bags.of(indices, offsets, offsets.size - has_end, padding)
    vectors = computing(embedding(table, indices), table.dtype)
    shape, largest = [found.sizes.size, vectors.shape[1]], ops.full([0], 0, dtypes.INT64)
    if mode == _MAX:
        vectors = found.masked(vectors, -math.inf)
        result = ops.scatter(ops.full(shape, -math.inf, vectors.dtype), [found.bags], vectors, "maximum")
        is_best, last = ops.equal(vectors, ops.gather(result, [found.bags])), found.rows.size
        places = found.masked(ops.where(is_best, ops.expand_dims(ops.iota(last), 1), last), 2**62)
        first = ops.scatter(ops.full(shape, last, dtypes.INT64), [found.bags], places, "minimum")
        largest = ops.gather(ops.pad(found.rows, [(0, 1)]), [first])
        result = ops.where(ops.expand_dims(found.sizes > 0, 1), result, 0)
    else:
        vectors = vectors if weights is None else vectors * ops.expand_dims(computing(weights, table.dtype), 1)
        result = ops.scatter(ops.full(shape, 0, vectors.dtype), [found.bags], found.masked(vectors, 0), "add")
        result = result if mode == _SUM else found.averaged(result)
    return [
        ops.cast(result, table.dtype),
        *(ops.cast(each, indices.dtype) for each in (found.bags, found.sizes, largest)),
    ]


@aten_op("_embedding_bag_backward")
@widening
def embedding_bag_backward(
    gradient: Value,
    indices: Value,
    offsets: Value,
    bags: Value,
    sizes: Value,
    largest: Value,
    count: Size,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    padding: int = -1,
) -> Value:
    """PyTorch's devices disagree on `bags` and `sizes`, so these are found again."""
    if sparse or by_frequency:
        raise Missing("sparse gradients and scale_grad_by_freq are not supported")
    found = _Bags.of(indices, offsets, gradient.shape[0], padding)
    zeros = ops.full([count, gradient.shape[1]], 0, gradient.dtype)
    if mode == _MAX:
        gradient = ops.where(ops.expand_dims(found.sizes > 0, 1), gradient, 0)
        return ops.scatter(zeros, along_axis(largest, 0), gradient, "add")
    vectors = ops.gather(gradient if mode == _SUM else found.averaged(gradient), [found.bags])
    vectors = vectors if weights is None else vectors * ops.expand_dims(weights, 1)
    return ops.scatter(zeros, [found.rows], found.masked(vectors, 0), "add")


@aten_op("_embedding_bag_per_sample_weights_backward")
@widening
def embedding_bag_weights_backward(
    gradient: Value, table: Value, indices: Value, offsets: Value, bags: Value, mode: int, padding: int = -1
) -> Value:
    found = _Bags.of(indices, offsets, gradient.shape[0], padding)
    products = ops.gather(gradient, [found.bags]) * embedding(table, indices)
    return ops.reduce_sum(found.masked(products, 0), 1, keepdims=False)
