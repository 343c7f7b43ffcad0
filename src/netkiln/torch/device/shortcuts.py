"""Layers that the device runs whole, where PyTorch would take them apart or pack their weights at each call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from netkiln.torch import fused
from netkiln.torch.device.operators import Operator
from netkiln.torch.panels import LEAST_PACKED, PACKED_TYPES, panels_of, was_seen
from netkiln.torch.tensors import aten

_PLAIN_KEYS = ("PrivateUse1", "AutogradPrivateUse1", "ADInplaceOrView", "AutocastPrivateUse1", "BackendSelect")
_OTHER_KEYS = ~functools.reduce(
    int.__or__, (DispatchKeySet(getattr(DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS)
)

_packed_linear = Operator(torch.ops.netkiln._packed_linear.default, leads=True).call
_attention = Operator(fused.attention.default).call
_mm, _addmm = Operator(aten.mm.default).call, Operator(aten.addmm.default).call


def _is_plain_inference(keys: DispatchKeySet, *tensors: Tensor | None) -> bool:
    """No mode, transform or subclass is waiting to see the parts, and no gradient will be asked for."""
    if keys.raw_repr() & _OTHER_KEYS or forward_ad._current_level >= 0:
        return False
    return not (torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors))


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Any:
    """None unless the weight has been packed. Operands that do not fit are left for the usual errors."""
    shape, dtype = weight.shape, weight.dtype
    if len(shape) != 2 or shape[0] * shape[1] < LEAST_PACKED or dtype not in PACKED_TYPES or weight.is_cpu:
        return None
    depth, columns = shape[is_transposed], shape[not is_transposed]
    fits = x.dtype is dtype and x.ndim and x.size(-1) == depth
    if not fits or not (bias is None or (bias.dtype is dtype and bias.shape == (columns,))):
        return None
    panels = panels_of(weight, is_transposed, dtype, False)
    return None if panels is None else _packed_linear(x, panels, columns, bias)


def mm(x: Tensor, weight: Tensor) -> Any:
    result = _product(x, weight, None, False) if x.ndim == 2 else None
    return _mm(x, weight) if result is None else result


def addmm(bias: Tensor, x: Tensor, weight: Tensor, **factors: Any) -> Any:
    result = _product(x, weight, bias, False) if x.ndim == 2 and not factors else None
    return _addmm(bias, x, weight, **factors) if result is None else result


def linear(keys: DispatchKeySet, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if _is_plain_inference(keys, x, weight, bias) and was_seen(weight):
        result = _product(x, weight, bias, True)
        if result is not None:
            return result
    return aten.linear.default._op_dk(DispatchKey.CompositeImplicitAutograd, x, weight, bias)


def attention(
    keys: DispatchKeySet,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    is_plain = (
        not dropout and not (is_causal and mask is not None) and _is_plain_inference(keys, query, key, value, mask)
    )
    if is_plain and _suits_the_kernel(query, key, value, mask, enable_gqa):
        return _attention(query, key, value, mask, None, scale, None, 0 if is_causal else None)
    arguments = query, key, value, mask, dropout, is_causal
    decompose = aten.scaled_dot_product_attention.default._op_dk
    return decompose(DispatchKey.CompositeImplicitAutograd, *arguments, scale=scale, enable_gqa=enable_gqa)


def _suits_the_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, shares_heads: bool) -> bool:
    q, k, v, dtype = query.shape, key.shape, value.shape, query.dtype
    if not len(q) == len(k) == len(v) == 4 or 0 in q or 0 in k or k[:3] != v[:3] or (q[0], q[3]) != (k[0], k[3]):
        return False
    has_types = dtype in PACKED_TYPES and dtype is key.dtype is value.dtype
    return has_types and (q[1] == k[1] or shares_heads) and (mask is None or mask.dtype in (torch.bool, dtype))


KERNELS: dict[Any, Callable[..., Any]] = {aten.mm.default: mm, aten.addmm.default: addmm}
# These come before autograd, and take the dispatcher's keys first.
WHOLE_LAYERS: dict[Any, Callable[..., Any]] = {
    aten.linear.default: linear,
    aten.scaled_dot_product_attention.default: attention,
}
