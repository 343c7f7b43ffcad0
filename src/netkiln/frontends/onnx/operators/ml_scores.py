"""What the models of `ai.onnx.ml` share: rows of features in, and transformed scores and labels out."""

import math
from collections.abc import Sequence

import numpy as np

from netkiln import ops
from netkiln.base.dtypes import FLOAT32, INT64, DType
from netkiln.base.errors import ModelError
from netkiln.ir import Value
from netkiln.ops.reduction import arg_extreme

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order of their numbers

Ints = Sequence[int]
Floats = Sequence[float]

_WINITZKI = 0.147  # ONNX's reference and ONNX Runtime both take his approximation for the inverse of erf


def as_rows(x: Value, dtype: DType = FLOAT32) -> Value:
    if x.rank not in (1, 2):
        raise ModelError(f"it takes one row of features or a matrix of them, not {x.type}")
    return ops.cast(x if x.rank == 2 else ops.expand_dims(x, 0), dtype)


def floats(numbers: Floats, *shape: int) -> Value:
    return ops.constant(np.array(numbers, FLOAT32).reshape(shape or -1))


def transformed(scores: Value, transform: str) -> Value:
    match transform:
        case "NONE":
            return scores
        case "SOFTMAX":
            return ops.softmax(scores)
        case "LOGISTIC":
            return ops.sigmoid(scores)
        case "SOFTMAX_ZERO":
            weights = ops.where(ops.absolute(scores) > 1e-7, ops.exp(scores - ops.reduce_max(scores, 1)), 0)
            return weights / ops.reduce_sum(weights, 1)
        case "PROBIT":
            log = ops.log(4 * scores * (1 - scores))
            half = 2 / (math.pi * _WINITZKI) + log / 2
            size = ops.sqrt(2 * (ops.sqrt(half * half - log / _WINITZKI) - half))
            return ops.where(scores < 0.5, -size, size)
    raise ModelError(f"its post_transform is '{transform}', not one of {', '.join(TRANSFORMS)}")


def best_label(scores: Value, labels: Ints) -> Value:
    if len(labels) != scores.shape[1]:
        raise ModelError(f"it has {len(labels)} labels for {scores.shape[1]} classes")
    return ops.take(ops.constant(labels, INT64), ops.squeeze(arg_extreme(scores, 1), 1), 0)


def label_if(is_second: Value, labels: Ints) -> Value:
    first, second = (ops.constant(each, INT64) for each in labels)
    return ops.where(ops.squeeze(is_second, 1), second, first)
