"""The fused operators, with torch_npu's arguments and its order of results."""

import torch
from torch import Tensor

from netkiln.frontends.aten.errors import Invalid, Missing
from netkiln.torch import fused

Tensors = tuple[Tensor, ...]


def npu_deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float = 0.3, epsilon: float = 1e-6
) -> Tensors:
    y, mean, rstd = fused.deep_norm(x, gx, beta, gamma, alpha, epsilon)
    return mean, rstd, y


def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Tensors:
    return tuple(fused.rms_norm(self, gamma, epsilon))


def npu_rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    result: Tensor = fused.rotary_embedding(self, r1, r2, _is_interleaved(rotary_mode))
    return result


def npu_rotary_mul_backward(grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensors:
    return tuple(fused.rotary_embedding_backward(grad, self, r1, r2, _is_interleaved(rotary_mode)))


def _is_interleaved(mode: str) -> bool:
    if mode not in ("half", "interleave"):
        raise Invalid(f"rotary_mode is 'half' or 'interleave', not {mode!r}")
    return mode == "interleave"


def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    result: Tensor = fused.swiglu(self, dim)
    return result


def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
) -> Tensors:
    if dst_type not in (None, torch.int8):
        raise Missing(f"npu_dynamic_quant gives only torch.int8, not {dst_type}")
    return tuple(fused.dynamic_quant(input, smooth_scales, group_index))


def npu_format_cast(input: Tensor, acl_format: int, customize_dtype: object = None) -> Tensor:
    """A format changes how an NPU stores the values, and nothing that PyTorch sees."""
    if input.device.type != "npu":
        raise Invalid(f"npu_format_cast takes a tensor on npu, not on {input.device}")
    return input


OPERATORS = {
    "npu_add_rms_norm": fused.add_rms_norm,
    "npu_deep_norm": npu_deep_norm,
    "npu_deep_norm_backward": fused.deep_norm_backward,
    "npu_dynamic_quant": npu_dynamic_quant,
    "npu_format_cast": npu_format_cast,
    "npu_ifmr": fused.ifmr,
    "npu_quant_matmul": fused.quant_matmul,
    "npu_rms_norm": npu_rms_norm,
    "npu_rms_norm_backward": fused.rms_norm_backward,
    "npu_rotary_mul": npu_rotary_mul,
    "npu_rotary_mul_backward": npu_rotary_mul_backward,
    "npu_swiglu": npu_swiglu,
    "npu_swiglu_backward": fused.swiglu_backward,
}
