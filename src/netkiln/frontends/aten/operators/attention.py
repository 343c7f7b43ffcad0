"""Scaled dot-product attention and its gradient, and the fused layers that `nn` takes in inference."""

import math
from functools import partial

from netkiln import ops
from netkiln.base.dtypes import BOOL
from netkiln.frontends.aten.arguments import require
from netkiln.frontends.aten.dtypes import computing
from netkiln.frontends.aten.layers import linear
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops import attention
from netkiln.ops.dynamic import with_shape
from netkiln.ops.gradients import pull_back, softmax_gradient

_PADDING_MASK = 1  # the kind of mask that is (batch, keys)


def _attend(
    query: Value, key: Value, value: Value, causal: bool, mask: Value | None, scale: float | None
) -> attention.Stages:
    require(query.dtype == key.dtype == value.dtype, "Expected query, key, and value to have the same dtype")
    bias = None if mask is None else attention.mask_as_bias(mask, query.dtype if mask.dtype == BOOL else mask.dtype)
    band = attention.CAUSAL if causal else attention.ALL_KEYS
    return attention.attention(query, key, value, bias, band=band, scale=scale, zero_masked_rows=mask is not None)


@aten_op("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Value,
    key: Value,
    value: Value,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    require(dropout == 0, "it does not support dropout")
    stages = _attend(query, key, value, causal, attn_mask, scale)
    row_maximum = ops.reduce_max(stages.logits, -1)
    log_sum = ops.log(ops.reduce_sum(ops.exp(stages.logits - row_maximum), -1)) + row_maximum
    log_sum = ops.where(ops.equal(row_maximum, -math.inf), 0, log_sum)
    return [ops.cast(stages.result, query.dtype), ops.squeeze(log_sum, -1)]


@aten_op("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    gradient: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    log_sum: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    dtype, weights = query.dtype, _attend(query, key, value, causal, attn_mask, scale).weights
    gradient, query, key, value = (computing(each, dtype) for each in (gradient, query, key, value))
    of_weights, of_value = pull_back(attention.weighted_values, [weights, value], gradient)
    of_scores = softmax_gradient(of_weights, weights, (3,))
    of_query, of_key = pull_back(partial(attention.scaled_scores, scale=scale), [query, key], of_scores)
    return [ops.cast(each, dtype) for each in (of_query, of_key, of_value)]


@aten_op("_native_multi_head_attention")
def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    size: int,
    heads: int,
    weights: Value,
    bias: Value,
    out_weights: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_kind: int | None = None,
) -> tuple[Value, Value | None]:
    weights = ops.reshape(with_shape(weights, [3 * size, size], "qkv_weight"), [3, size, size])
    query, key, value = (
        attention.split_heads(linear(x, weights[part], ops.reshape(bias, [3, size])[part]), heads)
        for part, x in enumerate((query, key, value))
    )
    if mask is not None:  # here, anything but 0 excludes a key
        mask = ~ops.cast(ops.expand_dims(mask, [1, 2]) if mask.rank == 2 and mask_kind == _PADDING_MASK else mask, BOOL)
        mask = attention.mask_as_bias(mask, query.dtype)
    stages = attention.attention(query, key, value, mask, zero_masked_rows=False)
    result = linear(attention.join_heads(ops.cast(stages.result, query.dtype)), out_weights, out_bias)
    attention_weights = ops.mean(stages.weights, 1, keepdims=False) if average_weights else stages.weights
    return result, ops.cast(attention_weights, query.dtype) if need_weights else None


@aten_op("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Value,
    size: int,
    heads: int,
    weights: Value,
    bias: Value,
    out_weights: Value,
    out_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Value,
    first_shift: Value,
    second_scale: Value,
    second_shift: Value,
    up_weights: Value,
    up_bias: Value,
    down_weights: Value,
    down_bias: Value,
    mask: Value | None = None,
    mask_kind: int | None = None,
) -> Value:
    def attend(x: Value) -> Value:
        parameters = weights, bias, out_weights, out_bias
        return multi_head_attention(x, x, x, size, heads, *parameters, mask, mask_kind=mask_kind)[0]

    def feed_forward(x: Value) -> Value:
        return linear((ops.gelu if use_gelu else ops.relu)(linear(x, up_weights, up_bias)), down_weights, down_bias)

    for block, scale, shift in ((attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)):
        normalize = partial(ops.layer_norm, epsilon=epsilon)
        x = x + block(normalize(x, scale, shift)) if norm_first else normalize(x + block(x), scale, shift)
    return x
