"""Loss functions and their gradients."""

from netkiln import ops
from netkiln.base import dtypes
from netkiln.frontends.aten.arguments import require
from netkiln.frontends.aten.dtypes import computing, result_type
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Shape, Size, Value
from netkiln.ir.types import checking_indices
from netkiln.ops.activations import softplus
from netkiln.ops.dynamic import provided, with_shape
from netkiln.ops.elementwise import LIBM
from netkiln.ops.indexing import along_axis, positions
from netkiln.ops.losses import Labels, negative_log_likelihoods, weigh_labels
from netkiln.ops.nn import widening

_NONE, _MEAN = 0, 1  # any other reduction is the sum


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == _NONE:
        return losses
    return (ops.mean if reduction == _MEAN else ops.reduce_sum)(losses, keepdims=False)


def _unreduced(gradient: Value, slopes: Value, reduction: int) -> Value:
    return slopes * (gradient / slopes.size if reduction == _MEAN else gradient)


def _labels(x: Value, target: Value, weight: Value | None, ignored: Size) -> Labels:
    """`x` has a batch."""
    require(
        target.dtype in (dtypes.INT64, dtypes.INT32, dtypes.UINT8),
        f"expected the target to be Long, but found {target.dtype}",
    )
    target = ops.cast(with_shape(target, [x.shape[0], *x.shape[2:]], "the target"), dtypes.INT64)
    is_valid = ((target >= 0) & (target < x.shape[1])) | ops.equal(target, ignored)
    with checking_indices():
        target = provided(target, is_valid, "a target is out of bounds: its index is out of range for the classes")
    weight = None if weight is None else computing(with_shape(weight, x.shape[1:2], "the weight"), x.dtype)
    return weigh_labels(target, weight, ignored, x.dtype)


@aten_op("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(x: Value, target: Value, weight: Value | None, reduction: int, ignored: Size) -> list[Value]:
    require(x.rank, "input tensor should be 1D or 2D")
    wide = computing(x, x.dtype)
    if x.rank == 1:
        wide, target = ops.expand_dims(wide, 0), ops.reshape(target, [1])
    labels = _labels(wide, target, weight, ignored)
    losses, total = negative_log_likelihoods(wide, labels), ops.reduce_sum(labels.weights, keepdims=False)
    if reduction == _NONE and x.rank > 1:
        return [ops.cast(losses, x.dtype), ops.full([], 0, x.dtype)]
    loss = ops.reduce_sum(losses, keepdims=False)
    return [ops.cast(loss / total if reduction == _MEAN else loss, x.dtype), ops.cast(total, x.dtype)]


@aten_op("nll_loss_backward", "nll_loss2d_backward")
@widening
def nll_loss_backward(
    gradient: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Size, total: Value
) -> Value:
    if x.rank == 1:
        x, target = ops.expand_dims(x, 0), ops.reshape(target, [1])
        return nll_loss_backward(gradient, x, target, weight, reduction, ignored, total)[0]
    labels = _labels(x, target, weight, ignored)
    slopes = ops.where(labels.counted, labels.weights * -(gradient / total if reduction == _MEAN else gradient), 0)
    return ops.where(
        ops.equal(positions(x.shape, 1), ops.expand_dims(labels.classes, 1)), ops.expand_dims(slopes, 1), 0
    )


def _difference(x: Value, target: Value) -> Value:
    dtype = result_type(x, target)
    require(dtypes.is_float(dtype), f"a loss takes floats, not {dtype}")
    return computing(x, dtype) - computing(target, dtype)


@aten_op("mse_loss")
def mse_loss(x: Value, target: Value, reduction: int = _MEAN) -> Value:
    difference = _difference(x, target)
    return ops.cast(_reduced(difference * difference, reduction), result_type(x, target))


@aten_op("mse_loss_backward")
@widening
def mse_loss_backward(gradient: Value, x: Value, target: Value, reduction: int) -> Value:
    return _unreduced(gradient, ops.cast(_difference(x, target), gradient.dtype) * 2, reduction)


@aten_op("smooth_l1_loss")
def smooth_l1_loss(x: Value, target: Value, reduction: int = _MEAN, beta: float = 1.0) -> Value:
    require(beta >= 0, "smooth_l1_loss does not support negative values for beta.")
    size = ops.absolute(_difference(x, target))
    losses = ops.where(size < beta, size * size / (2 * beta), size - beta / 2)
    return ops.cast(_reduced(losses, reduction), result_type(x, target))


@aten_op("smooth_l1_loss_backward")
@widening
def smooth_l1_loss_backward(gradient: Value, x: Value, target: Value, reduction: int, beta: float) -> Value:
    return _unreduced(gradient, ops.clip(ops.cast(_difference(x, target), gradient.dtype) / beta, -1, 1), reduction)


@aten_op("huber_loss")
def huber_loss(x: Value, target: Value, reduction: int = _MEAN, delta: float = 1.0) -> Value:
    require(delta > 0, "huber_loss does not support non-positive values for delta.")
    return smooth_l1_loss(x, target, reduction, delta) * delta


@aten_op("huber_loss_backward")
def huber_loss_backward(gradient: Value, x: Value, target: Value, reduction: int, delta: float) -> Value:
    return smooth_l1_loss_backward(gradient, x, target, reduction, delta) * delta


@aten_op("binary_cross_entropy")
@widening
def binary_cross_entropy(x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN) -> Value:
    is_valid = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    x = provided(x, is_valid, "all elements of input and target should be between 0 and 1")
    losses = (target - 1) * ops.maximum(LIBM["log1p"](-x), -100) - target * ops.maximum(ops.log(x), -100)
    return _reduced(losses if weight is None else losses * weight, reduction)


@aten_op("binary_cross_entropy_backward")
@widening
def binary_cross_entropy_backward(
    gradient: Value, x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    slopes = (x - target) / ops.maximum((1 - x) * x, 1e-12)
    return _unreduced(gradient, slopes if weight is None else slopes * weight, reduction)


@aten_op("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None = None, positive: Value | None = None, reduction: int = _MEAN
) -> Value:
    logits, wanted, dtype = computing(x, target.dtype), computing(target, target.dtype), target.dtype
    missed = softplus(-logits)
    if positive is not None:
        missed = missed * ((computing(positive, dtype) - 1) * wanted + 1)
    losses = (1 - wanted) * logits + missed
    return ops.cast(_reduced(losses if weight is None else losses * computing(weight, dtype), reduction), dtype)


@aten_op("soft_margin_loss")
@widening
def soft_margin_loss(x: Value, target: Value, reduction: int = _MEAN) -> Value:
    return _reduced(softplus(-x * ops.cast(target, x.dtype)), reduction)


@aten_op("soft_margin_loss_backward")
@widening
def soft_margin_loss_backward(gradient: Value, x: Value, target: Value, reduction: int) -> Value:
    target = ops.cast(target, x.dtype)
    return _unreduced(gradient, -target * ops.sigmoid(-x * target), reduction)


def _of_rows(gradient: Value, slopes: Value, reduction: int, shape: Shape) -> Value:
    """For a loss that is a mean over each row's classes. `slopes` are those of the sum."""
    rows, classes = slopes.shape
    return ops.reshape(
        slopes * ops.reshape(gradient, [-1, 1]) / (classes * rows if reduction == _MEAN else classes), shape
    )


def _as_rows(x: Value) -> Value:
    return ops.expand_dims(x, range(2 - x.rank))


@aten_op("multi_margin_loss_backward")
@widening
def multi_margin_loss_backward(
    gradient: Value,
    x: Value,
    target: Value,
    power: float,
    margin: float,
    weight: Value | None = None,
    reduction: int = _MEAN,
) -> Value:
    rows, classes = _as_rows(x), ops.reshape(target, [-1, 1])
    is_target = ops.equal(positions(rows.shape, 1), classes)
    excess = margin - ops.gather(rows, along_axis(classes, 1)) + rows
    slopes = ops.where((excess > 0) & ~is_target, 2 * excess if power == 2 else ops.full([], 1, x.dtype), 0)
    slopes = ops.where(is_target, -ops.reduce_sum(slopes, 1), slopes)
    return _of_rows(gradient, slopes if weight is None else slopes * ops.take(weight, classes, 0), reduction, x.shape)


@aten_op("multilabel_margin_loss_backward")
@widening
def multilabel_margin_loss_backward(
    gradient: Value, x: Value, target: Value, reduction: int, is_target: Value
) -> Value:
    """A row's targets end at its first negative one. One that is listed twice counts twice."""
    rows, target = _as_rows(x), _as_rows(target)
    is_listed, places = ops.cumulative(target >= 0, "minimum", 1), along_axis(ops.maximum(target, 0), 1)
    pairs = is_listed[:, :, None] & ops.equal(_as_rows(is_target), 0)[:, None, :]
    misses = ops.cast(pairs & (1 - ops.gather(rows, places)[:, :, None] + rows[:, None, :] > 0), x.dtype)
    slopes = ops.scatter(ops.reduce_sum(misses, 1, False), places, -ops.reduce_sum(misses, 2, False), "add")
    return _of_rows(gradient, slopes, reduction, x.shape)
