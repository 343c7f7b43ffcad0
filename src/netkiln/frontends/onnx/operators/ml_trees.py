"""Ensembles of trees."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.base.dtypes import FLOAT32, FLOAT64, INT64, Array
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.forests import Forest, Mode, scores_of
from netkiln.frontends.onnx.operators.ml_scores import (
    ML,
    TRANSFORMS,
    Floats,
    Ints,
    as_rows,
    best_label,
    label_if,
    transformed,
)
from netkiln.frontends.onnx.registry import onnx_op, with_attributes_of
from netkiln.ir import Value
from netkiln.ops.reduction import Reducer, identity_of

_AGGREGATES: dict[str, Reducer] = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}  # by number
_LEAF = len(Mode)


def _columns(**named: Any) -> list[Array]:
    if len({len(each) for each in named.values()}) > 1:
        raise ModelError(f"these must be equally long: {', '.join(f'{name} ({len(x)})' for name, x in named.items())}")
    return [each if isinstance(each, np.ndarray) else np.array(each, INT64) for each in named.values()]


def _numbers(listed: Floats, tensor: Array | None) -> Array:
    return np.array(listed if tensor is None else tensor, FLOAT64).reshape(-1)


def _aggregated(forest: Forest, x: Value, targets: int, aggregate: str) -> Value:
    if aggregate not in _AGGREGATES or targets < 1:
        raise ModelError(f"it cannot take the {aggregate} for {targets} targets")
    x, combine = as_rows(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32), _AGGREGATES[aggregate]
    scores = scores_of(forest, x, targets, combine)
    if combine != "add":
        return ops.where(ops.equal(scores, identity_of(combine, x.dtype)), 0, scores)
    return scores / len(forest.roots) if aggregate == "AVERAGE" else scores


def _forest_by_ids(
    weights: Sequence[Array],
    *,
    nodes_treeids: Ints = (),
    nodes_nodeids: Ints = (),
    nodes_modes: Sequence[str] = (),
    nodes_featureids: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_truenodeids: Ints = (),
    nodes_falsenodeids: Ints = (),
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
) -> Forest:
    """`weights` has the tree, the node, the target and the value of each. A tree's first node is its root."""
    numbers = {**Mode.__members__, "LEAF": _LEAF}
    trees, ids, modes, features, thresholds, if_true, if_false, missing = _columns(
        nodes_treeids=nodes_treeids,
        nodes_nodeids=nodes_nodeids,
        nodes_modes=[numbers.get(each, -1) for each in nodes_modes],
        nodes_featureids=nodes_featureids,
        nodes_values=_numbers(nodes_values, nodes_values_as_tensor),
        nodes_truenodeids=nodes_truenodeids,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_missing_value_tracks_true=nodes_missing_value_tracks_true or np.zeros(len(nodes_modes)),
    )
    if not len(trees) or max(np.abs(each).max(initial=0) for each in (trees, ids, if_true, if_false)) >= 2**31:
        raise ModelError("it has no trees, or a node's id does not fit 32 bits")
    is_branch = modes != _LEAF
    count, keys = int(is_branch.sum()), (trees << 32) + ids
    nodes, order = np.where(is_branch, np.cumsum(is_branch), count + np.cumsum(~is_branch)) - 1, np.argsort(keys)
    if not np.diff(keys[order]).all():
        raise ModelError("two nodes of a tree have the same id")

    def find(tree: Array, id: Array) -> Array:
        found = order[np.minimum(np.searchsorted(keys[order], (tree << 32) + id), len(keys) - 1)]
        return np.where((trees[found] == tree) & (ids[found] == id), nodes[found], -1)

    weighed, targets, values = find(*weights[:2]), *weights[2:]
    if (weighed < 0).any():
        raise ModelError("a weight belongs to no node of its tree")
    on_leaf = weighed >= count  # some exporters also weigh branches
    return Forest(
        roots=nodes[np.sort(np.unique(trees, return_index=True)[1])],
        modes=modes[is_branch],
        features=features[is_branch],
        thresholds=thresholds[is_branch],
        missing_is_true=missing[is_branch],
        if_true=find(trees[is_branch], if_true[is_branch]),
        if_false=find(trees[is_branch], if_false[is_branch]),
        leaf_count=len(keys) - count,
        leaves=weighed[on_leaf] - count,
        targets=targets[on_leaf],
        weights=values[on_leaf],
    )


@onnx_op(domain=ML)
@with_attributes_of(_forest_by_ids)
def TreeEnsembleRegressor(
    x: Value,
    *,
    n_targets: int = 1,
    target_treeids: Ints = (),
    target_nodeids: Ints = (),
    target_ids: Ints = (),
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Any,
) -> Value:
    weights = _columns(
        target_treeids=target_treeids,
        target_nodeids=target_nodeids,
        target_ids=target_ids,
        target_weights=_numbers(target_weights, target_weights_as_tensor),
    )
    scores = _aggregated(_forest_by_ids(weights, **nodes), x, n_targets, aggregate_function)
    base = _numbers(base_values, base_values_as_tensor).astype(scores.dtype)
    scores = scores + base if base.size else scores
    is_left = n_targets == 1 and post_transform != "PROBIT"  # as ONNX Runtime leaves it
    return ops.cast(scores if is_left else transformed(scores, post_transform), FLOAT32)


@onnx_op(domain=ML)
@with_attributes_of(_forest_by_ids)
def TreeEnsembleClassifier(
    x: Value,
    *,
    classlabels_int64s: Ints,
    class_treeids: Ints = (),
    class_nodeids: Ints = (),
    class_ids: Ints = (),
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Value, Value]:
    labels, base = classlabels_int64s, _numbers(base_values, base_values_as_tensor)
    trees, ids, classes, weights = _columns(
        class_treeids=class_treeids,
        class_nodeids=class_nodeids,
        class_ids=class_ids,
        class_weights=_numbers(class_weights, class_weights_as_tensor),
    )
    is_binary = len(labels) == 2 and set(class_ids) in ({0}, {1})  # one score then stands for the second class
    forest = _forest_by_ids([trees, ids, classes * (not is_binary), weights], **nodes)
    scores = _aggregated(forest, x, 1 if is_binary else len(labels), "SUM")
    scores = scores + base[: 1 if is_binary else None].astype(scores.dtype) if base.size else scores
    if not is_binary:
        return best_label(scores, labels), ops.cast(transformed(scores, post_transform), FLOAT32)
    if (weights >= 0).all() and post_transform != "LOGISTIC":  # it is a probability
        label, both = label_if(scores > 0.5, labels), ops.concat([1 - scores, scores], 1)
    else:
        label, both = label_if(scores > 0, labels), ops.concat([-scores, scores], 1)
    return label, ops.cast(transformed(both, post_transform) if post_transform == "LOGISTIC" else both, FLOAT32)


@onnx_op(since=5, domain=ML)
def TreeEnsemble(
    x: Value,
    *,
    tree_roots: Ints,
    nodes_modes: Array,
    nodes_featureids: Ints,
    nodes_splits: Array,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    leaf_targetids: Ints,
    leaf_weights: Array,
    n_targets: int = 1,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    modes, features, thresholds, missing, if_true, true_leaves, if_false, false_leaves = _columns(
        nodes_modes=nodes_modes.astype(INT64),
        nodes_featureids=nodes_featureids,
        nodes_splits=_numbers((), nodes_splits),
        nodes_missing_value_tracks_true=nodes_missing_value_tracks_true or np.zeros(len(nodes_modes)),
        nodes_truenodeids=nodes_truenodeids,
        nodes_trueleafs=nodes_trueleafs,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_falseleafs=nodes_falseleafs,
    )
    targets, weights = _columns(leaf_targetids=leaf_targetids, leaf_weights=_numbers((), leaf_weights))

    def nodes(ids: Array, are_leaves: Array | bool) -> Array:
        return np.where(ids < 0, -1, np.where(are_leaves, ids + len(modes), np.where(ids < len(modes), ids, -1)))

    members = _numbers((), membership_values)
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)[:-1]  # a NaN ends each
    forest = Forest(
        nodes(np.array(tree_roots, INT64), False),
        *(modes, features, thresholds, missing),
        if_true=nodes(if_true, true_leaves),
        if_false=nodes(if_false, false_leaves),
        leaf_count=len(targets),
        leaves=np.arange(len(targets)),
        targets=targets,
        weights=weights,
        members=[each[:-1] for each in sets],
    )
    scores = _aggregated(forest, x, n_targets, dict(enumerate(_AGGREGATES))[aggregate_function])
    return ops.cast(transformed(scores, dict(enumerate(TRANSFORMS))[post_transform]), x.dtype)
