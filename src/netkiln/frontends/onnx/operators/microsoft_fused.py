"""The fused layers that ONNX Runtime's optimisers write, taken apart again."""

from collections.abc import Sequence

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import INT32
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.operators.convolution import Conv
from netkiln.frontends.onnx.operators.matrices import Gemm
from netkiln.frontends.onnx.operators.normalization import LayerNormalization, SimplifiedLayerNormalization
from netkiln.frontends.onnx.operators.recurrent import named_activations
from netkiln.frontends.onnx.operators.sliding import Ints
from netkiln.frontends.onnx.registry import MICROSOFT, onnx_op
from netkiln.ir import Value
from netkiln.ops.activations import hard_swish
from netkiln.ops.nn import widening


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
    batch, length = input_ids.shape
    words = ops.gather(word_embedding, [input_ids])
    places = ops.gather(position_embedding, [ops.iota(length) if position_ids is None else position_ids])
    segments = (
        None if segment_ids is None or segment_embedding is None else ops.gather(segment_embedding, [segment_ids])
    )
    total = _wide_sum(words, places, segments)
    if mask is None:
        lengths = ops.full([batch], 0, INT32)
    else:
        lengths = ops.reduce_sum(ops.cast(ops.equal(mask, 1), INT32), 1, keepdims=False)
    y = ops.layer_norm(total, gamma, beta, epsilon=epsilon)
    return ops.cast(y, words.dtype), lengths, ops.cast(total, words.dtype)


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
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activate(y, activation, [each for each in (activation_alpha, activation_beta) if each is not None])


@onnx_op(domain=MICROSOFT)
@widening
def FusedConv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = Conv(x, weights, bias, auto_pad=auto_pad, group=group, **window)
    return _activate(_wide_sum(y, residual), activation, activation_params)
