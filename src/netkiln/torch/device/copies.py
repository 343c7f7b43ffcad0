"""Copies to, from and on the device. A change of type is a computation, and so takes a kernel."""

from typing import Any

import torch
from torch import Tensor

from netkiln.torch.device.operators import Operator
from netkiln.torch.memory import CPU_KEY
from netkiln.torch.tensors import aten, check_writable, copy_bits, own_device

_convert = Operator(aten._to_copy.default).call


def copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """PyTorch leaves it to this operator to honour a lazy negation or conjugation."""
    check_writable(target.shape, target.stride())
    negates, conjugates = source.is_neg() != target.is_neg(), source.is_conj() != target.is_conj()
    if negates or conjugates or source.dtype != target.dtype:
        plain = torch.empty_like(source, device=own_device()) if source.is_cpu or negates or conjugates else None
        if plain is not None:
            copy_bits(source, plain)
            source = plain
        if negates:
            (torch.view_as_real(source) if source.is_complex() else source).neg_()
        if conjugates and source.is_complex():
            source.imag.neg_()
        source = _as_type(source, target.dtype)
    copy_bits(source, target)
    return target


def _as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    converted: Tensor = _convert(x, dtype=dtype)
    return converted


def to_copy(x: Tensor, *, non_blocking: bool = False, **options: Any) -> Tensor:
    """Nothing here is asynchronous, and PyTorch would want pinned memory for a copy that was."""
    dtype, device = options.get("dtype"), options.get("device")
    keeps_layout = options.get("memory_format") in (None, torch.preserve_format) and not (x.is_neg() or x.is_conj())
    if dtype not in (None, x.dtype) and device in (None, x.device) and keeps_layout and not x.is_cpu:
        return _as_type(x, dtype)
    copy: Tensor = aten._to_copy.default.redispatch(CPU_KEY, x, **options)
    return copy
