"""Attention over a KV cache that sessions keep in pages, as in vLLM's PagedAttention (Kwon et al., 2023).

One call takes the new tokens of several sequences, end to end. Its input `SESSIONS` has a row for each sequence: where
its tokens start, how many positions it had before them, and then the addresses of its pages. The reference knows only
new sequences, which is what that input's default describes.
"""

from typing import NamedTuple

import numpy as np

from netkiln.base.dtypes import FLOAT32, INT64, Array, DType
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.base.state import SESSIONS
from netkiln.ir import Needs, Size, TensorType, Value, dim
from netkiln.ops.attention import Band, attention, mask_as_bias
from netkiln.ops.core import Primitive, composite, placeholder
from netkiln.ops.dynamic import with_shape
from netkiln.ops.elementwise import cast, where
from netkiln.ops.indexing import iota, scatter, take
from netkiln.ops.movement import concat, expand_dims, full, narrow, pad_axis, reshape
from netkiln.ops.reduction import reduce_sum

NEW_SESSION = np.zeros((1, 2), INT64)
SPAN = 2  # the columns before the pages


class Scoring(NamedTuple):
    """How causal attention makes its logits."""

    scale: float
    softcap: float = 0.0
    behind: int | None = None  # a sliding window, as in `Band`


def _cached_type(
    needs: Needs,
    query: TensorType,
    key: TensorType,
    value: TensorType,
    spans: TensorType,
    sessions: TensorType,
    sinks: TensorType | None = None,
    *,
    scoring: Scoring,
    dtype: DType,
) -> TensorType:
    (tokens, heads, depth), (_, kv_heads, columns) = query.shape, value.shape
    if not all(isinstance(size, int) and size for size in (heads, depth, kv_heads, columns)):
        raise UnsupportedError("a KV cache needs heads of a fixed number and size")
    if key.shape != (tokens, kv_heads, depth) or value.shape[0] != tokens or heads % kv_heads != 0:
        raise ModelError(f"the queries {query}, keys {key} and values {value} do not fit together")
    needs.equal(spans.shape[0], sessions.shape[0], "the inputs have a batch of {0}, but the session has one of {1}")
    return TensorType(FLOAT32, (tokens, heads, columns))


def _attend_anew(
    query: Array,
    key: Array,
    value: Array,
    spans: Array,
    sessions: Array,
    sinks: Array | None = None,
    *,
    scoring: Scoring,
    dtype: DType,
) -> Array:
    assert not spans[:, 1].any(), "the reference cannot read a session's memory"
    tokens, heads = query.shape[:2]
    key, value = (each.astype(dtype).astype(np.float64).repeat(heads // each.shape[1], 1) for each in (key, value))
    logits = np.einsum("qhd,khd->hqk", query, key, optimize=True) * scoring.scale
    if scoring.softcap:
        logits = np.tanh(logits / scoring.softcap) * scoring.softcap
    at = np.arange(tokens)
    sequence, distance = np.searchsorted(spans[:, 0], at, "right"), at[:, None] - at
    is_seen = (sequence[:, None] == sequence) & (distance >= 0)
    logits = np.where(is_seen if scoring.behind is None else is_seen & (distance <= scoring.behind), logits, -np.inf)
    largest = logits.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(logits - largest)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - largest))
    return np.asarray(np.einsum("hqk,khd->qhd", weights / total, value, optimize=True))


# Appends keys and values of (tokens, KV heads, size) to the cache, which holds `dtype`, and attends causally. `spans`
# is the first columns of `sessions`, or has shorter pasts. `sinks` is a logit for each head that has no value.
CACHED_ATTENTION = Primitive("cached_attention", _cached_type, _attend_anew)


def sessions_input() -> Value:
    """Its sizes are its own, whatever a model has named others."""
    return placeholder(SESSIONS, [dim.symbol("sequences~0"), dim.symbol("columns~0")], INT64)


def spans_of(sessions: Value) -> Value:
    return narrow(sessions, 1, 0, SPAN)


def token_positions(spans: Value, tokens: Size) -> Value:
    """Each token's position in its own sequence."""
    has_begun = cast(expand_dims(iota(tokens), 1) >= spans[:, 0], INT64)
    sequence = reduce_sum(has_begun, 1, keepdims=False) - 1
    return iota(tokens) + take(spans[:, 1] - spans[:, 0], sequence, 0)


def last_tokens(spans: Value, tokens: Size) -> Value:
    """Where each sequence's last token is."""
    return concat([narrow(spans[:, 0], 0, 1, spans.shape[0] - 1), full([1], tokens, INT64)], 0) - 1


def with_new_positions(past: Value | None, new: Value, starts: Value, total: Size) -> Value:
    """A cache that holds each sample's past up to its start, then `new`, then zeros."""
    batch, heads, count, size = new.shape
    past = full([batch, heads, 0, size], 0, new.dtype) if past is None else past
    past = with_shape(past, [batch, heads, past.shape[2], size], "the cache")
    capacity = dim.maximum(past.shape[2], total)
    grown = pad_axis(past, 2, 0, capacity - past.shape[2])
    kept = where(expand_dims(iota(capacity), 1) < starts, grown, 0)
    places = [reshape(iota(batch), [batch, 1, 1]), expand_dims(iota(heads), 1)]
    return scatter(kept, [*places, starts[..., 0] + iota(count)], new)


@composite
def attend_with_past(
    query: Value,
    key: Value,
    value: Value,
    past_key: Value,
    past_value: Value,
    starts: Value,
    lengths: Value,
    *,
    total: Size,
    scoring: Scoring,
) -> tuple[Value, Value, Value]:
    """Causal attention with its cache passed in and out. If that is state, it becomes `CACHED_ATTENTION`.

    `starts` and `lengths` are each sample's positions before and after, as (batch, 1, 1, 1). `total` is the longest.
    """
    key, value = with_new_positions(past_key, key, starts, total), with_new_positions(past_value, value, starts, total)
    stages = attention(
        query,
        narrow(key, 2, 0, total),
        narrow(value, 2, 0, total),
        mask_as_bias(iota(total) < lengths, query.dtype),
        band=Band(scoring.behind, 0),
        offset=starts,
        scale=scoring.scale,
        softcap=scoring.softcap,
    )
    return stages.result, key, value
