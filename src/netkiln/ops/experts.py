"""Routing in a mixture of experts: choosing experts, and moving tokens to them and back."""

import math

from netkiln.base import dtypes
from netkiln.base.dtypes import INT32, INT64
from netkiln.base.errors import ModelError
from netkiln.ir import Size, Value
from netkiln.ops.activations import activation_named
from netkiln.ops.dynamic import with_shape
from netkiln.ops.elementwise import cast, equal, where
from netkiln.ops.indexing import along_axis, gather, iota, scatter
from netkiln.ops.movement import full, reshape
from netkiln.ops.nn import softmax
from netkiln.ops.reduction import reduce_max, reduce_sum, top_indices
from netkiln.ops.selection import ascending, inverted


def _at(x: Value, indices: Value) -> Value:
    return gather(x, along_axis(indices, -1))


def route_tokens(
    logits: Value,
    count: int,
    activation: str,
    bias: Value | None,
    groups: int,
    kept_groups: int,
    best_of_group: int,
    epsilon: float | None,
    factor: float,
) -> tuple[Value, Value, Value]:
    """The weights of each token's `count` best experts, their numbers, and every expert's score.

    `bias` sways the choice but not the weights. The choice is among the `kept_groups` whose `best_of_group` experts
    add up to most, as in DeepSeek-V3. With an `epsilon`, the weights are divided by their sum plus that.
    """
    wide = cast(logits, dtypes.arithmetic_dtype(logits.dtype))
    scores = softmax(wide) if activation == "softmax" else activation_named(activation)(wide)
    ranks = scores if bias is None else scores + cast(with_shape(bias, logits.shape[-1:], "bias"), scores.dtype)
    if groups > 1:
        grouped = reshape(ranks, [*ranks.shape[:-1], groups, ranks.shape[-1] // groups])
        merits = reduce_sum(_at(grouped, top_indices(grouped, best_of_group, -1)), -1, keepdims=False)
        is_kept = reduce_max(equal(top_indices(merits, kept_groups, -1)[..., None, :], iota(groups)[:, None]), -1)
        ranks = reshape(where(is_kept, grouped, -math.inf), ranks.shape)
    experts = top_indices(ranks, count, -1)
    weights = _at(scores, experts)
    if epsilon is not None:
        weights = weights / (reduce_sum(weights, -1) + epsilon)
    return cast(weights * factor, logits.dtype), cast(experts, INT32), scores


def permute_tokens(x: Value, experts: Value) -> tuple[Value, Value, Value]:
    """A copy of each row of `x` for each of its `experts`, in their order.

    Then the place that each of those choices went to, and the choice that each place came from.
    """
    if experts.rank != 2 or not dtypes.is_integer(experts.dtype):
        raise ModelError(f"experts must be integers of (tokens, choices), not {experts.type}")
    order = ascending(reshape(with_shape(experts, [x.shape[0], experts.shape[1]], "experts"), [-1]))
    return gather(x, [order / experts.shape[1]]), cast(inverted(order), INT32), cast(order, INT32)


def unpermute_tokens(rows: Value, places: Value, weights: Value | None) -> Value:
    """For each token, the weighted sum of the `rows` at its `places`, (tokens, choices). A negative one adds 0."""
    if (rows.rank, places.rank) != (2, 2):
        raise ModelError(f"rows and places must be matrices, not {rows.type} and {places.type}")
    is_placed = places >= 0
    wide = cast(rows, dtypes.arithmetic_dtype(rows.dtype))
    chosen = where(is_placed[..., None], gather(wide, [where(is_placed, places, 0)]), 0)
    if weights is not None:
        chosen = chosen * cast(with_shape(weights, places.shape, "weights"), wide.dtype)[..., None]
    return cast(reduce_sum(chosen, 1, keepdims=False), rows.dtype)


def count_tokens(experts: Value, count: Size) -> Value:
    """How often each of the first `count` experts was chosen."""
    chosen = cast(reshape(experts, [-1]), INT64)
    is_counted = (chosen >= 0) & (chosen < count)
    return scatter(full([count], 0, INT64), [where(is_counted, chosen, 0)], cast(is_counted, INT64), "add")
