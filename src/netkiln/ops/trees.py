"""Ensembles of decision trees, in a form where every step of a walk is the same."""

from enum import IntEnum
from typing import Any

import numpy as np

from netkiln.base.dtypes import FLOAT64, Array
from netkiln.ir import Needs, TensorType
from netkiln.ops.core import Primitive
from netkiln.ops.reduction import Reducer, identity_of

TREES_AT_ONCE = 12  # those of a part are a multiple of this


class Slot(IntEnum):
    """A node's integers, which are as wide as the features. A walk goes to LEFT if its feature is at most the
    threshold, and otherwise to the slot after that. A leaf has a NaN and the slot before its own, and so stays."""

    THRESHOLD = 0  # as bits
    FEATURE = 1
    LEFT = 2
    LEAF = 3  # a row of the leaves' scores


def _scores_type(needs: Needs, x: TensorType, *tables: TensorType, targets: int, combine: Reducer) -> TensorType:
    return TensorType(FLOAT64, (tables[1].shape[0], x.shape[0], targets))


def _scores(x: Array, slots: Array, roots: Array, scores: Array, firsts: Array, targets: int, combine: Reducer) -> Any:
    totals = np.full((len(roots), len(x), targets), identity_of(combine, FLOAT64), FLOAT64)
    rows, (thresholds, features, lefts, leaves) = np.arange(len(x))[:, None], np.ascontiguousarray(slots.T)
    for total, own in zip(totals, roots, strict=True):
        before, at = None, np.broadcast_to(own, (len(x), len(own)))
        while before is None or (before != at).any():
            before, at = at, lefts[at] + ~(x[rows, features[at]] <= thresholds.view(x.dtype)[at])
        for leaf in leaves[at].T:
            places = rows, firsts[leaf][:, None] + np.arange(scores.shape[1])
            total[places] = getattr(np, combine)(total[places], scores[leaf])
    return totals


# Of (rows, features), the slots, the roots as (parts, trees), each leaf's scores, and the target of its first score.
# It gives each part's totals, in float64, so that classes with equal votes tie however the parts divide them.
TREE_SCORES = Primitive("tree_scores", _scores_type, _scores)
