"""PyTorch's own decompositions, for operators that have no entry in the table. Each ends in entries."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from netkiln.frontends.aten.registry import overloads_of, supports

_DECOMPOSED = (
    *("_addmm_activation", "_chunk_cat", "_unsafe_masked_index", "_unsafe_masked_index_put_accumulate"),
    *("_weight_norm_interface", "channel_shuffle", "logit_backward", "max_unpool2d", "max_unpool3d"),
    *("multi_margin_loss", "pixel_shuffle", "pixel_unshuffle", "rot90"),
)


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's targets end at its first negative one. PyTorch's decomposition counts the rest as the class 0."""
    torch._check(x.ndim <= 2 and x.shape == target.shape, lambda: f"inconsistent target size {target.shape}")
    rows, listed = torch.atleast_2d(x, target)
    torch._check(rows.shape[1] != 0, lambda: f"expected at least one class, but the input's size is {x.shape}")
    counts = (listed < 0).cumsum(1) == 0
    is_target = (counts[:, :, None] & (listed[:, :, None] == torch.arange(rows.shape[1], device=x.device))).any(1)
    margins = 1 - rows.gather(1, listed * counts)[:, :, None] + rows[:, None, :]
    losses = torch.where(counts[:, :, None] & ~is_target[:, None, :], margins.relu(), 0).sum((1, 2)) / rows.shape[1]
    reduced = (losses.reshape(x.shape[:-1]), losses.mean(), losses.sum())[reduction]
    return reduced, is_target.to(x.dtype).reshape(target.shape)


_CORRECTED = {torch.ops.aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss}


@contextmanager
def corrected_tracing() -> Iterator[None]:
    """PyTorch applies some decompositions whenever it traces, whatever table it is given."""
    key = torch._C.DispatchKey.Autograd

    def install(kernels: Mapping[OpOverload, Callable[..., Any]]) -> None:
        for op, kernel in kernels.items():
            op.py_kernels[key] = kernel
            op._dispatch_cache.clear()

    own = {op: op.py_kernels[key] for op in _CORRECTED}
    install(_CORRECTED)
    try:
        yield
    finally:
        install(own)


@functools.cache
def decompositions() -> Mapping[OpOverload, Callable[..., Any]]:
    """Functional overloads only. An entry in the table goes before a decomposition."""
    overloads = [op for name in _DECOMPOSED for op in overloads_of(f"aten::{name}")]
    wanted = [op for op in overloads if not op._schema.is_mutable and not supports(op)]
    return {op: decomposition_table[op] for op in wanted if op in decomposition_table} | _CORRECTED
