"""Softmax attention and rotary position embedding."""

import math

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.operators.choices import one_of
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.frontends.onnx.tensors import dtype_of
from netkiln.ir import Operand, Size, Value
from netkiln.ops.attention import Band, attention, join_heads, mask_as_bias, split_heads
from netkiln.ops.movement import pad_axis
from netkiln.ops.rotary import rotate


@onnx_op(since=23)
def Attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    opset: int,
) -> tuple[Value, ...]:
    is_packed = query.rank == 3
    if is_packed:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if {query.rank, key.rank, value.rank} != {4}:
        raise ModelError("Q, K and V must all have rank 3, or all rank 4")
    if min(left_window_size, right_window_size) < -1:
        raise ModelError("a window's size must be -1 or more")
    key, value, past_length = with_past(key, value, past_key, past_value)
    queries, keys, dtype = query.shape[2], key.shape[2], dtypes.arithmetic_dtype(query.dtype)

    offset: Operand = past_length
    biases = []
    if attn_mask is not None:
        bias = mask_as_bias(attn_mask, dtype)
        # Opset 23 only broadcasts a mask, and later ones exclude the keys that it does not reach.
        broadcasts = bias.rank == 0 or (opset < 24 and bias.shape[-1] == 1)
        biases.append(bias if broadcasts else pad_axis(bias, -1, 0, keys - bias.shape[-1], -math.inf))
    if nonpad_kv_seqlen is not None:
        if past_key is not None:
            raise ModelError("nonpad_kv_seqlen cannot go with past_key")
        lengths = ops.reshape(nonpad_kv_seqlen, [query.shape[0], 1, 1, 1])
        offset = lengths - queries
        biases.append(mask_as_bias(ops.iota(keys) < lengths, dtype))
    behind = left_window_size if left_window_size >= 0 else None
    ahead = 0 if is_causal else right_window_size if right_window_size >= 0 else None

    stages = attention(
        query,
        key,
        value,
        total_bias(biases),
        band=Band(behind, ahead),
        offset=offset,
        scale=scale,
        softcap=softcap,
        softmax_dtype=softmax_dtype(softmax_precision, dtype),
        zero_masked_rows=bool(biases) or behind is not None,
    )
    result = join_heads(stages.result) if is_packed else stages.result
    mode = one_of("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    inspected = (stages.scores, stages.capped, stages.logits, stages.weights)[mode]
    return ops.cast(result, query.dtype), key, value, ops.cast(inspected, query.dtype)


def with_past(key: Value, value: Value, past_key: Value | None, past_value: Value | None) -> tuple[Value, Value, Size]:
    """All the keys and values, and how many of them are from the past."""
    if past_key is None and past_value is None:
        return key, value, 0
    if past_key is None or past_value is None:
        raise ModelError("past_key and past_value must be given together")
    return ops.concat([past_key, key], 2), ops.concat([past_value, value], 2), past_key.shape[2]


def total_bias(biases: list[Value]) -> Value | None:
    return sum(biases[1:], biases[0]) if biases else None


def softmax_dtype(precision: int, least: dtypes.DType) -> dtypes.DType:
    """A request for less precision than the arithmetic has is ignored."""
    return dtypes.FLOAT64 if precision and dtype_of(precision) == dtypes.FLOAT64 else least


@onnx_op(since=23)
def RotaryEmbedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    head_size = heads.shape[3]
    pairs = (rotary_embedding_dim or head_size) // 2

    def angles(cache: Value) -> Value:
        rows = cache if position_ids is None else ops.gather(cache, [position_ids])
        if rows.rank != 3:
            raise ModelError(f"the cosines and sines must come to (batch, length, pairs), not {rows.type}")
        rows = ops.reshape(rows, [rows.shape[0], 1, rows.shape[1], pairs])
        for_both = ops.stack([rows, rows], -1 if interleaved else -2)
        return ops.reshape(for_both, [*rows.shape[:-1], 2 * pairs])

    cos, sin = angles(cos_cache), angles(sin_cache)
    rotated = rotate(ops.narrow(heads, 3, 0, 2 * pairs), cos, sin, interleaved=bool(interleaved))
    if 2 * pairs != head_size:
        rotated = ops.concat([rotated, ops.narrow(heads, 3, 2 * pairs, head_size - 2 * pairs)], 3)
    return rotated if x.rank == 4 else join_heads(rotated)
