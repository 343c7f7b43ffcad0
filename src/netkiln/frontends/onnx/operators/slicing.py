"""Operators that cut, join and pad tensors."""

from collections.abc import Callable, Sequence
from functools import partial

from netkiln import ops
from netkiln.base.errors import ModelError
from netkiln.frontends.deferred import known_ints, sizes_in
from netkiln.frontends.onnx.operators.choices import choose
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Operand, Size, Value, dim
from netkiln.ops import movement
from netkiln.ops.core import as_value, normalize_axes, normalize_axis
from netkiln.ops.dynamic import as_one_symbol, checked
from netkiln.ops.indexing import positions
from netkiln.ops.numerics import floored_remainder
from netkiln.ops.sampling import fold_into_axis


@onnx_op(since=4)
def Concat(*parts: Value, axis: int) -> Value:
    # PyTorch lets a tensor of shape (0,) join any other, and its exporters keep those.
    return ops.concat([part for part in parts if part.shape != (0,)] or parts[:1], axis)


def _distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    if len(normalize_axes(axes, rank)) != len(axes):
        raise ModelError(f"the axes {list(axes)} name one axis twice")
    return [normalize_axis(axis, rank) for axis in axes]


def _slice(
    x: Value, starts: Sequence[Size], ends: Sequence[Size], axes: Sequence[int] | None, steps: Sequence[Size] | None
) -> Value:
    axes = _distinct_axes(range(len(starts)) if axes is None else axes, x.rank)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("its starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _slice_one(x, axis, start, end, step)
    return x


def _slice_one(x: Value, axis: int, start: Size, end: Size, step: Size) -> Value:
    x = checked(x, lambda needs: needs.at_least(dim.maximum(step, -step), 1, "a slice has the step 0"))
    if not dim.is_nonnegative(step) and not dim.is_nonnegative(start + 1):
        # Unlike Python's, a backward slice that starts before the axis still takes the first element.
        start = dim.maximum(start, -x.shape[axis])
    return movement.slice_axis(x, axis, start, end, step)


@onnx_op()
def Slice_1(x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None) -> Value:
    return _slice(x, starts, ends, axes, None)


@onnx_op(since=10)
def Slice(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    return _slice(
        x,
        sizes_in(starts, "the starts", signed=True),
        sizes_in(ends, "the ends", signed=True),
        None if axes is None else known_ints(axes, "the axes"),
        None if steps is None else sizes_in(steps, "the steps", signed=True),
    )


def split_into(x: Value, lengths: Sequence[Size], axis: int) -> list[Value]:
    axis = normalize_axis(axis, x.rank)
    total, size = sum(lengths), x.shape[axis]
    x = checked(x, lambda needs: needs.equal(total, size, "parts that add up to {0} cannot split an axis of {1}"))
    return movement.split(x, lengths, axis)


@onnx_op(since=2)
def Split_2(x: Value, *, axis: int = 0, split: Sequence[Size] = (), outputs: Sequence[bool]) -> tuple[Value, ...]:
    lengths = split or [x.shape[normalize_axis(axis, x.rank)] // len(outputs)] * len(outputs)
    if len(lengths) != len(outputs):
        raise ModelError(f"it has {len(outputs)} outputs for {len(lengths)} parts")
    return tuple(split_into(x, lengths, axis))


@onnx_op(since=13)
def Split(
    x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: Sequence[bool]
) -> tuple[Value, ...]:
    if num_outputs is None:
        return Split_2(x, axis=axis, split=() if split is None else sizes_in(split, "the split"), outputs=outputs)
    if split is not None or num_outputs != len(outputs):
        raise ModelError("its attribute 'num_outputs' must count its outputs, and excludes the input 'split'")
    size = x.shape[normalize_axis(axis, x.rank)]
    chunk = dim.ceil_div(size, num_outputs)
    return tuple(split_into(x, [*[chunk] * (num_outputs - 1), size - chunk * (num_outputs - 1)], axis))


# For each mode but "constant", the element that a position outside an axis copies.
_PAD_SOURCES: dict[str, Callable[[Value, Size], Value] | None] = {
    "constant": None,
    "edge": partial(fold_into_axis, beyond="border"),
    "reflect": partial(fold_into_axis, beyond="mirror_at_centre"),
    "wrap": lambda index, size: floored_remainder(index, as_value(size, index.dtype)),
}


def _pad(x: Value, amounts: Sequence[Size], axes: Sequence[int], mode: str, fill: Operand) -> Value:
    source = choose("mode", mode, _PAD_SOURCES)
    if len(amounts) != 2 * len(axes):
        raise ModelError(f"padding {len(axes)} axes takes {2 * len(axes)} amounts, not {len(amounts)}")
    pads: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, before, after in zip(_distinct_axes(axes, x.rank), amounts, amounts[len(axes) :], strict=False):
        if any(symbol.low < 0 for symbol in dim.symbols_of(before, after)):
            # One symbol for the new size: a product of such sums would have thousands of terms.
            after = as_one_symbol(before + x.shape[axis] + after) - before - x.shape[axis]
        pads[axis] = before, after
    if source is None:
        return ops.pad(x, pads, fill)
    for axis, (before, after) in enumerate(pads):
        if (before, after) != (0, 0):
            x = _pad_by_copying(x, axis, before, after, source)
    return x


def _pad_by_copying(x: Value, axis: int, before: Size, after: Size, source: Callable[[Value, Size], Value]) -> Value:
    """Negative amounts crop first, and what is left is what gets copied."""
    first = dim.maximum(-before, 0)
    kept, total = x.shape[axis] - first + dim.minimum(after, 0), before + x.shape[axis] + after
    x = checked(x, lambda needs: needs.nonnegative(dim.maximum(kept - 1, -total), "an empty axis has nothing to copy"))
    indices = source(ops.iota(total) - dim.maximum(before, 0), kept)
    return ops.take(x, indices if first == 0 else indices + first, axis)


@onnx_op(since=2)
def Pad_2(x: Value, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Value:
    return _pad(x, pads, range(x.rank), mode, value)


@onnx_op(since=11)
def Pad(
    x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    padded_axes = range(x.rank) if axes is None else known_ints(axes, "the axes")
    scalar = as_value(0, x.dtype) if fill is None or fill.size == 0 else ops.reshape(fill, ())
    return _pad(x, sizes_in(pads, "the pads", signed=True), padded_axes, mode, scalar)


@onnx_op(since=18)
def CenterCropPad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    changed = _distinct_axes(range(x.rank) if axes is None else axes, x.rank)
    for axis, size in zip(changed, sizes_in(shape, "the shape"), strict=True):
        growth = size - x.shape[axis]
        before = dim.maximum(growth, 0) // 2 - dim.maximum(-growth, 0) // 2
        x = movement.pad_axis(x, axis, before, growth - before)
    return x


@onnx_op(since=14)
def Trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = positions(x.shape, -1) - positions(x.shape, -2)
    offset = 0 if k is None else ops.reshape(k, ())
    return ops.where(diagonal >= offset if upper else diagonal <= offset, x, 0)
