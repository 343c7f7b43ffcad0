"""Attention that keeps a matrix for each head in place of the past keys and values."""

from collections.abc import Sequence

from netkiln import ops
from netkiln.base.dtypes import FLOAT32
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.operators.choices import one_of
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value
from netkiln.ops.attention import default_scale, repeat_heads, split_heads


@onnx_op(since=27)
def LinearAttention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: Sequence[bool],
) -> tuple[Value, ...]:
    one_of("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    if ("gated" in update_rule) != (decay is not None) or ("delta" in update_rule) != (beta is not None):
        raise ModelError(f"decay is for the gated rules and beta for the delta rules, but the rule is '{update_rule}'")
    heads = v_num_heads or kv_num_heads
    output_heads = max(heads, q_num_heads)
    values = split_heads(ops.cast(value, FLOAT32), heads)
    keys = repeat_heads(split_heads(ops.cast(key, FLOAT32), kv_num_heads), heads)
    queries = repeat_heads(split_heads(ops.cast(query, FLOAT32), q_num_heads), output_heads)
    retained = None if decay is None else ops.exp(split_heads(ops.cast(decay, FLOAT32), heads))
    rates = None if beta is None else split_heads(ops.cast(beta, FLOAT32), beta.shape[-1] if beta.rank else 0)
    batch, _, length, key_size = keys.shape
    state_shape = (batch, heads, key_size, values.shape[3])
    keeps_states = any(outputs[2:])

    def update_state(time: Value, state: Value) -> tuple[bool, list[Value], list[Value]]:
        def column(sequence: Value) -> Value:
            return ops.expand_dims(ops.take(sequence, time, 2), 3)

        def row(sequence: Value) -> Value:
            return ops.expand_dims(ops.take(sequence, time, 2), 2)

        if retained is not None:
            state = state * column(retained)
        update = row(values) if rates is None else row(rates) * (row(values) - row(keys) @ state)
        state = ops.broadcast_to(state + column(keys) * update, state_shape)
        readers = ops.reshape(row(queries), [batch, heads, output_heads // heads, key_size])
        read = ops.reshape(readers @ state, [batch, output_heads * state_shape[3]])
        return True, [state], [read, state] if keeps_states else [read]

    state_dtype = query.dtype if past_state is None else past_state.dtype
    first = ops.full(state_shape, 0, FLOAT32) if past_state is None else ops.cast(past_state, FLOAT32)
    first = ops.broadcast_to(first, state_shape)
    if length == 0:
        result = ops.full([batch, 0, output_heads * state_shape[3]], 0, query.dtype)
        return result, ops.cast(first, state_dtype), ops.full([batch, 0, *state_shape[1:]], 0, state_dtype)
    (last,), (reads, *states) = ops.loop(length, [first], update_state)
    result = ops.move_axis(reads, 0, 1) * (scale or default_scale(key_size, FLOAT32))
    snapshots = [ops.cast(ops.move_axis(each, 0, 1), state_dtype) for each in states]
    return ops.cast(result, query.dtype), ops.cast(last, state_dtype), *snapshots
