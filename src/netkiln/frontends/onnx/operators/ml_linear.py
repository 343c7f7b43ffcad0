"""Linear models and support vector machines."""

import itertools

import numpy as np

from netkiln import ops
from netkiln.base.dtypes import FLOAT32
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.operators.ml_scores import (
    ML,
    Floats,
    Ints,
    as_rows,
    best_label,
    floats,
    label_if,
    transformed,
)
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value

_LEAST_PROBABILITY = 1e-7  # these three are LIBSVM's
_MOST_SWEEPS = 100
_TOLERANCE = 0.005


def _linear(x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    scores = as_rows(x) @ ops.transpose(floats(coefficients, count, -1), (1, 0))
    return scores + floats(intercepts) if intercepts else scores


@onnx_op(domain=ML)
def LinearRegressor(
    x: Value, *, coefficients: Floats, intercepts: Floats = (), targets: int = 1, post_transform: str = "NONE"
) -> Value:
    scores = _linear(x, coefficients, intercepts, targets)
    return scores if targets == 1 and post_transform != "PROBIT" else transformed(scores, post_transform)


@onnx_op(domain=ML)
def LinearClassifier(
    x: Value,
    *,
    coefficients: Floats,
    classlabels_ints: Ints,
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels = classlabels_ints
    scores = _linear(x, coefficients, intercepts, len(intercepts or labels))
    if scores.shape[1] != 1:
        return best_label(scores, labels), transformed(scores, post_transform)
    if len(labels) != 2:
        return label_if(scores > 0, (0, 1)), scores
    second = ops.sigmoid(scores) if post_transform == "LOGISTIC" else scores
    return label_if(scores > 0, labels), ops.concat([1 - second, second], 1)


def _kernel(x: Value, vectors: Value, kind: str, parameters: Floats) -> Value:
    """Of each row with each vector."""
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    if kind == "RBF":
        differences = ops.expand_dims(x, 1) - vectors
        return ops.exp(ops.reduce_sum(differences * differences, 2, False) * -gamma)
    products = x @ ops.transpose(vectors, (1, 0))
    if kind == "POLY":
        return (products * gamma + offset) ** degree
    if kind == "SIGMOID":
        return ops.tanh(products * gamma + offset)
    if kind != "LINEAR":
        raise ModelError(f"its kernel_type is '{kind}', not LINEAR, POLY, RBF or SIGMOID")
    return products


@onnx_op(domain=ML)
def SVMRegressor(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    n_supports: int = 0,
    support_vectors: Floats = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    if n_supports:
        x = _kernel(as_rows(x), floats(support_vectors, n_supports, -1), kernel_type, kernel_params)
    scores = _linear(x, coefficients, rho[:1], 1)
    return ops.where(scores > 0, ops.constant(1, FLOAT32), -1) if one_class else scores


@onnx_op(domain=ML)
def SVMClassifier(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints,
    vectors_per_class: Ints = (),
    support_vectors: Floats = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels, count = classlabels_ints, len(classlabels_ints)
    if not sum(vectors_per_class):
        scores = _linear(x, coefficients, rho[:1], count)
        return best_label(scores, labels), transformed(scores, post_transform)

    # One against one: each pair of classes has a decision, which votes for the first if it is positive.
    firsts, seconds = np.array(list(itertools.combinations(range(count), 2))).T
    owners = np.repeat(np.arange(count), vectors_per_class)[:, None]
    by_vector = np.reshape(coefficients, (count - 1, len(owners))).T
    weights = by_vector[:, seconds - 1] * (owners == firsts) + by_vector[:, firsts] * (owners == seconds)
    kernel = _kernel(as_rows(x), floats(support_vectors, len(owners), -1), kernel_type, kernel_params)
    decisions = kernel @ weights.astype(FLOAT32) + floats(rho[: len(firsts)])
    ballots = np.eye(count, dtype=FLOAT32)
    votes = ops.cast(decisions > 0, FLOAT32) @ (ballots[firsts] - ballots[seconds]) + ballots[seconds].sum(0)
    if prob_a:
        wins = ops.sigmoid(-(decisions * floats(prob_a) + floats(prob_b)))
        scores = _coupled(ops.clip(wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), count)
    elif count == 2:
        other = -decisions if post_transform == "NONE" else 1 - decisions
        return best_label(votes, labels), ops.concat([other, decisions], 1)
    else:
        scores = decisions
    return best_label(votes, labels), transformed(scores, post_transform)


def _coupled(wins: Value, count: int) -> Value:
    """Each class's probability from each pair's, by the second method of Wu, Lin and Weng (2004)."""
    pairs, upper = count * (count - 1) // 2, np.triu_indices(count, 1)
    places = np.zeros((count, count), np.int64)
    places[upper] = 1 + np.arange(pairs)
    places[upper[::-1]] = places[upper] + pairs
    beats = ops.take(ops.pad(ops.concat([wins, 1 - wins], 1), [(0, 0), (1, 0)]), ops.constant(places), 1)
    beaten, identity = ops.transpose(beats, (0, 2, 1)), ops.constant(np.eye(count, dtype=FLOAT32))
    diagonal = ops.reduce_sum(beaten * beaten, 2, False)
    q = ops.expand_dims(diagonal, 2) * identity - beats * beaten

    def gradient(p: Value) -> tuple[Value, Value]:
        qp = ops.reduce_sum(q * ops.expand_dims(p, 1), 2, False)
        return qp, ops.reduce_sum(p * qp, 1)

    def improve(own: Value, p: Value) -> tuple[bool, list[Value], list[Value]]:
        (qp, pqp), column = gradient(p), ops.reshape(own, [1])
        step = (pqp - ops.take(qp, column, 1)) / ops.take(diagonal, column, 1)
        return True, [(p + step * ops.take(identity, column, 0)) / (1 + step)], []

    def sweep(_: Value, p: Value) -> tuple[Value, list[Value], list[Value]]:
        qp, pqp = gradient(p)
        is_rough = ops.reduce_max(ops.absolute(qp - pqp), 1) >= _TOLERANCE / count
        (improved,), _stacked = ops.loop(count, [p], improve)
        any_is_rough = ops.reduce_sum(ops.cast(is_rough, FLOAT32), keepdims=False) > 0
        return any_is_rough, [ops.where(is_rough, improved, p)], []

    return ops.loop(_MOST_SWEEPS, [ops.full([wins.shape[0], count], 1 / count, FLOAT32)], sweep)[0][0]
