"""Matrix products, and the functions of matrices that are made of them."""

import math
from collections.abc import Sequence

import torch

from netkiln import ops
from netkiln.base.dtypes import FLOAT64, INT64, DType
from netkiln.frontends.aten.arguments import at_least, axis_of, floats_only, require, same_type
from netkiln.frontends.aten.dtypes import computing, from_torch, promote_all
from netkiln.frontends.aten.operators.arithmetic import apply, plus, scaled, times
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Shape, Value, dim
from netkiln.ops.core import with_size
from netkiln.ops.dynamic import read_sizes, with_shape
from netkiln.ops.indexing import positions
from netkiln.ops.numerics import is_finite
from netkiln.ops.products import by_groups

_TAYLOR_TERMS = 18  # after which a matrix of norm 1 adds less than float64's rounding


def _product(a: Value, b: Value, ranks: tuple[int, int]) -> Value:
    """In the arithmetic type."""
    require((a.rank, b.rank) == ranks, f"expected tensors of {ranks[0]} and {ranks[1]} dimensions: {a.type}, {b.type}")
    same_type(a, b)
    if a.rank == 3:
        b = with_shape(b, with_size(b.shape, 0, a.shape[0]), "batch2")
    return computing(a, a.dtype) @ computing(b, b.dtype)


def _added(x: Value, product: Value, beta: float, alpha: float) -> Value:
    """With a `beta` of 0 not even a NaN of `x` counts."""
    x = ops.broadcast_to(x, product.shape)
    result = scaled(product, alpha)
    return ops.cast(result if beta == 0 else plus(result, scaled(computing(x, x.dtype), beta)), x.dtype)


def _register(name: str, adding_name: str, ranks: tuple[int, int]) -> None:
    @aten_op(name)
    def product(a: Value, b: Value) -> Value:
        return ops.cast(_product(a, b, ranks), a.dtype)

    @aten_op(adding_name)
    def added(x: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
        same_type(x, a)
        return _added(x, _product(a, b, ranks), beta, alpha)


_register("mm.default", "addmm.default", (2, 2))
_register("bmm.default", "baddbmm.default", (3, 3))
_register("mv", "addmv", (2, 1))


@aten_op("dot", "vdot")
def dot(a: Value, b: Value) -> Value:
    require(a.rank == 1, f"expected 1D tensors, but got {a.type}")
    same_type(a, b)
    return apply(lambda a, b: ops.reduce_sum(a * b, keepdims=False), a.dtype, a, with_shape(b, a.shape, "the second"))


@aten_op("addbmm")
def addbmm(x: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    same_type(x, a)
    return _added(x, ops.reduce_sum(_product(a, b, (3, 3)), 0, keepdims=False), beta, alpha)


@aten_op("addr")
def addr(x: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    require(a.rank == b.rank == 1, f"expected 1D tensors, but got {a.type} and {b.type}")
    dtype = promote_all([x, a, b])
    return _added(ops.cast(x, dtype), times(computing(a, dtype)[:, None], computing(b, dtype)), beta, alpha)


@aten_op("_int_mm")
def int_mm(a: Value, b: Value) -> Value:
    return _product(ops.cast(a, "int32"), ops.cast(b, "int32"), (2, 2))


@aten_op("_grouped_mm")
def grouped_mm(
    a: Value, b: Value, ends: Value | None = None, bias: Value | None = None, dtype: torch.dtype | None = None
) -> Value:
    """A product for each group. An operand of rank 2 has all groups along one axis, and `ends` says where they end."""
    require(bias is None and {a.rank, b.rank} <= {2, 3}, "expected operands of 2 or 3 dimensions, and no bias")
    require((ends is None) == (a.rank == b.rank == 3), "offs must be given exactly if an operand is 2-D")
    target = from_torch(dtype, a.dtype)
    if ends is None:
        return ops.cast(_product(a, b, (3, 3)), target)
    if (a.rank, b.rank) == (3, 2):
        return ops.move_axis(grouped_mm(ops.move_axis(b, 0, 1), ops.move_axis(a, 1, 2), ends, None, dtype), 0, 1)
    if b.rank == 3:
        return by_groups(lambda rows, own: ops.cast(_product(rows, own, (2, 2)), target), [a], ends, [b])
    bounds = ops.pad(ops.cast(ends, INT64), [(1, 0)])

    def multiply(group: Value) -> tuple[bool, list[Value], list[Value]]:
        start, end = read_sizes(ops.gather(bounds, [group + ops.iota(2)]))
        parts = ops.narrow(a, 1, start, end - start), ops.narrow(b, 0, start, end - start)
        return True, [], [ops.cast(_product(*parts, (2, 2)), target)]

    return ops.loop(ends.size, [], multiply)[1][0]


@aten_op("_trilinear")
def trilinear(
    a: Value,
    b: Value,
    c: Value,
    new_in_a: Sequence[int],
    new_in_b: Sequence[int],
    new_in_c: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int = 1,
) -> Value:
    def contract(a: Value, b: Value, c: Value) -> Value:
        early = [axis for axis in summed if axis in new_in_c]
        first = ops.reduce_sum(ops.expand_dims(a, new_in_a) * ops.expand_dims(b, new_in_b), early)
        return ops.reduce_sum(first * ops.expand_dims(c, new_in_c), summed, keepdims=False)

    same_type(a, b, c)
    return apply(contract, a.dtype, a, b, c)


@aten_op("linalg_cross")
def cross(a: Value, b: Value, *, dim: int = -1) -> Value:
    same_type(a, b)
    require(a.rank == b.rank > 0, "the inputs must have the same number of dimensions")
    axis = axis_of(dim, a.rank)

    def rolled(x: Value, steps: int) -> Value:
        x = with_shape(x, with_size(x.shape, axis, 3), "an input")
        return ops.take(x, ops.remainder(ops.iota(3) + steps, 3), axis)

    return apply(lambda a, b: rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1), a.dtype, a, b)


def _identity(shape: Shape, dtype: DType) -> Value:
    return ops.broadcast_to(ops.cast(ops.equal(positions(shape, -2), positions(shape, -1)), dtype), shape)


@aten_op("linalg_householder_product")
def householder_product(vectors: Value, factors: Value) -> Value:
    """Each column below the diagonal, after a 1, is the normal of a reflection."""
    floats_only(vectors)
    same_type(vectors, factors)
    require(vectors.rank >= 2 and factors.rank == vectors.rank - 1, "expected matrices, and a vector for each")
    (rows, columns), count = vectors.shape[-2:], factors.shape[-1]
    factors = with_shape(factors, (*vectors.shape[:-2], count), "tau")
    vectors = at_least(vectors, dim.minimum(rows - columns, columns - count), 0, "expected rows >= columns >= len(tau)")
    if count == 0:
        return _identity(vectors.shape, vectors.dtype)

    def reflect(trip: Value, product: Value) -> tuple[bool, list[Value], list[Value]]:
        column, row = ops.reshape(count - 1 - trip, [1]), ops.iota(rows)[:, None]
        below = ops.cast(ops.take(vectors, column, -1), product.dtype)
        normal = ops.where(row > column, below, ops.cast(ops.equal(row, column), product.dtype))
        factor = ops.cast(ops.take(factors, column, -1), product.dtype)[..., None]
        return True, [product - normal * factor * ops.reduce_sum(normal * product, -2)], []

    return ops.cast(ops.loop(count, [_identity(vectors.shape, FLOAT64)], reflect)[0][0], vectors.dtype)


@aten_op("linalg_solve_triangular")
def solve_triangular(a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Value:
    """By substitution, a row at a time. The other triangle may hold anything."""
    floats_only(a)
    same_type(a, b)
    require(min(a.rank, b.rank) >= 2, "The input tensors must have at least 2 dimensions")
    if not left:
        return _transposed(solve_triangular(*map(_transposed, (a, b)), upper=not upper, unitriangular=unitriangular))
    size = b.shape[-2]
    wide = ops.cast(with_shape(a, (*a.shape[:-2], size, size), "the matrix"), FLOAT64)
    start = ops.broadcast_to(ops.cast(b, FLOAT64), (ops.reduce_sum(wide, -1) * ops.cast(b, FLOAT64)).shape)

    def substitute(trip: Value, x: Value) -> tuple[bool, list[Value], list[Value]]:
        own, row = ops.reshape(size - 1 - trip if upper else trip, [1]), ops.iota(size)[:, None]
        column, solved = ops.take(wide, own, -1), ops.take(x, own, -2)
        solved = solved if unitriangular else solved / ops.take(column, own, -2)
        rest = ops.where(row < own if upper else row > own, x - column * solved, x)
        return True, [ops.where(ops.equal(row, own), solved, rest)], []

    return ops.cast(start if size == 0 else ops.loop(size, [start], substitute)[0][0], a.dtype)


def _transposed(x: Value) -> Value:
    return ops.move_axis(x, -1, -2)


@aten_op("linalg_matrix_exp")
def matrix_exp(x: Value) -> Value:
    """Halves each matrix until Taylor's series is exact in float64, and then squares the sum as often."""
    floats_only(x)
    require(x.rank >= 2, "The input tensor A must have at least 2 dimensions")
    wide = ops.cast(with_shape(x, (*x.shape[:-1], x.shape[-2]), "the matrix"), FLOAT64)
    norm = ops.reduce_max(ops.reduce_sum(ops.absolute(wide), -2), -1)
    halvings = ops.where(is_finite(norm) & (norm > 1), ops.ceil(ops.log(norm) / math.log(2)), 0)
    small, identity = wide / 2.0**halvings, _identity(wide.shape, FLOAT64)

    def add_term(trip: Value, total: Value) -> tuple[bool, list[Value], list[Value]]:
        return True, [identity + small @ total / ops.cast(_TAYLOR_TERMS - trip, FLOAT64)], []

    def square(trip: Value, power: Value) -> tuple[bool, list[Value], list[Value]]:
        return True, [ops.where(ops.cast(trip, FLOAT64) < halvings, power @ power, power)], []

    series = ops.loop(_TAYLOR_TERMS, [identity], add_term)[0]
    return ops.cast(ops.loop(ops.cast(ops.reduce_max(halvings), INT64), series, square)[0][0], x.dtype)
