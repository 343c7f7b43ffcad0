"""ONNX Runtime's mixtures of experts. A token multiplies only by the experts that it is routed to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.base.dtypes import FLOAT32
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.frontends.deferred import known_array, known_size
from netkiln.frontends.onnx.registry import MICROSOFT, onnx_op, with_attributes_of
from netkiln.ir import Value, dim
from netkiln.ops.weights import BLOCK, block_weights, unpack_bits

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": ops.relu,
    "gelu": ops.gelu_tanh,
    "silu": lambda x: x * ops.sigmoid(x),
    "identity": lambda x: x,
}

Layer = tuple[Value | None, Value | None]  # weights as (experts, outputs, inputs), and biases


def _mixture(
    x: Value,
    logits: Value,
    layers: Sequence[Layer],
    mixing: Value | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Value:
    """The layers are the first, the last, and perhaps one that the first gates."""
    if use_sparse_mixer or swiglu_limit_after_activation:
        name = "use_sparse_mixer" if use_sparse_mixer else "swiglu_limit_after_activation"
        raise UnsupportedError(f"'{name}' is not supported")
    if activation_type not in (*_ACTIVATIONS, "swiglu"):
        raise UnsupportedError(f"the activation '{activation_type}' is not supported")
    tokens, logits = dim.product(x.shape[:-1]), ops.cast(logits, FLOAT32)
    experts = ops.top_indices(logits, k, 1)
    shares = ops.softmax(logits) if mixing is None else ops.cast(mixing, FLOAT32)
    shares = ops.gather(shares, [ops.expand_dims(ops.iota(tokens), 1), experts])
    shares = shares / ops.reduce_sum(shares, 1) if normalize_routing_weights else shares

    def through(layer: Layer, rows: Value) -> Value:
        weights, biases = layer
        if weights is None:
            raise ModelError("it lacks a layer that its activation needs")
        y = rows @ ops.move_axis(ops.take(ops.cast(weights, FLOAT32), experts, 0), -1, -2)
        return y if biases is None else y + ops.expand_dims(ops.take(ops.cast(biases, FLOAT32), experts, 0), 2)

    rows = ops.reshape(ops.cast(x, FLOAT32), [tokens, 1, 1, x.shape[-1]])
    hidden = through(layers[0], rows)
    if activation_type != "swiglu":
        hidden = _ACTIVATIONS[activation_type](hidden)
        hidden = hidden if layers[2][0] is None else hidden * through(layers[2], rows)
    else:
        half = hidden.shape[-1] // 2
        if swiglu_fusion == 2:
            gate, up = hidden[..., :half], hidden[..., half:]
        elif swiglu_fusion == 1 or layers[2][0] is None:
            gate, up = hidden[..., ::2], hidden[..., 1::2]
        else:
            gate, up = hidden, through(layers[2], rows)
        gate, up = ops.minimum(gate, swiglu_limit), ops.clip(up, -swiglu_limit, swiglu_limit)
        hidden = gate * ops.sigmoid(activation_alpha * gate) * (up + activation_beta)
    y = ops.reduce_sum(through(layers[1], hidden) * ops.expand_dims(shares, [2, 3]), 1)
    return ops.cast(ops.reshape(y, x.shape), x.dtype)


@onnx_op(domain=MICROSOFT)
@with_attributes_of(_mixture)
def MoE(
    x: Value,
    logits: Value,
    fc1: Value,
    fc1_bias: Value | None,
    fc2: Value,
    fc2_bias: Value | None = None,
    fc3: Value | None = None,
    fc3_bias: Value | None = None,
    **attributes: Any,
) -> Value:
    return _mixture(x, logits, [(fc1, fc1_bias), (fc2, fc2_bias), (fc3, fc3_bias)], **attributes)


@onnx_op(domain=MICROSOFT)
@with_attributes_of(_mixture)
def QMoE(
    x: Value,
    logits: Value,
    *inputs: Value | None,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,  # the scales' shape tells it
    quant_type: str = "int",
    weights_prepacked: int = 0,
    accuracy_level: int = 0,
    **attributes: Any,
) -> Value:
    """The inputs are each layer's levels, scales and biases, then their zero points, then weights to mix by."""
    if quant_type != "int" or weights_prepacked > 0 or any(each is not None for each in inputs[13:]):
        raise UnsupportedError("only quant_type 'int' is supported, without 'weights_prepacked' or global scales")
    given, layers = [*inputs, *[None] * 13], list[Layer]()
    for n, bits in enumerate((fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)):
        levels, scales, biases = given[3 * n : 3 * n + 3]
        weights = None if levels is None else _dequantized(levels, scales, given[9 + n], bits or expert_weight_bits)
        layers.append((weights, biases))
    if given[12] is None:
        attributes["normalize_routing_weights"] = 1  # as ONNX Runtime's CPU does, whatever it says
    return _mixture(x, logits, layers, given[12], **attributes)


def _dequantized(levels: Value, scales: Value | None, zero_points: Value | None, bits: int) -> Value:
    if bits not in (2, 4, 8) or scales is None:
        raise UnsupportedError(f"weights of {bits} bits are not supported" if scales else "its weights have no scales")
    experts, columns, nbytes = (known_size(size, "the weights' shape") for size in levels.shape)
    depth, blocks = nbytes * 8 // bits, 1 if scales.rank == 2 else known_size(scales.shape[2], "the scales' shape")
    if zero_points is not None and scales.rank == 2:
        zero_points = ops.expand_dims(ops.narrow(unpack_bits(zero_points, bits), 1, 0, columns), 2)
    elif zero_points is not None:
        zero_points = ops.narrow(unpack_bits(zero_points, bits), 2, 0, blocks)
    repeats = depth // BLOCK if blocks == 1 and depth % BLOCK == 0 else 1  # a microkernel unrolls a whole block

    def for_each_block(value: Value) -> Value:
        array = known_array(value, "the scales and zero points").reshape(experts, columns, blocks)
        return ops.constant(np.repeat(array, repeats, 2))

    levels = ops.constant(known_array(levels, "the weights").reshape(experts, columns, blocks * repeats, -1))
    zero_points = None if zero_points is None else for_each_block(zero_points)
    return block_weights(levels, for_each_block(ops.cast(scales, FLOAT32)), zero_points, bits=bits, depth=depth)
