"""Runs an operator that netkiln lacks on PyTorch's CPU kernels, for those who ask for that."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from netkiln.torch.device.plans import device_of
from netkiln.torch.memory import CPU
from netkiln.torch.tensors import own_device, resize_


def run_on_cpu(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], reason: Exception) -> Any:
    named = [*zip((each.name for each in op._schema.arguments), args, strict=False), *kwargs.items()]
    device_of(op, named, ())
    warnings.warn(f"{reason}, so it falls back to PyTorch's CPU kernel", RuntimeWarning, stacklevel=3)
    copies: dict[int, Tensor] = {}

    def to_cpu(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return copies.setdefault(id(argument), argument.to(CPU))
        return CPU if isinstance(argument, torch.device) else argument

    cpu_args, cpu_kwargs = tree_map(to_cpu, (args, kwargs))
    results = op(*cpu_args, **cpu_kwargs)
    written = {each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write}
    originals = {}
    for target in tree_leaves([argument for name, argument in named if name in written]):
        if isinstance(target, Tensor):
            copy = copies[id(target)]
            originals[id(copy)] = resize_(target, copy.shape).copy_(copy)
    return tree_map_only(Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(own_device()), results)
