"""The fused layers that ONNX Runtime's optimisers write, taken apart again."""

from collections.abc import Sequence
from typing import Any

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import INT32
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.frontends.onnx.operators.convolution import Conv
from netkiln.frontends.onnx.operators.matrices import Gemm
from netkiln.frontends.onnx.operators.normalization import LayerNormalization, SimplifiedLayerNormalization
from netkiln.frontends.onnx.operators.recurrent import named_activations
from netkiln.frontends.onnx.registry import MICROSOFT, find_converter, onnx_op, with_attributes_of
from netkiln.ir import Value
from netkiln.ops.activations import hard_swish
from netkiln.ops.nn import widening
from netkiln.ops.quantization import dequantize

_ACTIVATIONS_OPSET = 14  # has every operator that FusedGemm takes in


def _wide_sum(first: Value, *others: Value | None) -> Value:
    dtype = dtypes.arithmetic_dtype(first.dtype)
    return sum((ops.cast(each, dtype) for each in others if each is not None), ops.cast(first, dtype))


@onnx_op(domain=MICROSOFT)
def Gelu(x: Value) -> Value:
    return ops.gelu(x)


@onnx_op(domain=MICROSOFT)
@widening
def BiasGelu(x: Value, bias: Value) -> Value:
    return ops.gelu(x + bias)


@onnx_op(domain=MICROSOFT)
@widening
def FastGelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu_tanh(_wide_sum(x, bias))


@onnx_op(domain=MICROSOFT)
@widening
def QuickGelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.sigmoid(x * alpha)


@onnx_op(domain=MICROSOFT)
def SkipLayerNormalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _wide_sum(x, bias, skip)
    y, average, inverse = LayerNormalization(total, gamma, beta, epsilon=epsilon, outputs=[True] * 3)
    return ops.cast(y, x.dtype), average, inverse, ops.cast(total, x.dtype)


@onnx_op(domain=MICROSOFT)
def SkipSimplifiedLayerNormalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _wide_sum(x, bias, skip)
    y, inverse = SimplifiedLayerNormalization(total, gamma, epsilon=epsilon)
    return y, ops.full(inverse.shape, 0, inverse.dtype), inverse, ops.cast(total, x.dtype)


def _lengths(mask: Value | None, input_ids: Value) -> Value:
    if mask is None:
        return ops.full(input_ids.shape[:1], 0, INT32)
    return ops.reduce_sum(ops.cast(ops.equal(mask, 1), INT32), 1, keepdims=False)


@onnx_op(domain=MICROSOFT)
def EmbedLayerNormalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    if input_ids.rank != 2 or (segment_ids is None) != (segment_embedding is None):
        raise ModelError("it takes ids of rank 2, and segment ids together with their embedding")
    length = input_ids.shape[1]
    words = ops.gather(word_embedding, [input_ids])
    places = ops.gather(position_embedding, [ops.iota(length) if position_ids is None else position_ids])
    segments = (
        None if segment_ids is None or segment_embedding is None else ops.gather(segment_embedding, [segment_ids])
    )
    total = _wide_sum(words, places, segments)
    y = ops.layer_norm(total, gamma, beta, epsilon=epsilon)
    return ops.cast(y, gamma.dtype), _lengths(mask, input_ids), ops.cast(total, gamma.dtype)


@onnx_op(domain=MICROSOFT)
def QEmbedLayerNormalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero_point: Value,
    position_zero_point: Value,
    segment_zero_point: Value | None,
    gamma_zero_point: Value,
    beta_zero_point: Value,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    if input_ids.rank != 2:
        raise ModelError(f"it takes ids of rank 2, not {input_ids.type}")
    words = dequantize(ops.gather(word_embedding, [input_ids]), word_scale, word_zero_point)
    places = ops.gather(position_embedding, [ops.iota(input_ids.shape[1])])
    total = words + dequantize(places, position_scale, position_zero_point)
    if segment_ids is not None:
        if segment_embedding is None or segment_scale is None:
            raise ModelError("segment ids need their embedding and its scale")
        total = total + dequantize(ops.gather(segment_embedding, [segment_ids]), segment_scale, segment_zero_point)
    gamma, beta = dequantize(gamma, gamma_scale, gamma_zero_point), dequantize(beta, beta_scale, beta_zero_point)
    return ops.layer_norm(total, gamma, beta, epsilon=epsilon), _lengths(mask, input_ids)


@onnx_op(domain=MICROSOFT)
@onnx_op(domain=MICROSOFT, name="TransposeMatMul")
@widening
def FusedMatMul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, swap: int, rows_first: int) -> Value:
        if x.rank < 2:
            return x
        x = ops.move_axis(x, 0, -2) if rows_first else x
        return ops.move_axis(x, -1, -2) if swap else x

    product = arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB)
    return product if alpha == 1 else product * alpha


def _activate(x: Value, name: str, parameters: Sequence[float]) -> Value:
    if not name:
        return x
    if name == "Clip":
        low, high = parameters
        return ops.clip(x, low, high)
    if name == "HardSwish":
        return hard_swish(x)
    (activation,) = named_activations([name], parameters[:1], parameters[1:2])
    return activation(x)


@onnx_op(domain=MICROSOFT)
@with_attributes_of(Gemm)
@widening
def FusedGemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    y = Gemm(a, b, c, **attributes)
    if not activation:
        return y
    converter = find_converter("", activation, _ACTIVATIONS_OPSET)
    if converter is None:
        raise UnsupportedError(f"the activation '{activation}' is not supported")
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    activated: Value = converter([y], {name: each for name, each in parameters.items() if each is not None}, {})
    return activated


@onnx_op(domain=MICROSOFT)
@with_attributes_of(Conv)
@widening
def FusedConv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    y = Conv(x, weights, bias, **attributes)
    return _activate(_wide_sum(y, residual), activation, activation_params)
