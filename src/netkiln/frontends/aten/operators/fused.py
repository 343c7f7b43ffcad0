"""The operators of `torch.ops.netkiln`."""

from collections.abc import Sequence

import torch

from netkiln import ops
from netkiln.base import dtypes
from netkiln.frontends.aten import library  # noqa: F401
from netkiln.frontends.aten.arguments import axis_of, floats_only
from netkiln.frontends.aten.dtypes import Scalar, from_torch, promote_all, tensor_of
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops import fused
from netkiln.ops.dynamic import with_shape
from netkiln.ops.ifmr import ifmr, search_factors

Maybe = Value | None


def _promoted(x: Value, other: Value) -> Value:
    floats_only(x)
    return ops.cast(x, promote_all([x, other]))


def _factor(alpha: Scalar, x: Value) -> Value:
    return tensor_of(alpha, dtypes.arithmetic_dtype(x.dtype))


@aten_op("netkiln::deep_norm")
def deep_norm(
    x: Value, gx: Value, beta: Value, gamma: Value, alpha: Scalar = 0.3, epsilon: float = 1e-6
) -> Sequence[Value]:
    x = _promoted(x, gx)
    return fused.deep_norm(x, gx, beta, gamma, _factor(alpha, x), epsilon)


@aten_op("netkiln::deep_norm_backward")
def deep_norm_backward(
    gradient: Value, x: Value, gx: Value, gamma: Value, average: Value, inverse: Value, alpha: Scalar = 0.3
) -> Sequence[Value]:
    x = _promoted(x, gx)
    return fused.deep_norm_gradient(gradient, x, gx, gamma, average, inverse, _factor(alpha, x))


@aten_op("netkiln::add_rms_norm")
def add_rms_norm(x1: Value, x2: Value, gamma: Value, epsilon: float = 1e-6) -> Sequence[Value]:
    return fused.add_rms_norm(_promoted(x1, x2), x2, gamma, epsilon)


aten_op("netkiln::rms_norm")(fused.rms_norm)
aten_op("netkiln::rms_norm_backward")(fused.rms_norm_gradient)
aten_op("netkiln::rotary_embedding")(fused.rotary_embedding)
aten_op("netkiln::rotary_embedding_backward")(fused.rotary_embedding_gradient)
aten_op("netkiln::dynamic_quant")(fused.dynamic_quantize)


@aten_op("netkiln::swiglu")
def swiglu(x: Value, axis: int = -1) -> Value:
    return fused.swiglu(x, axis_of(axis, x.rank))


@aten_op("netkiln::swiglu_backward")
def swiglu_backward(gradient: Value, x: Value, axis: int = -1) -> Value:
    return with_shape(fused.swiglu_gradient(gradient, x, axis_of(axis, x.rank)), x.shape, "the gradient")


@aten_op("netkiln::quant_matmul")
def quant_matmul(
    a: Value,
    b: Value,
    scale: Value,
    offset: Maybe = None,
    row_scale: Maybe = None,
    bias: Maybe = None,
    *,
    output_dtype: torch.dtype | None = None,
) -> Value:
    return fused.quantized_matmul(a, b, scale, offset, row_scale, bias, from_torch(output_dtype, dtypes.INT8))


@aten_op("netkiln::ifmr")
def search(
    data: Value,
    data_min: Value,
    data_max: Value,
    cumsum: Value,
    min_percentile: float = 0.999999,
    max_percentile: float = 0.999999,
    start: float = 0.7,
    end: float = 1.3,
    step: float = 0.01,
    with_offset: bool = False,
) -> Sequence[Value]:
    search_factors(start, end, step)  # for its checks
    # PyTorch rounds some of these otherwise than NumPy, and its users compare with its own.
    factors = ops.constant(torch.arange(start, end, step, dtype=torch.float32, device="cpu").tolist(), "float32")
    percentiles = {"min_percentile": min_percentile, "max_percentile": max_percentile}
    return ifmr(data, data_min, data_max, cumsum, factors, **percentiles, with_offset=with_offset, weights=None)
