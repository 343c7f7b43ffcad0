"""Operators that combine the elements along axes."""

from collections.abc import Callable, Sequence

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.errors import ModelError
from netkiln.frontends.deferred import known_ints
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value, dim
from netkiln.ops.core import Axes, normalize_axes, normalize_axis
from netkiln.ops.dynamic import checked
from netkiln.ops.movement import pad_axis
from netkiln.ops.nn import widening
from netkiln.ops.numerics import log_sum_exp
from netkiln.ops.reduction import Reducer, arg_extreme, identity_of, scan

_Reduction = Callable[[Value, Axes], Value]


def _in_floats(reduction: _Reduction) -> _Reduction:
    """Computes in a float type that is wide enough, whatever the input's type."""

    def computed(x: Value, axes: Axes) -> Value:
        wide = dtypes.arithmetic_dtype(x.dtype) if dtypes.is_float(x.dtype) else dtypes.FLOAT64
        return ops.cast(reduction(ops.cast(x, wide), axes), x.dtype)

    return computed


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceL1": lambda x, axes: ops.reduce_sum(ops.absolute(x), axes),
    "ReduceL2": _in_floats(lambda x, axes: ops.sqrt(ops.reduce_sum(x * x, axes))),
    "ReduceLogSum": _in_floats(lambda x, axes: ops.log(ops.reduce_sum(x, axes))),
    "ReduceLogSumExp": _in_floats(log_sum_exp),
    "ReduceMax": ops.reduce_max,
    "ReduceMean": ops.mean,
    "ReduceMin": ops.reduce_min,
    "ReduceProd": lambda x, axes: ops.reduce(x, "multiply", axes),
    "ReduceSum": ops.reduce_sum,
    "ReduceSumSquare": lambda x, axes: ops.reduce_sum(x * x, axes),
}


def _register(name: str, reduction: _Reduction) -> None:
    def reduce(x: Value, axes: Sequence[int] | None, keepdims: int) -> Value:
        reduced = normalize_axes(axes, x.rank)
        result = widening(reduction)(x, reduced)
        return result if keepdims else ops.squeeze(result, reduced)

    @onnx_op(name=name)
    def with_attribute(x: Value, *, axes: Sequence[int] = (), keepdims: int = 1) -> Value:
        return reduce(x, axes or None, keepdims)

    @onnx_op(since=13 if name == "ReduceSum" else 18, name=name)
    def with_input(x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        listed = [] if axes is None else known_ints(axes, "the axes")
        return reduce(x, listed if listed or noop_with_empty_axes else None, keepdims)


for _name, _reduction in _REDUCTIONS.items():
    _register(_name, _reduction)


def _register_arg_extreme(name: str, largest: bool) -> None:
    @onnx_op(name=name)
    def convert(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis = normalize_axis(axis, x.rank)
        others = dim.product(x.shape[:axis] + x.shape[axis + 1 :])
        margin = dim.maximum(x.shape[axis] - 1, -others)
        x = checked(x, lambda needs: needs.nonnegative(margin, "an empty axis has no largest or smallest element"))
        index = arg_extreme(x, axis, largest, bool(select_last_index))
        return index if keepdims else ops.squeeze(index, axis)


_register_arg_extreme("ArgMax", largest=True)
_register_arg_extreme("ArgMin", largest=False)


@widening
def _cumulative(x: Value, combine: Reducer, axes: Sequence[int], exclusive: int, reverse: int) -> Value:
    if len(axes) != 1:
        raise ModelError(f"it takes one axis, not {len(axes)}")
    (axis,) = axes
    if exclusive:
        shift = -1 if reverse else 1
        x = pad_axis(x, axis, shift, -shift, identity_of(combine, x.dtype))
    return scan(x, combine, axis, bool(reverse))


@onnx_op(since=11)
def CumSum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _cumulative(x, "add", known_ints(axis, "the axis"), exclusive, reverse)


@onnx_op(since=26)
def CumProd(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _cumulative(x, "multiply", known_ints(axis, "the axis"), exclusive, reverse)
