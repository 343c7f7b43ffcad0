"""Classification losses."""

from typing import Any

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.operators.choices import one_of
from netkiln.frontends.onnx.registry import onnx_op, with_attributes_of
from netkiln.ir import Value
from netkiln.ops.losses import negative_log_likelihoods, weigh_labels
from netkiln.ops.nn import widening


@onnx_op(since=12)
@widening
def NegativeLogLikelihoodLoss(
    log_probabilities: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    shape = log_probabilities.shape
    if len(shape) < 2 or target.rank != len(shape) - 1 or not dtypes.is_integer(target.dtype):
        raise ModelError(f"targets of {target.type} do not suit an input of {log_probabilities.type}")
    weight = None if weight is None else ops.reshape(weight, shape[1:2])
    labels = weigh_labels(ops.reshape(target, [shape[0], *shape[2:]]), weight, ignore_index, log_probabilities.dtype)
    losses = negative_log_likelihoods(log_probabilities, labels)
    if one_of("reduction", reduction, ("none", "sum", "mean")) == "none":
        return losses
    total = ops.reduce_sum(losses, keepdims=False)
    return total if reduction == "sum" else total / ops.reduce_sum(labels.weights, keepdims=False)


@onnx_op(since=12)
@with_attributes_of(NegativeLogLikelihoodLoss)
def SoftmaxCrossEntropyLoss(
    scores: Value, labels: Value, weights: Value | None = None, **attributes: Any
) -> tuple[Value, Value]:
    log_probabilities = ops.log_softmax(ops.cast(scores, dtypes.arithmetic_dtype(scores.dtype)), 1)
    loss = NegativeLogLikelihoodLoss(log_probabilities, labels, weights, **attributes)
    return ops.cast(loss, scores.dtype), ops.cast(log_probabilities, scores.dtype)
