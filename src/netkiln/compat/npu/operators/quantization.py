"""Quantizing, alone and after a norm or an activation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from netkiln.compat.npu.operators.basic import scatter_update
from netkiln.compat.npu.operators.layers import GELUS
from netkiln.compat.npu.registry import (
    NOTHING,
    Five,
    Maybe,
    Pair,
    Triple,
    choose,
    levels_of,
    operator,
    refuse,
    type_of,
    writing,
)
from netkiln.torch import fused

Type = torch.dtype | None
_SCALE_BITS, _SCALE_FLAG, _OFFSET_SHIFT = 0xFFFFE000, 1 << 46, 37  # of a scale and an offset in one int64


@operator
def npu_ifmr(
    data: Tensor,
    data_min: Tensor,
    data_max: Tensor,
    cumsum: Tensor,
    min_percentile: float = 0.999999,
    max_percentile: float = 0.999999,
    search_start: float = 0.7,
    search_end: float = 1.3,
    search_step: float = 0.01,
    with_offset: bool = False,
) -> Pair:
    search = search_start, search_end, search_step
    return fused.ifmr(data, data_min, data_max, cumsum, min_percentile, max_percentile, *search, with_offset)


@operator
def npu_quantize(
    self: Tensor, scales: Tensor, zero_points: Maybe, dtype: torch.dtype, axis: int = 1, div_mode: bool = True
) -> Tensor:
    def aligned(x: Maybe) -> Maybe:
        is_vector = x is not None and x.ndim == 1 and (div_mode or axis == -2)
        return x.view(-1, *[1] * (self.ndim - 1 - axis % self.ndim)) if x is not None and is_vector else x

    return fused.quantize(self, aligned(scales), aligned(zero_points), None, div_mode, *levels_of(dtype))


@writing("y")
def _npu_quantize_per_tensor(x: Tensor, scale: Tensor, offset: Tensor, y: Tensor) -> None:
    y.copy_(fused.quantize(x, scale, offset if offset.numel() else None))


@operator
def npu_group_quant(
    x: Tensor, scale: Tensor, group_index: Tensor, *, offset: Maybe = None, dst_dtype: Type = None
) -> Tensor:
    offsets = None if offset is None else offset.reshape(1).expand(len(group_index))
    return fused.quantize(x, scale, offsets, group_index, False, *levels_of(dst_dtype))


@operator
def npu_anti_quant(
    x: Tensor, scale: Tensor, *, offset: Maybe = None, dst_dtype: Type = None, src_dtype: Type = None
) -> Tensor:
    levels_of(src_dtype)
    return fused.dequantize(x, scale, offset, type_of(dst_dtype, torch.float16))


@operator
def npu_quant_scatter(
    self: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Maybe = None,
    axis: int = -2,
    quant_axis: int = -1,
    reduce: str = "update",
) -> Tensor:
    refuse(reduce=reduce not in ("update", "none"))
    offsets = None if quant_zero_points is None else quant_zero_points.flatten()
    return scatter_update(
        self, indices, npu_quantize(updates, quant_scales.flatten(), offsets, self.dtype, quant_axis), axis
    )


def _dynamic(x: Tensor, smoothing: Maybe, ends: Maybe, dtype: Type, mode: str, asymmetric: bool) -> Triple:
    levels, is_int4 = levels_of(dtype)
    if choose("quant_mode", mode, {"pertoken": True, "perchannel": False, "pertensor": False}):
        return fused.quantize_rows(x, smoothing, ends, asymmetric, levels, is_int4)
    refuse(group_index=ends, int4=is_int4)
    if mode == "perchannel":
        y, scale, offset = fused.quantize_rows(x.mT, smoothing, None, asymmetric, levels)
        return y.mT.contiguous(), scale, offset
    flat = (x if smoothing is None else x.float() * smoothing).reshape(1, -1)
    y, scale, offset = fused.quantize_rows(flat, None, None, asymmetric, levels)
    return y.view(x.shape), scale, offset


@operator
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Maybe = None,
    group_index: Maybe = None,
    dst_type: Type = None,
    quant_mode: str = "pertoken",
) -> Pair:
    return _dynamic(input, smooth_scales, group_index, dst_type, quant_mode, False)[:2]


@operator
def npu_dynamic_quant_asymmetric(
    input: Tensor,
    *,
    smooth_scales: Maybe = None,
    group_index: Maybe = None,
    dst_type: Type = None,
    quant_mode: str = "pertoken",
) -> Triple:
    return _dynamic(input, smooth_scales, group_index, dst_type, quant_mode, True)


@operator
def npu_trans_quant_param(scale: Tensor, offset: Maybe = None, round_mode: int = 0) -> Tensor:
    refuse(round_mode=round_mode)
    packed = scale.view(torch.int32).long() & _SCALE_BITS | _SCALE_FLAG
    return packed if offset is None else packed | (offset.round().clamp(-256, 255).long() & 0x1FF) << _OFFSET_SHIFT


def unpacked_scale(scale: Tensor, offset: Maybe, dtype: torch.dtype) -> tuple[Tensor, Maybe]:
    """Undoes `npu_trans_quant_param`, whose offset counts only for an int8 result."""
    if scale.is_floating_point():
        return scale, offset
    bits = scale.view(torch.int64)
    own = (bits << 64 - 9 - _OFFSET_SHIFT >> 64 - 9).float() if offset is None and dtype == torch.int8 else offset
    return bits.int().view(torch.float32), own


def _normalized(x: Tensor, gamma: Tensor, beta: Maybe, epsilon: float) -> Tensor:
    y: Tensor = fused.rms_norm(x.float(), gamma, epsilon)[0]
    return y if beta is None else y + beta


@operator
def npu_rms_norm_quant(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: Tensor,
    offset: Tensor,
    epsilon: float = 1e-6,
    *,
    dst_dtype: Type = None,
) -> Tensor:
    normalized = _normalized(x, gamma.flatten(), beta.flatten(), epsilon)
    return fused.quantize(normalized, scale, offset, None, True, *levels_of(dst_dtype))


@operator
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Maybe,
    beta: Maybe = None,
    scales2: Maybe = None,
    zero_points2: Maybe = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-6,
    div_mode: bool = True,
    dst_type: Type = None,
) -> Triple:
    refuse(axis=axis != -1)
    total, options = x1.float() + x2, (None, div_mode, *levels_of(dst_type))
    y = _normalized(total, gamma, beta, epsilon)
    first = fused.quantize(y, scales1, zero_points1, *options)
    second = torch.zeros_like(first) if scales2 is None else fused.quantize(y, scales2, zero_points2, *options)
    return first, second, total.to(x1.dtype)


@operator
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Maybe = None,
    smooth_scale2: Maybe = None,
    beta: Maybe = None,
    epsilon: float = 1e-6,
    output_mask: Sequence[bool] | None = None,
    y_dtype: Type = None,
) -> Five:
    total = x1.float() + x2
    y, unused = _normalized(total, gamma, beta, epsilon), (x1.new_zeros((), dtype=torch.int8), total.new_zeros(()))
    first, second = (
        npu_dynamic_quant(y, smooth_scales=smoothing, dst_type=y_dtype) if is_wanted else unused
        for smoothing, is_wanted in zip(
            (smooth_scale1, smooth_scale2), output_mask or (True, smooth_scale2 is not None), strict=True
        )
    )
    return first[0], second[0], total.to(x1.dtype), first[1], second[1]


@operator
def npu_gelu_quant(
    self: Tensor,
    *,
    input_scale: Maybe = None,
    input_offset: Maybe = None,
    approximate: str = "none",
    quant_mode: str = "dynamic",
    dst_type: Type = None,
    round_mode: str = "rint",
) -> Pair:
    refuse(round_mode=round_mode != "rint")
    y = fused.activation(self.float(), choose("approximate", approximate, GELUS))
    if choose("quant_mode", quant_mode, {"dynamic": True, "static": False}):
        smoothing = None if input_scale is None else input_scale.expand(y.shape[-1])
        return npu_dynamic_quant(y, smooth_scales=smoothing, dst_type=dst_type)
    return fused.quantize(y, input_scale, input_offset, None, False, *levels_of(dst_type)), NOTHING


def _after_swiglu(y: Tensor, scale: Maybe, offset: Maybe, ends: Maybe, mode: int, divides: bool, dtype: Type) -> Pair:
    if choose("quant_mode", mode, {0: True, 1: False}):
        scale = y.new_ones(1 if ends is None else len(ends)) if scale is None else scale
        return fused.quantize(y, scale, offset, ends, divides, *levels_of(dtype)), y.new_zeros(y.shape[:-1])
    if scale is None:
        return npu_dynamic_quant(y, dst_type=dtype)
    smoothing = (
        scale.flatten().expand(y.shape[-1]) if ends is None else scale.view(len(ends), -1).expand(-1, y.shape[-1])
    )
    return npu_dynamic_quant(y, smooth_scales=smoothing, group_index=ends, dst_type=dtype)


@operator
def npu_swiglu_quant(
    x: Tensor,
    *,
    smooth_scales: Maybe = None,
    offsets: Maybe = None,
    group_index: Maybe = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    group_list_type: int = 0,
    dst_type: Type = None,
) -> Pair:
    """Its scale is what the numbers were multiplied by."""
    ends = group_index.cumsum(0) if group_index is not None and group_list_type else group_index
    y = fused.gated(x.float(), "silu", -1, activate_left)
    levels, scale = _after_swiglu(y, smooth_scales, offsets, ends, quant_mode, False, dst_type)
    return levels, scale.reciprocal() if quant_mode else scale


@operator
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Maybe = None,
    activation_scale: Maybe = None,
    bias: Maybe = None,
    quant_scale: Maybe = None,
    quant_offset: Maybe = None,
    group_index: Maybe = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: Type = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> Pair:
    refuse(round_mode=round_mode, activate_dim=activate_dim not in (None, -1, x.ndim - 1))
    ends = None if group_index is None else group_index.cumsum(0)

    def for_rows(table: Tensor) -> Tensor:
        if ends is None:
            return table.flatten()
        return table[
            torch.searchsorted(ends, torch.arange(len(x), device=x.device), right=True).clamp_max(len(ends) - 1)
        ]

    y = (x if bias is None or bias.is_floating_point() else x + for_rows(bias)).float()
    y = y if weight_scale is None else y * for_rows(weight_scale)
    y = y if activation_scale is None else y * activation_scale.view(*x.shape[:-1], 1)
    y = y + for_rows(bias) if bias is not None and bias.is_floating_point() else y
    if choose("swiglu_mode", swiglu_mode, {0: False, 1: True}):
        y = fused.clipped_swiglu(y, -1, glu_alpha, clamp_limit, glu_bias)
    else:
        y = fused.gated(y, "silu", -1, activate_left)
    return _after_swiglu(y, quant_scale, quant_offset, ends, quant_mode, True, dst_type)
