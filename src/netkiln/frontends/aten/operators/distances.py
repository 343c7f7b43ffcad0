"""Distances between the rows of matrices."""

import math

from netkiln import ops
from netkiln.frontends.aten.arguments import floats_only, require, same_type
from netkiln.frontends.aten.operators.arithmetic import apply, raised
from netkiln.frontends.aten.operators.reductions import norm_over
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value
from netkiln.ops.dynamic import with_shape
from netkiln.ops.numerics import sign


def _differences(a: Value, b: Value) -> Value:
    return a[..., :, None, :] - b[..., None, :, :]


@aten_op("_cdist_forward", "_euclidean_dist")
def cdist(a: Value, b: Value, order: float = 2, compute_mode: int | None = None) -> Value:
    def distances(a: Value, b: Value) -> Value:
        differences = _differences(a, b)
        return ops.squeeze(norm_over(differences, (differences.rank - 1,), order), -1)

    floats_only(a)
    same_type(a, b)
    require(min(a.rank, b.rank) >= 2 and order >= 0, "expected matrices, and a p that is not negative")
    return apply(distances, a.dtype, a, with_shape(b, (*b.shape[:-1], a.shape[-1]), "x2"))


@aten_op("_cdist_backward")
def cdist_backward(gradient: Value, a: Value, b: Value, order: float, distances: Value) -> Value:
    def of_first(gradient: Value, a: Value, b: Value, distances: Value) -> Value:
        differences, lengths = _differences(a, b), distances[..., None]
        size = ops.absolute(differences)
        if order == math.inf:  # the distances that were given may have been rounded to a narrow type
            share = ops.cast(ops.equal(size, ops.reduce_max(size, -1)), a.dtype)
        else:
            share = raised(size / lengths, order - 1)
        slopes = ops.where(ops.equal(size, 0) | (order == 0), 0, sign(differences) * share)
        return ops.reduce_sum(slopes * gradient[..., None], -2, keepdims=False)

    if 0 in distances.shape:
        return ops.full(a.shape, 0, a.dtype)
    return apply(of_first, a.dtype, gradient, a, b, distances)


def _pair_count(rows: Size) -> Size:
    return rows * (rows - 1) // 2


def _pair_numbers(rows: Size) -> Value:
    """For each two rows, their place in the upper triangle. A row and itself get the place after the last."""
    first, second = ops.iota(rows)[:, None], ops.iota(rows)
    low, high = ops.minimum(first, second), ops.maximum(first, second)
    return ops.where(low < high, low * rows - low * (low + 3) / 2 + high - 1, _pair_count(rows))


@aten_op("_pdist_forward")
def pdist(x: Value, order: float = 2) -> Value:
    distances, pairs = cdist(x, x, order), _pair_count(x.shape[0])
    packed = ops.scatter(ops.full([pairs + 1], 0, x.dtype), [_pair_numbers(x.shape[0])], distances)
    return ops.narrow(packed, 0, 0, pairs)


@aten_op("_pdist_backward")
def pdist_backward(gradient: Value, x: Value, order: float, distances: Value) -> Value:
    def square(packed: Value) -> Value:
        return ops.take(ops.pad(packed, [(0, 1)]), _pair_numbers(x.shape[0]), 0)

    return cdist_backward(square(gradient), x, x, order, square(distances))
