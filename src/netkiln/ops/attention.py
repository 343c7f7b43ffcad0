"""Attention and its parts. Queries, keys and values are (batch, heads, length, head size).

Keys and values may have fewer heads than the queries: grouped-query attention (Ainslie et al., 2023).
"""

import math
from typing import NamedTuple

from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, INT64, DType
from netkiln.base.errors import ModelError
from netkiln.ir import Operand, Size, Value
from netkiln.ops.core import as_value, composite
from netkiln.ops.elementwise import cast, equal, rsqrt, tanh, where
from netkiln.ops.indexing import iota
from netkiln.ops.movement import broadcast_to, expand_dims, reshape, transpose
from netkiln.ops.nn import softmax
from netkiln.ops.reduction import reduce_max


def split_heads(x: Value, heads: Size) -> Value:
    """(batch, length, heads * size) as (batch, heads, length, size)."""
    if x.rank != 3 or (isinstance(heads, int) and heads < 1):
        raise ModelError(f"cannot split {x.type} into {heads} heads")
    return transpose(reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), [0, 2, 1, 3])


def join_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return reshape(transpose(x, [0, 2, 1, 3]), [batch, length, heads * size])


def repeat_heads(x: Value, heads: Size) -> Value:
    """Repeats each KV head for the query heads of its group."""
    batch, own, *rest = x.shape
    if own == heads:
        return x
    if isinstance(own, int) and isinstance(heads, int) and (own == 0 or heads % own):
        raise ModelError(f"{heads} heads cannot share {own} heads evenly")
    return reshape(broadcast_to(expand_dims(x, 2), [batch, own, heads // own, *rest]), [batch, heads, *rest])


def scaled_scores(query: Value, key: Value, scale: float | None = None) -> Value:
    """Each query's product with each key. The scale defaults to one over the root of the head size."""
    if query.rank != 4 or key.rank != 4:
        raise ModelError(f"queries and keys must be (batch, heads, length, size), not {query.type} and {key.type}")
    products = query @ transpose(repeat_heads(key, query.shape[1]), [0, 1, 3, 2])
    return products * (default_scale(query.shape[3], query.dtype) if scale is None else scale)


def default_scale(head_size: Size, dtype: DType) -> Value:
    return cast(rsqrt(as_value(head_size, dtypes.FLOAT64)), dtype)


def weighted_values(weights: Value, value: Value) -> Value:
    if value.rank != 4:
        raise ModelError(f"values must be (batch, heads, length, size), not {value.type}")
    return weights @ repeat_heads(value, weights.shape[1])


class Band(NamedTuple):
    """How many keys before and after its own position a query sees. None is no limit; `behind` is a sliding window."""

    behind: int | None = None
    ahead: int | None = None

    def mask(self, queries: Size, keys: Size, offset: Operand = 0) -> Value:
        """Which keys each query sees. Query `i` stands at key `offset + i`."""
        distance = iota(keys) - (expand_dims(iota(queries), 1) + offset)
        allowed = as_value(True, BOOL) if self.ahead is None else distance <= self.ahead
        return allowed if self.behind is None else allowed & (distance >= -self.behind)


ALL_KEYS, CAUSAL = Band(), Band(ahead=0)


def mask_as_bias(mask: Value, dtype: DType, excluded: float = -math.inf) -> Value:
    """What to add to scores. A bool mask says which keys take part, and any other is a bias already."""
    return where(mask, as_value(0, dtype), excluded) if mask.dtype == BOOL else cast(mask, dtype)


class Stages(NamedTuple):
    """Attention's result and what came before it. Those cost nothing unless they are used."""

    result: Value
    scores: Value
    capped: Value
    logits: Value
    weights: Value


@composite
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    offset: Value,
    bias: Value | None = None,
    *,
    band: Band,
    scale: float | None,
    softcap: float,
    softmax_dtype: DType,
    zero_masked_rows: bool,
) -> Stages:
    """Vaswani et al., "Attention Is All You Need", 2017. `attention` describes the arguments."""
    scores = scaled_scores(query, key, scale)
    capped = tanh(scores / softcap) * softcap if softcap > 0 else scores
    if band != ALL_KEYS:
        outside = mask_as_bias(band.mask(query.shape[2], key.shape[2], offset), query.dtype)
        bias = outside if bias is None else bias + outside
    logits = capped if bias is None else broadcast_to(capped + bias, scores.shape)
    weights = cast(softmax(cast(logits, softmax_dtype)), query.dtype)
    result = weighted_values(weights, value)
    if bias is not None and zero_masked_rows:
        is_masked = equal(reduce_max(bias, -1) if bias.rank else bias, -math.inf)
        weights, result = (broadcast_to(where(is_masked, 0, each), each.shape) for each in (weights, result))
    return Stages(result, scores, capped, logits, weights)


def attention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    *,
    band: Band = ALL_KEYS,
    offset: Operand = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_dtype: DType | None = None,
    zero_masked_rows: bool = True,
) -> Stages:
    """Scaled dot-product attention, in the arithmetic type.

    `offset` is the first query's position among the keys: a size, or a value of (batch, 1, 1, 1). A key outside the
    `band` has -inf added to its logit. A query with every key masked gives zeros if `zero_masked_rows`, or else NaN.
    """
    dtype = dtypes.arithmetic_dtype(query.dtype)
    if key.rank == value.rank == query.rank == 4 and key.shape[1] != value.shape[1]:
        key, value = repeat_heads(key, query.shape[1]), repeat_heads(value, query.shape[1])
    outputs = scaled_dot_product_attention(
        *(cast(each, dtype) for each in (query, key, value)),
        as_value(0 if band == ALL_KEYS else offset, INT64),
        *([] if bias is None else [cast(bias, dtype)]),
        band=band,
        scale=scale,
        softcap=softcap,
        softmax_dtype=softmax_dtype or dtype,
        zero_masked_rows=zero_masked_rows,
    )
    return Stages(*outputs)
