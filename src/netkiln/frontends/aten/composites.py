"""The composite operators of an ordinary transformer, for a program that has not been decomposed.

Decomposing traces a program twice more, which would be half of a language model's compile time. These are not in the
table, because the device would then take them whole, and lose their gradients.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from netkiln.frontends.aten.layers import linear
from netkiln.frontends.aten.registry import lower, supports
from netkiln.ir import Value

aten = torch.ops.aten
_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.type_as.default)
_WITHOUT_CODE = (operator.getitem, aten._assert_tensor_metadata.default)


def _layer_norm(x: Value, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: bool) -> Any:
    return lower(aten.native_layer_norm.default, [x, shape, weight, bias, eps], {})[0]


def _same(x: Value, *_: object, **__: object) -> Value:
    """The translation casts each result to the type that it was traced with."""
    return x


COMPOSITES: dict[object, Callable[..., Value]] = {
    aten.linear.default: linear,
    aten.layer_norm.default: _layer_norm,
    **dict.fromkeys([*_CASTS, aten.contiguous.default, aten.dropout.default], _same),
}


def can_translate(node: fx.Node) -> bool:
    op, result = node.target, node.meta.get("val")
    if node.op != "call_function" or op in _WITHOUT_CODE or isinstance(result, torch.SymInt | torch.SymBool):
        return True
    if op not in COMPOSITES:
        return isinstance(op, OpOverload) and supports(op) and not op._schema.is_mutable
    given = [each.meta["val"] for each in node.all_input_nodes]
    if op in _CASTS:
        return bool(node.meta["val"].dtype in (torch.float32, given[0].dtype))
    if op is aten.dropout.default:
        return not node.args[2]
    return op is not aten.linear.default or (given[0].dim() > 1 and given[1].dim() == 2)
