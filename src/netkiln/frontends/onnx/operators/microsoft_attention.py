"""ONNX Runtime's attention operators."""

from collections.abc import Sequence
from typing import Any

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import INT64, DType
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.frontends.onnx.operators import attention as standard
from netkiln.frontends.onnx.operators.attention import total_bias, with_past
from netkiln.frontends.onnx.operators.microsoft_quantized import MatMulIntegerToFloat
from netkiln.frontends.onnx.registry import MICROSOFT, onnx_op, with_attributes_of
from netkiln.ir import Size, Value, dim
from netkiln.ops.attention import ALL_KEYS, CAUSAL, attention, join_heads, mask_as_bias, split_heads
from netkiln.ops.dynamic import checked
from netkiln.ops.movement import split


def refuse(**features: object) -> None:
    for name, feature in features.items():
        if isinstance(feature, Value) or feature:
            raise UnsupportedError(f"'{name}' is not supported")


def _padding_bias(mask: Value, batch: Size, keys: Size, dtype: DType, excluded: float) -> Value:
    """`mask` flags the keys to use, for a sample or for each query; or it lists their ends, and perhaps starts."""
    if mask.rank == 1:
        lists = dim.maximum(mask.shape[0] // batch, 1)
        message = "a mask of {0} lists of positions is not supported"
        mask = checked(mask, lambda needs: needs.nonnegative(2 - lists, message, lists))
        bounds = ops.reshape(ops.cast(mask, INT64), [lists, batch, 1, 1, 1])
        allowed = (ops.iota(keys) < bounds[0]) & (ops.iota(keys) >= ops.reduce_sum(bounds[1:], 0, keepdims=False))
    elif mask.rank in (2, 3):
        allowed = ops.expand_dims(mask, range(1, 5 - mask.rank)) > 0
    else:
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
    return mask_as_bias(allowed, dtype, excluded)


def _attend(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    causal_offset: Size | None,
    excluded: float,
    scale: float,
) -> Value:
    dtype, queries, keys = dtypes.arithmetic_dtype(query.dtype), query.shape[2], key.shape[2]
    biases = [] if bias is None else [ops.cast(bias, dtype)]
    if mask is not None:
        biases.append(_padding_bias(mask, query.shape[0], keys, dtype, excluded))
    band, offset = (ALL_KEYS, 0) if causal_offset is None else (CAUSAL, causal_offset)
    if band == CAUSAL and offset + queries != keys:
        # The last query sees every key, even where there are more of those, which no band can say.
        is_last = ops.expand_dims(ops.equal(ops.iota(queries), queries - 1), 1)
        biases.append(mask_as_bias(band.mask(queries, keys, offset) | is_last, dtype))
        band = ALL_KEYS
    bias = total_bias(biases)
    stages = attention(query, key, value, bias, band=band, offset=offset, scale=scale or None, zero_masked_rows=False)
    return ops.cast(join_heads(stages.result), query.dtype)


def _self_attention(
    parts: Sequence[Value],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value | None]:
    """The result, and the keys stacked on the values, if they have one size."""
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    query, key, value = (split_heads(part, num_heads) for part in parts)
    key, value, past_length = with_past(key, value, *((None, None) if past is None else (past[0], past[1])))
    offset = past_length if unidirectional else None
    result = _attend(query, key, value, mask, bias, causal_offset=offset, excluded=mask_filter_value, scale=scale)
    present = ops.stack([key, value], 0) if key.shape[3] == value.shape[3] else None
    return result, present


def split_last(x: Value, sizes: Sequence[Size]) -> list[Value]:
    total = sum(sizes)
    x = checked(x, lambda needs: needs.equal(x.shape[-1], total, "queries, keys and values take {1} columns, not {0}"))
    return split(x, sizes, -1)


@onnx_op(domain=MICROSOFT)
@with_attributes_of(_self_attention)
def Attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    projected = x @ weights if bias is None else x @ weights + bias
    parts = split_last(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    return _self_attention(parts, mask_index, past, attention_bias, **attributes)


@onnx_op(domain=MICROSOFT)
@with_attributes_of(_self_attention)
def QAttention(
    x: Value,
    weights: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    projected = MatMulIntegerToFloat(x, weights, input_scale, weight_scale, input_zero_point, weight_zero_point, bias)
    parts = split_last(projected, [projected.shape[-1] // 3] * 3)
    return _self_attention(parts, mask_index, past, None, **attributes)


@onnx_op(domain=MICROSOFT)
def MultiHeadAttention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: Sequence[bool],
) -> tuple[Value, ...]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection, qk=any(outputs[3:]))
    if key is None:
        query, key, value = _unpack(query, 3)
    elif value is None:
        key, value = _unpack(key, 2)
    if bias is not None:
        value_width = value.shape[2] if value.rank == 3 else value.shape[1] * value.shape[3]
        for_query, for_key, for_value = split_last(bias, [query.shape[2], query.shape[2], value_width])
        query = query + for_query
        if key.rank == 3:  # keys and values that come split into heads have their bias already
            key, value = key + for_key, value + for_value
    query = split_heads(query, num_heads)
    if key.rank == 3:
        key, value = split_heads(key, num_heads), split_heads(value, num_heads)
    key, value, past_length = with_past(key, value, past_key, past_value)
    result = _attend(
        query,
        key,
        value,
        key_padding_mask,
        attention_bias,
        causal_offset=past_length if unidirectional else None,
        excluded=mask_filter_value,
        scale=scale,
    )
    return result, key, value


def _unpack(packed: Value, count: int) -> list[Value]:
    """(batch, length, heads, count, size) as `count` tensors (batch, length, heads * size)."""
    if packed.rank != 5:
        raise ModelError(f"an input that holds {count} tensors must have rank 5, not {packed.type}")
    batch, length, heads, _, size = packed.shape
    packed = ops.reshape(packed, [batch, length, heads, count, size])
    return [ops.reshape(packed[:, :, :, index], [batch, length, heads * size]) for index in range(count)]


def _rows_of(pairs: int, cache: Value, head_size: Size) -> Value:
    """A cache may be shaped for whole heads. ONNX Runtime then reads it as if its rows were `pairs` long."""
    positions, width = cache.shape
    expected = dim.select(dim.equals(width, head_size // 2), width, pairs)
    message = "a cache has {0} columns, which is neither half the head size nor half of rotary_embedding_dim"
    flat = ops.reshape(checked(cache, lambda needs: needs.equal(width, expected, message)), [cache.size])
    return ops.reshape(ops.narrow(flat, 0, 0, positions * pairs), [positions, pairs])


@onnx_op(domain=MICROSOFT)
def RotaryEmbedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if position_ids.rank < 2:  # only the first position is given
        position_ids = ops.reshape(position_ids, [1, 1]) + ops.iota(x.shape[-2])
    if rotary_embedding_dim:
        if x.rank == 3 and not num_heads:
            raise ModelError("rotary_embedding_dim needs num_heads")
        head_size = x.shape[3] if x.rank == 4 else x.shape[2] // num_heads
        cos_cache, sin_cache = (_rows_of(rotary_embedding_dim // 2, each, head_size) for each in (cos_cache, sin_cache))
    elif x.rank == 3 and not num_heads:
        x_by_heads = split_heads(x, x.shape[2] // (2 * cos_cache.shape[-1]))
        return join_heads(RotaryEmbedding(x_by_heads, position_ids, cos_cache, sin_cache, interleaved=interleaved))
    options = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return standard.RotaryEmbedding(x, cos_cache, sin_cache, position_ids, **options)
