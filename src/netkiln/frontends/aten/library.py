"""Declares `torch.ops.netkiln`: each fused operator's schema, and the shapes and types of its results.

That is enough to load a program that uses them. `netkiln.torch.fused` adds their kernels and gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LIBRARY = torch.library.Library("netkiln", "DEF")
NAMES: list[str] = []


def _operator(schema: str) -> Callable[[Callable[..., Any]], None]:
    def declare(describe: Callable[..., Any]) -> None:
        NAMES.append(LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag]))
        torch.library.register_fake(f"netkiln::{NAMES[-1]}", describe, lib=LIBRARY)

    return declare


def _dense(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def _statistic(x: Tensor, gamma: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty([*x.shape[: x.ndim - gamma.ndim], *[1] * gamma.ndim], dtype=_wide(dtype))


@_operator(
    "deep_norm(Tensor x, Tensor gx, Tensor beta, Tensor gamma, float alpha=0.3, float epsilon=1e-6)"
    " -> (Tensor, Tensor, Tensor)"
)
def _(x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, *args: Any) -> tuple[Tensor, ...]:
    dtype = torch.promote_types(x.dtype, gx.dtype)
    return _dense(x, dtype), _statistic(x, gamma, dtype), _statistic(x, gamma, dtype)


@_operator(
    "deep_norm_backward(Tensor dy, Tensor x, Tensor gx, Tensor gamma, Tensor mean, Tensor rstd, float alpha=0.3)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def _(dy: Tensor, x: Tensor, gx: Tensor, gamma: Tensor, *args: Any) -> tuple[Tensor, ...]:
    dtype = torch.promote_types(x.dtype, gx.dtype)
    return _dense(x, dtype), _dense(x, dtype), _dense(gamma, _wide(dtype)), _dense(gamma, _wide(dtype))


@_operator("rms_norm(Tensor x, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)")
def _(x: Tensor, gamma: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return _dense(x), _statistic(x, gamma, x.dtype)


@_operator("add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor, Tensor)")
def _(x1: Tensor, x2: Tensor, gamma: Tensor, *args: Any) -> tuple[Tensor, ...]:
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    return _dense(x1, dtype), _statistic(x1, gamma, dtype), _dense(x1, dtype)


@_operator("rms_norm_backward(Tensor dy, Tensor x, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)")
def _(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, ...]:
    return _dense(x), _dense(gamma, _wide(x.dtype))


@_operator("rotary_embedding(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor")
def _(x: Tensor, *args: Any) -> Tensor:
    return _dense(x)


@_operator(
    "rotary_embedding_backward(Tensor dy, Tensor x, Tensor cos, Tensor sin, bool interleaved=False)"
    " -> (Tensor, Tensor, Tensor)"
)
def _(dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return _dense(x), _dense(cos), _dense(sin)


@_operator("swiglu(Tensor x, int dim=-1) -> Tensor")
def _(x: Tensor, dim: int = -1) -> Tensor:
    return _dense(x.narrow(dim, 0, x.size(dim) // 2))


@_operator("swiglu_backward(Tensor dy, Tensor x, int dim=-1) -> Tensor")
def _(dy: Tensor, x: Tensor, *args: Any) -> Tensor:
    return _dense(x)


@_operator("dynamic_quant(Tensor x, Tensor? smooth_scales=None, Tensor? group_index=None) -> (Tensor, Tensor)")
def _(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return _dense(x, torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)


@_operator(
    "quant_matmul(Tensor x1, Tensor x2, Tensor scale, Tensor? offset=None, Tensor? pertoken_scale=None,"
    " Tensor? bias=None, *, ScalarType? output_dtype=None) -> Tensor"
)
def _(x1: Tensor, x2: Tensor, *args: Any, output_dtype: torch.dtype | None = None) -> Tensor:
    return _dense(_dense(x1, torch.float32) @ _dense(x2, torch.float32), output_dtype or torch.int8)


@_operator(
    "ifmr(Tensor data, Tensor data_min, Tensor data_max, Tensor cumsum, float min_percentile=0.999999,"
    " float max_percentile=0.999999, float search_start=0.7, float search_end=1.3, float search_step=0.01,"
    " bool with_offset=False) -> (Tensor, Tensor)"
)
def _(data: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return data.new_empty([1], dtype=torch.float32), data.new_empty([1], dtype=torch.float32)
