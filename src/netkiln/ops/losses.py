"""The negative log-likelihood of classes. Inputs are (batch, classes, *spatial) and labels (batch, *spatial)."""

from typing import NamedTuple

from netkiln.base.dtypes import BOOL, INT64, DType
from netkiln.ir import Size, Value
from netkiln.ops.elementwise import cast, equal, where
from netkiln.ops.indexing import along_axis, gather
from netkiln.ops.movement import expand_dims, full, squeeze


class Labels(NamedTuple):
    """Where a label is ignored, its class and its weight are 0."""

    classes: Value
    weights: Value
    counted: Value


def weigh_labels(labels: Value, class_weights: Value | None, ignored: Size | None, dtype: DType) -> Labels:
    labels = cast(labels, INT64)
    counted = full(labels.shape, True, BOOL) if ignored is None else ~equal(labels, ignored)
    classes = where(counted, labels, 0)
    weights = cast(counted, dtype) if class_weights is None else where(counted, gather(class_weights, [classes]), 0)
    return Labels(classes, weights, counted)


def negative_log_likelihoods(log_probabilities: Value, labels: Labels) -> Value:
    picked = squeeze(gather(log_probabilities, along_axis(expand_dims(labels.classes, 1), 1)), 1)
    return where(labels.counted, -picked * labels.weights, 0)
