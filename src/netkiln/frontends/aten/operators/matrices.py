"""Matrix products."""

from collections.abc import Sequence

from netkiln import ops
from netkiln.frontends.aten.arguments import axis_of, require, same_type, with_shape
from netkiln.frontends.aten.dtypes import computing, promote_all
from netkiln.frontends.aten.operators.arithmetic import apply, plus, scaled, times
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops.core import with_size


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

    def turned(x: Value, steps: int) -> Value:
        x = with_shape(x, with_size(x.shape, axis, 3), "an input")
        return ops.take(x, ops.remainder(ops.iota(3) + steps, 3), axis)

    return apply(lambda a, b: turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1), a.dtype, a, b)
