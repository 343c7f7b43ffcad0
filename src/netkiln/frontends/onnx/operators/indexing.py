"""Operators that read or write at positions that data gives."""

from collections.abc import Sequence

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import INT64
from netkiln.base.errors import ModelError
from netkiln.base.limits import MAX_RANK
from netkiln.frontends.deferred import known_size
from netkiln.frontends.onnx.operators.choices import choose
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value
from netkiln.ops.core import as_value, normalize_axis, with_size
from netkiln.ops.dynamic import with_shape
from netkiln.ops.indexing import Combine, along_axis, positions
from netkiln.ops.numerics import floored_remainder
from netkiln.ops.reduction import combiner

_REDUCTIONS: dict[str, Combine] = {
    "none": "replace",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
    "mean": "add",
}


@onnx_op()
def Gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(x, indices, axis)


def _element_indices(x: Value, indices: Value, axis: int) -> list[Value]:
    if x.rank != indices.rank:
        raise ModelError(f"the indices must have the data's rank, {x.rank}, not {indices.rank}")
    return along_axis(indices, axis)


@onnx_op(since=11)
def GatherElements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, _element_indices(x, indices, axis))


def _coordinates(indices: Value) -> list[Value]:
    """One tensor for each entry of the last axis."""
    count = known_size(indices.shape[normalize_axis(-1, indices.rank)], "the length of an index tuple")
    if count > MAX_RANK:
        raise ModelError(f"an index tuple cannot have {count} entries")
    return [indices[..., position] for position in range(count)]


@onnx_op(since=11)
def GatherND(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ModelError(f"{x.type} and {indices.type} cannot share {batch_dims} batch axes")
    indices = with_shape(indices, x.shape[:batch_dims] + indices.shape[batch_dims:], "the indices")
    batches = [positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return ops.gather(x, batches + _coordinates(indices))


def _scatter(x: Value, indices: Sequence[Value], updates: Value, reduction: str) -> Value:
    combine = choose("reduction", reduction, _REDUCTIONS)
    if combine != "replace":
        combine = combiner(combine, x.dtype)
    if reduction != "mean":
        return ops.scatter(x, indices, updates, combine)
    counts = ops.scatter(ops.full(x.shape, 1, INT64), indices, as_value(1, INT64), "add")
    if dtypes.is_float(x.dtype):
        # Dividing first keeps the sum of large values finite.
        divisors = ops.cast(counts, dtypes.FLOAT64)
        shares = ops.cast(updates, dtypes.FLOAT64) / ops.gather(divisors, indices)
        return ops.cast(ops.scatter(ops.cast(x, dtypes.FLOAT64) / divisors, indices, shares, "add"), x.dtype)
    wide = INT64 if dtypes.is_signed(x.dtype) else dtypes.UINT64
    return ops.cast(_floored_mean(ops.cast(x, wide), indices, ops.cast(updates, wide), ops.cast(counts, wide)), x.dtype)


def _floored_mean(x: Value, indices: Sequence[Value], updates: Value, counts: Value) -> Value:
    """Sums quotients and remainders apart, since the plain sum might overflow."""
    own_counts = ops.gather(counts, indices)
    quotients = ops.scatter(x / counts, indices, updates / own_counts, "add")
    rests = ops.scatter(ops.remainder(x, counts), indices, ops.remainder(updates, own_counts), "add")
    return quotients + (rests - floored_remainder(rests, counts)) / counts


@onnx_op(since=9, name="Scatter")
@onnx_op(since=11)
def ScatterElements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    updates = with_shape(updates, indices.shape, "the updates")
    return _scatter(x, _element_indices(x, indices, axis), updates, reduction)


@onnx_op(since=11)
def ScatterND(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    coordinates = _coordinates(indices)
    updates = with_shape(updates, indices.shape[:-1] + x.shape[len(coordinates) :], "the updates")
    if not coordinates:  # each empty tuple addresses the whole tensor
        return _scatter(x[None], [ops.full(indices.shape[:-1], 0, INT64)], updates, reduction)[0]
    return _scatter(x, coordinates, updates, reduction)


@onnx_op(since=24)
def TensorScatter(
    cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = normalize_axis(axis, cache.rank)
    if axis == 0:
        raise ModelError("the sequence axis cannot be the batch axis")
    update = with_shape(update, with_size(cache.shape, axis, update.shape[axis]), "the update")
    leading = update.shape[: axis + 1]
    slots = positions(leading, axis)
    if write_indices is not None:
        slots = slots + ops.reshape(write_indices, [leading[0]] + [1] * axis)
    if choose("mode", mode, {"linear": False, "circular": True}):
        slots = ops.remainder(slots, cache.shape[axis])
    return ops.scatter(cache, [*(positions(leading, each) for each in range(axis)), slots], update)


@onnx_op(since=10)
def ReverseSequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise ModelError("its batch axis and its time axis must be the first two of its input")
    leading = x.shape[:2]
    times, batches = positions(leading, time_axis), positions(leading, batch_axis)
    lengths = ops.reshape(lengths, batches.shape)
    sources = ops.where(times < lengths, lengths - 1 - times, times)
    return ops.gather(x, [sources, batches] if time_axis == 0 else [batches, sources])
