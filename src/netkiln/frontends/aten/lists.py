"""Decompositions of the operators on lists of tensors, which compiled optimisers and gradient clipping are made of."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from netkiln.frontends.aten.registry import overloads_of

aten = torch.ops.aten
_PREFIX = "aten::_foreach_"

# Those that are not the operator of the same name, with the same arguments.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": aten.linalg_vector_norm,
    "powsum": lambda x, order=2, dtype=None: x.to(dtype or x.dtype).abs().pow(order).sum(),
}


def _for_each(op: OpOverload, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Tensor]:
    names = [each.name for each in op._schema.arguments]
    columns = [list(arg) if name == "scalars" else arg for name, arg in zip(names, args, strict=False)]
    count = next(len(column) for column in columns if isinstance(column, list | tuple))
    rows = zip(*(column if isinstance(column, list | tuple) else [column] * count for column in columns), strict=True)
    return [function(*row, **kwargs) for row in rows]


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> tuple[list[Tensor], Tensor]:
    for gradient in gradients:
        found_inf = torch.where(gradient.isfinite().all(), found_inf, 1)
    return [gradient * inverse_scale.reshape(()) for gradient in gradients], found_inf


@functools.cache
def list_decompositions() -> Mapping[OpOverload, Callable[..., Any]]:
    names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith(_PREFIX)}
    table: dict[OpOverload, Callable[..., Any]] = {aten._amp_foreach_non_finite_check_and_unscale.default: _unscale}
    for name in names:
        single = name.removeprefix(_PREFIX)
        if function := _SPECIAL.get(single) or getattr(aten, single, None):
            functional = [op for op in overloads_of(name) if not op._schema.is_mutable]
            table |= {op: functools.partial(_for_each, op, function) for op in functional}
    return table
