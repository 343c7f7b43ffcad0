"""What PyTorch demands of the tensors that an in-place or `out=` overload writes to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from netkiln.torch.layouts import dense_order

_MOVES = frozenset({"gather", "index_select", "kthvalue", "masked_select", "take"})
_WRITES_AT_INDICES = frozenset(
    {"_index_put_impl", "index_add", "index_copy", "index_put", "put", "scatter", "scatter_add"}
)
_KEEPS_APART = _MOVES | _WRITES_AT_INDICES | {"cat"}
_NEVER_CASTS = _MOVES | {
    "addmm",
    "amax",
    "amin",
    "aminmax",
    "bmm",
    "complex",
    "mm",
    "multinomial",
    "polar",
    "sort",
    "topk",
}


def check_cast(op: OpOverload, result: torch.dtype, target: torch.dtype) -> None:
    if not torch.can_cast(result, target) and op._opname not in ("all", "any"):  # whose uint8 stands for bool
        names = [
            torch.empty(0, dtype=each, device="cpu").type()[len("torch.") : -len("Tensor")] for each in (result, target)
        ]
        raise RuntimeError("result type {} can't be cast to the desired output type {}".format(*names))
    if result != target and op._opname in _NEVER_CASTS:
        raise RuntimeError(f"Expected out tensor to have dtype {result}, but got {target} instead")


def check_overlap(op: OpOverload, args: Sequence[Any], targets: Sequence[Tensor]) -> None:
    """`op` is functional. As in PyTorch, only dense tensors are compared."""
    keeps_apart = op._opname in _KEEPS_APART
    if not keeps_apart and torch.Tag.pointwise not in op.tags:
        return
    read = args[1:] if op._opname in _WRITES_AT_INDICES else args
    operands = [x for each in read for x in (each if isinstance(each, list) else [each]) if isinstance(x, Tensor)]
    for target in targets:
        for operand in operands:
            if _overlap(operand, target) and (keeps_apart or not _coincide(operand, target)):
                raise RuntimeError(
                    "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
                    "single memory location. Please clone() the tensor before performing the operation."
                )


def _overlap(a: Tensor, b: Tensor) -> bool:
    meet = max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + a.nbytes, b.data_ptr() + b.nbytes)
    return meet and all(dense_order(tuple(x.shape), x.stride()) is not None for x in (a, b))


def _coincide(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.nbytes, a.stride()) == (b.data_ptr(), b.nbytes, b.stride())
