"""ONNX Runtime's GroupQueryAttention, which keeps a KV cache."""

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, INT64
from netkiln.base.errors import ModelError
from netkiln.frontends.deferred import known_size
from netkiln.frontends.onnx.operators.attention import RotaryEmbedding
from netkiln.frontends.onnx.operators.choices import one_of
from netkiln.frontends.onnx.operators.microsoft_attention import refuse, split_last
from netkiln.frontends.onnx.operators.normalization import RMSNormalization
from netkiln.frontends.onnx.registry import MICROSOFT, onnx_op
from netkiln.ir import Value
from netkiln.ops.attention import Band, attention, join_heads, mask_as_bias, split_heads
from netkiln.ops.core import as_value
from netkiln.ops.dynamic import read_sizes
from netkiln.ops.kv_cache import Scoring, attend_with_past, with_new_positions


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
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Value, ...]:
    """Each sample has its own length in a cache that may be longer than all of them.

    With an empty key and value, the cache is another layer's, and holds the queries' own positions already.
    """
    refuse(
        k_quant_type=k_quant_type.upper() != "NONE",
        v_quant_type=v_quant_type.upper() != "NONE",
        k_scale=k_scale,
        v_scale=v_scale,
        kv_cache_bit_width=kv_cache_bit_width,
        sliding_window_cache=sliding_window_cache,
    )
    if key is None or value is None:
        size = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = split_last(query, [num_heads * size, kv_num_heads * size, kv_num_heads * size])
    query, key, value = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    batch, _, queries, _ = query.shape
    (total,) = read_sizes(total_sequence_length)
    lengths = ops.cast(ops.reshape(seqlens_k, [batch, 1, 1, 1]), INT64) + 1
    # Only a first prompt has padding, and then its samples are shorter than the queries.
    starts, key_starts = (ops.maximum(lengths - count, 0) for count in (queries, key.shape[2]))
    if query_seqlens is not None:  # with this, any chunk may have padding
        starts = key_starts = lengths - ops.cast(ops.reshape(query_seqlens, lengths.shape), INT64)

    if q_norm_weight is not None and k_norm_weight is not None:
        query = RMSNormalization(query, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        key = RMSNormalization(key, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    elif q_norm_weight is not None or k_norm_weight is not None:
        raise ModelError("q_norm_weight and k_norm_weight must be given together")
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        if position_ids is None:
            places = starts[:, 0, 0] + ops.iota(queries)
        elif query_seqlens is None:  # a first prompt counts on from the first id
            is_first = ops.equal(as_value(total, INT64), queries)
            places = ops.where(is_first, position_ids[:1, :1] + ops.iota(queries), position_ids[:, :queries])
        else:
            places = position_ids
        options = {
            "interleaved": rotary_interleaved,
            "rotary_embedding_dim": 2 * known_size(cos_cache.shape[-1], "the rotated size"),
        }
        query = RotaryEmbedding(query, cos_cache, sin_cache, places, **options)
        key = RotaryEmbedding(key, cos_cache, sin_cache, ops.narrow(places, 1, 0, key.shape[2]), **options)
    behind = local_window_size - 1 if local_window_size >= 0 else None
    is_plain = causal and smooth_softmax != 1 and not qk_output and query.dtype == FLOAT32 and key.shape[2] == queries
    is_plain = is_plain and attention_bias is head_sink is query_seqlens is None
    if is_plain and past_key is not None and past_value is not None and isinstance(size := query.shape[3], int):
        operands = query, key, value, past_key, past_value, starts, lengths
        result, *presents = attend_with_past(
            *operands, total=total, scoring=Scoring(scale or size**-0.5, softcap, behind)
        )
        return join_heads(result), *presents
    key = with_new_positions(past_key, key, key_starts, total)
    value = with_new_positions(past_value, value, key_starts, total)

    dtype = dtypes.arithmetic_dtype(query.dtype)
    band = Band(behind=behind, ahead=0 if causal else None)
    is_filled = ops.iota(total) < lengths
    bias = mask_as_bias(is_filled, dtype)
    if attention_bias is not None:
        bias = bias + ops.cast(ops.narrow(attention_bias, -1, 0, total), dtype)
    used = [ops.narrow(cache, 2, 0, total) for cache in (key, value)]
    stages = attention(query, used[0], used[1], bias, band=band, offset=starts, scale=scale or None, softcap=softcap)
    result, weights = stages.result, stages.weights
    if head_sink is not None or smooth_softmax == 1:
        sink = ops.full((), 0, dtype) if head_sink is None else ops.reshape(head_sink, [num_heads, 1, 1])
        with_sink = 1 + 1 / ops.reduce_sum(ops.exp(stages.logits - ops.cast(sink, dtype)), -1)
        result, weights = result / with_sink, weights / with_sink
    outputs = [ops.cast(join_heads(result), query.dtype), key, value]
    if one_of("qk_output", qk_output, range(3)):
        allowed = band.mask(queries, total, starts) & is_filled
        outputs.append(ops.cast(ops.where(allowed, stages.logits, 0) if qk_output == 1 else weights, query.dtype))
    return tuple(outputs)
