"""The operators whose meaning depends on where elements lie in memory, which a traced graph records."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import optimization_hint

from netkiln import ops
from netkiln.frontends.aten.errors import Missing
from netkiln.frontends.aten.symbols import Symbols, expression_of
from netkiln.ir import Size, Value
from netkiln.ops.indexing import positions

aten = torch.ops.aten
LookUp = Callable[[fx.Node], Any]


def viewed_by(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's result shares."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, fx.Node):
        return None
    if node.target is operator.getitem:
        return source if viewed_by(source) else None
    return source if isinstance(node.target, OpOverload) and node.target.is_view else None


def storage_order(example: Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost, if the elements fill their memory. Those of size 1 keep their places."""
    sizes, steps = ([optimization_hint(each, 1009) for each in part] for part in (example.shape, example.stride()))
    moving = sorted((axis for axis, size in enumerate(sizes) if size > 1), key=lambda axis: -steps[axis])
    expected = 1
    for axis in reversed(moving):
        if steps[axis] != expected:
            return None
        expected *= sizes[axis]
    ordered = iter(moving)
    return tuple(next(ordered) if size > 1 else axis for axis, size in enumerate(sizes))


def _storage(node: Any, look_up: LookUp) -> tuple[Value, tuple[int, ...]]:
    order = storage_order(node.meta["val"])
    if order is None:
        raise Missing("as_strided needs a tensor whose elements fill their memory")
    return ops.transpose(look_up(node), order), order


def _offsets(node: Any, base: Any, arguments: Mapping[str, Any], symbols: Symbols) -> Value:
    own, first = (symbols.size(expression_of(each.meta["val"].storage_offset())) for each in (node.args[0], base))
    given: Size | None = arguments.get("storage_offset")
    shape: Sequence[Size] = arguments["size"]
    offsets = ops.full(shape, (own if given is None else given) - first, "int64")
    for axis, stride in enumerate(arguments["stride"]):
        offsets = offsets + positions(tuple(shape), axis) * stride
    return offsets


def _as_strided(node: fx.Node, arguments: Mapping[str, Any], look_up: LookUp, symbols: Symbols) -> Value:
    base: Any = node.args[0]
    while (source := viewed_by(base)) is not None and base.target is not aten.view.dtype:
        base = source
    stored, _ = _storage(base, look_up)
    return ops.gather(ops.reshape(stored, [stored.size]), [_offsets(node, base, arguments, symbols)])


def _as_strided_scatter(node: fx.Node, arguments: Mapping[str, Any], look_up: LookUp, symbols: Symbols) -> Value:
    stored, order = _storage(node.args[0], look_up)
    offsets = _offsets(node, node.args[0], arguments, symbols)
    written = ops.scatter(ops.reshape(stored, [stored.size]), [offsets], ops.cast(arguments["src"], stored.dtype))
    return ops.transpose(ops.reshape(written, stored.shape), map(order.index, range(stored.rank)))


OPERATORS: dict[OpOverload, Callable[[fx.Node, Mapping[str, Any], LookUp, Symbols], Value]] = {
    aten.as_strided.default: _as_strided,
    aten.as_strided_copy.default: _as_strided,
    aten.as_strided_scatter.default: _as_strided_scatter,
}
