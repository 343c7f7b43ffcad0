"""ONNX Runtime's attention operators."""

from __future__ import annotations

from collections.abc import Sequence

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import INT64, DType
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.frontends.deferred import known_size
from netkiln.frontends.onnx.operators import attention as standard
from netkiln.frontends.onnx.operators.attention import total_bias, with_past
from netkiln.frontends.onnx.operators.microsoft_quantized import MatMulIntegerToFloat
from netkiln.frontends.onnx.registry import MICROSOFT, onnx_op
from netkiln.ir import Size, Value, dim
from netkiln.ops.attention import Stages, attention, band_mask, join_heads, mask_as_bias, split_heads
from netkiln.ops.dynamic import checked, read_sizes
from netkiln.ops.movement import pad_axis


def _refuse(**features: object) -> None:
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
) -> Stages:
    dtype, queries, keys = dtypes.arithmetic_dtype(query.dtype), query.shape[2], key.shape[2]
    biases = [] if bias is None else [ops.cast(bias, dtype)]
    if mask is not None:
        biases.append(_padding_bias(mask, query.shape[0], keys, dtype, excluded))
    if causal_offset is not None:
        biases.append(mask_as_bias(band_mask(queries, keys, causal_offset), dtype))
    return attention(query, key, value, total_bias(biases), scale=scale or None, may_exclude_all=False)


def _self_attention(
    parts: Sequence[Value],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    heads: int,
    is_causal: bool,
    excluded: float,
    scale: float,
) -> tuple[Value, Value | None]:
    """The result, and the keys stacked on the values, if they have one size."""
    query, key, value = (split_heads(part, heads) for part in parts)
    key, value, past_length = with_past(key, value, *((None, None) if past is None else (past[0], past[1])))
    offset = past_length if is_causal else None
    stages = _attend(query, key, value, mask, bias, causal_offset=offset, excluded=excluded, scale=scale)
    present = ops.stack([key, value], 0) if key.shape[3] == value.shape[3] else None
    return ops.cast(join_heads(stages.result), query.dtype), present


def _split_last(x: Value, sizes: Sequence[Size]) -> list[Value]:
    total = sum(sizes)
    x = checked(x, lambda needs: needs.equal(x.shape[-1], total, "queries, keys and values take {1} columns, not {0}"))
    return [ops.narrow(x, -1, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@onnx_op(domain=MICROSOFT)
def Attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value | None]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = x @ weights if bias is None else x @ weights + bias
    return _self_attention(
        _split_last(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3),
        mask_index,
        past,
        attention_bias,
        heads=num_heads,
        is_causal=bool(unidirectional),
        excluded=mask_filter_value,
        scale=scale,
    )


@onnx_op(domain=MICROSOFT)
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
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value | None]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = MatMulIntegerToFloat(x, weights, input_scale, weight_scale, input_zero_point, weight_zero_point, bias)
    return _self_attention(
        _split_last(projected, [projected.shape[-1] // 3] * 3),
        mask_index,
        past,
        None,
        heads=num_heads,
        is_causal=bool(unidirectional),
        excluded=mask_filter_value,
        scale=scale,
    )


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
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection, qk=any(outputs[3:]))
    if key is None:
        query, key, value = _unpack(query, 3)
    elif value is None:
        key, value = _unpack(key, 2)
    if bias is not None:
        value_width = value.shape[2] if value.rank == 3 else value.shape[1] * value.shape[3]
        for_query, for_key, for_value = _split_last(bias, [query.shape[2], query.shape[2], value_width])
        query = query + for_query
        if key.rank == 3:  # keys and values that come split into heads have their bias already
            key, value = key + for_key, value + for_value
    query = split_heads(query, num_heads)
    if key.rank == 3:
        key, value = split_heads(key, num_heads), split_heads(value, num_heads)
    key, value, past_length = with_past(key, value, past_key, past_value)
    # A single query sees every key, wherever the causal mask would place it.
    offset = dim.select(dim.equals(query.shape[2], 1), key.shape[2], past_length) if unidirectional else None
    stages = _attend(
        query,
        key,
        value,
        key_padding_mask,
        attention_bias,
        causal_offset=offset,
        excluded=mask_filter_value,
        scale=scale,
    )
    return ops.cast(join_heads(stages.result), query.dtype), key, value


def _unpack(packed: Value, count: int) -> list[Value]:
    """(batch, length, heads, count, size) as `count` tensors (batch, length, heads * size)."""
    if packed.rank != 5:
        raise ModelError(f"an input that holds {count} tensors must have rank 5, not {packed.type}")
    batch, length, heads, _, size = packed.shape
    packed = ops.reshape(packed, [batch, length, heads, count, size])
    return [ops.reshape(packed[:, :, :, index], [batch, length, heads * size]) for index in range(count)]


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
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if position_ids.rank < 2:  # only the first position is given
        position_ids = ops.reshape(position_ids, [1, 1]) + ops.iota(x.shape[-2])
    if x.rank == 3 and not num_heads:
        x_by_heads = split_heads(x, x.shape[2] // (2 * cos_cache.shape[-1]))
        return join_heads(RotaryEmbedding(x_by_heads, position_ids, cos_cache, sin_cache, interleaved=interleaved))
    options = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return standard.RotaryEmbedding(x, cos_cache, sin_cache, position_ids, **options)


@onnx_op(domain=MICROSOFT)
def GroupQueryAttention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *later_inputs: Value | None,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Value, Value, Value]:
    """Each sample has its own length in a cache that may be longer than all of them."""
    if later_inputs:
        raise UnsupportedError("a quantized cache, normalized queries and keys, and query_seqlens are not supported")
    _refuse(qk_output=qk_output)
    if key is None or value is None:
        size = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = _split_last(query, [num_heads * size, kv_num_heads * size, kv_num_heads * size])
    query, key, value = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    batch, _, queries, _ = query.shape
    (total,) = read_sizes(total_sequence_length)
    lengths = ops.cast(ops.reshape(seqlens_k, [batch, 1, 1, 1]), INT64) + 1
    # Only a first prompt has padding, and then its samples are shorter than the queries.
    starts = ops.maximum(lengths - queries, 0)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        places = starts[:, 0, 0] + ops.iota(queries) if position_ids is None else position_ids
        options = {
            "interleaved": rotary_interleaved,
            "rotary_embedding_dim": 2 * known_size(cos_cache.shape[-1], "the rotated size"),
        }
        query, key = (standard.RotaryEmbedding(each, cos_cache, sin_cache, places, **options) for each in (query, key))
    key, value = _cached(past_key, key, starts, total), _cached(past_value, value, starts, total)

    dtype = dtypes.arithmetic_dtype(query.dtype)
    behind = local_window_size - 1 if local_window_size > 0 else None
    allowed = band_mask(queries, total, starts, behind, 0 if causal else None) & (ops.iota(total) < lengths)
    bias = mask_as_bias(allowed, dtype)
    if attention_bias is not None:
        bias = bias + ops.cast(ops.narrow(attention_bias, -1, 0, total), dtype)
    used = [ops.narrow(cache, 2, 0, total) for cache in (key, value)]
    stages = attention(query, used[0], used[1], bias, scale=scale or None, softcap=softcap)
    result = stages.result
    if head_sink is not None or smooth_softmax == 1:
        sink = ops.full((), 0, dtype) if head_sink is None else ops.reshape(head_sink, [num_heads, 1, 1])
        result = result / (1 + 1 / ops.reduce_sum(ops.exp(stages.biased - ops.cast(sink, dtype)), -1))
    return ops.cast(join_heads(result), query.dtype), key, value


def _cached(past: Value | None, new: Value, starts: Value, total: Size) -> Value:
    """A cache that holds each sample's past up to its start, then `new`, then zeros."""
    batch, heads, count, size = new.shape
    past = ops.full([batch, heads, 0, size], 0, new.dtype) if past is None else past
    capacity = dim.maximum(past.shape[2], total)
    grown = pad_axis(past, 2, 0, capacity - past.shape[2])
    kept = ops.where(ops.expand_dims(ops.iota(capacity), 1) < starts, grown, 0)
    places = [ops.reshape(ops.iota(batch), [batch, 1, 1]), ops.expand_dims(ops.iota(heads), 1)]
    return ops.scatter(kept, [*places, starts[..., 0] + ops.iota(count)], new)
