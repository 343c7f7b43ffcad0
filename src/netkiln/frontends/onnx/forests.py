"""Brings ONNX's trees, with their seven kinds of test and their missing values, to the one test of `ops.trees`."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from netkiln import ops
from netkiln.base.dtypes import Array, DType
from netkiln.base.errors import ModelError
from netkiln.ir import Value
from netkiln.ops.dynamic import checked
from netkiln.ops.reduction import Reducer, identity_of
from netkiln.ops.trees import TREE_SCORES, TREES_AT_ONCE, Slot

# Threads share even one row's work, by parts of the forest. Each part has its own totals for a row.
_LEAST_PART, _MOST_PARTS, _MOST_TOTALS = 100, 4, 64


class Mode(IntEnum):
    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True)
class Forest:
    """A node is a branch's number, or the number of branches plus a leaf's. Branches may share children."""

    roots: Array
    modes: Array  # from here on, for each branch
    features: Array
    thresholds: Array
    missing_is_true: Array
    if_true: Array
    if_false: Array
    leaf_count: int
    leaves: Array  # from here on, for each weight
    targets: Array
    weights: Array
    members: Sequence[Array] = ()  # for each branch that asks for them

    def check(self, target_count: int) -> None:
        count, children = len(self.modes), np.stack([self.if_true, self.if_false])
        if not _are_below(np.concatenate([children.ravel(), self.roots]), count + self.leaf_count):
            raise ModelError("a tree has a dangling child, which is none of its nodes")
        if not _are_below(self.targets, target_count):
            raise ModelError(f"a leaf has a weight for a target that is not one of the {target_count}")
        if not _are_below(self.modes, len(Mode)) or not _are_below(self.features, 2**31):
            raise ModelError("a tree has a branch with an unknown mode or a negative feature")
        if len(self.members) != np.count_nonzero(self.modes == Mode.BRANCH_MEMBER):
            raise ModelError("its sets of members are not one for each branch that asks for one")
        # Kahn's algorithm: taking away what has no parent leaves nothing but cycles.
        parents = np.bincount(children[children < count], minlength=count)
        orphans = np.flatnonzero(parents == 0)
        while orphans.size:
            below = children[:, orphans].ravel()
            below, times = np.unique(below[below < count], return_counts=True)
            parents[below] -= times
            orphans = below[parents[below] == 0]
        if parents.any():
            raise ModelError("a tree has a cycle: one of its nodes lies below itself")


def _are_below(numbers: Array, limit: int) -> bool:
    return bool(((numbers >= 0) & (numbers < limit)).all())


def scores_of(forest: Forest, x: Value, targets: int, combine: Reducer) -> Value:
    """(rows, targets), in the float type of `x`. A target that no leaf reaches has the identity of `combine`."""
    forest.check(targets)
    needed = int(forest.features.max(initial=0)) + 1
    x = checked(x, lambda needs: needs.at_least(x.shape[1], needed, "it has {0} features, but the trees read {1}"))
    columns, features, thresholds, is_swapped = _tests(forest, x)
    lefts, rights = np.where(is_swapped, [forest.if_false, forest.if_true], [forest.if_true, forest.if_false])
    # Each branch has a pair of slots, which hold copies of its children. The roots follow, and then idle ones.
    count, parts = len(features), max(min(len(forest.roots) // _LEAST_PART, _MOST_TOTALS // targets, _MOST_PARTS), 1)
    idle = np.full(-len(forest.roots) % (parts * TREES_AT_ONCE), count + forest.leaf_count)
    nodes = np.concatenate([np.stack([lefts, rights], 1).ravel(), forest.roots, idle])
    word, is_branch = np.dtype(f"i{x.dtype.itemsize}"), nodes < count
    slots, branches = np.zeros((len(nodes), len(Slot)), word), nodes[is_branch]
    slots[:, Slot.THRESHOLD], slots[:, Slot.LEFT] = np.array(np.nan, x.dtype).view(word), np.arange(len(nodes)) - 1
    slots[:, Slot.LEAF] = np.maximum(nodes - count, 0)
    slots[is_branch, : Slot.LEAF] = np.stack([thresholds.view(word)[branches], features[branches], 2 * branches], 1)
    scores, firsts = _leaf_scores(forest, targets, combine, x.dtype)
    tables = slots, np.arange(2 * count, len(nodes), dtype=word).reshape(parts, -1), scores, firsts.astype(word)
    totals = TREE_SCORES(columns, *map(ops.constant, tables), targets=targets, combine=combine)
    return ops.cast(ops.reduce(totals, combine, 0, keepdims=False), x.dtype)


def _tests(forest: Forest, x: Value) -> tuple[Value, Array, Array, Array]:
    """The columns, and for each branch its column, its threshold, and whether being at most that means false.

    Missing values are above every threshold. Where they must go the other way, the column is a negated feature. A test
    for equality has a column of its own, which is 0 or 1.
    """
    modes, missing = forest.modes, forest.missing_is_true.astype(bool)
    is_negated = np.isin(modes, [Mode.BRANCH_GTE, Mode.BRANCH_GT]) ^ missing
    is_strict = np.isin(modes, [Mode.BRANCH_LT, Mode.BRANCH_GT]) ^ missing
    exact = np.where(is_negated, -1.0, 1.0) * forest.thresholds
    with np.errstate(over="ignore"):
        thresholds = exact.astype(x.dtype)
    is_over = (thresholds > exact) | ((thresholds == exact) & is_strict)
    lowered = np.where(thresholds == -np.inf, np.nan, np.nextafter(thresholds, -np.inf))
    thresholds = np.where(is_over, lowered, np.where(np.isnan(exact) & missing, np.inf, thresholds)).astype(x.dtype)

    is_order = modes < Mode.BRANCH_EQ
    features, parts = forest.features.copy(), [x]
    if not is_order.all() or is_negated.any():
        used, features[is_order] = np.unique((2 * forest.features + is_negated)[is_order], return_inverse=True)
        parts = [ops.take(x, ops.constant(used // 2), 1) * (1 - 2 * (used % 2)).astype(x.dtype)]
    if not is_order.all():
        tested, numbers = _equalities(forest, np.flatnonzero(~is_order), x)
        features[~is_order], thresholds[~is_order] = numbers + parts[0].shape[1], 0.5
        parts.append(tested)
    return ops.concat(parts, 1), features, thresholds, np.where(is_order, missing, modes != Mode.BRANCH_NEQ)


def _equalities(forest: Forest, branches: Array, x: Value) -> tuple[Value, Array]:
    """A column for each distinct test, which is 1 where the feature is among its values, and each branch's column."""
    members, columns, numbers = iter(forest.members), dict[tuple[int, bool, tuple[float, ...]], int](), []
    for branch in branches:
        mode = forest.modes[branch]
        values = next(members) if mode == Mode.BRANCH_MEMBER else forest.thresholds[branch : branch + 1]
        takes_missing = bool(forest.missing_is_true[branch]) and mode != Mode.BRANCH_NEQ  # which NaN passes anyway
        numbers.append(columns.setdefault((forest.features[branch], takes_missing, tuple(values)), len(columns)))
    features, take_missing, sets = zip(*columns, strict=True)
    table = np.full((len(sets), max(1, *map(len, sets))), np.nan, x.dtype)
    for row, own in zip(table, sets, strict=True):
        row[: len(own)] = own
    picked = ops.take(x, ops.constant(np.array(features)), 1)
    is_member = ops.reduce_max(ops.cast(ops.equal(ops.expand_dims(picked, 2), ops.constant(table)), x.dtype), 2, False)
    return ops.where(ops.is_nan(picked), ops.constant(take_missing, x.dtype), is_member), np.array(numbers)


def _leaf_scores(forest: Forest, targets: int, combine: Reducer, dtype: DType) -> tuple[Array, Array]:
    """A run of targets for each leaf, and where it starts. The last row is that of the idle trees."""
    firsts = np.full(forest.leaf_count + 1, targets)
    np.minimum.at(firsts, forest.leaves, forest.targets)
    width = int((forest.targets - firsts[forest.leaves]).max(initial=0)) + 1
    firsts = np.minimum(firsts, targets - width)
    scores = np.full((len(firsts), width), identity_of(combine, dtype), dtype)
    places = forest.leaves, forest.targets - firsts[forest.leaves]
    getattr(np, combine).at(scores, places, forest.weights.astype(dtype))
    return scores, firsts
