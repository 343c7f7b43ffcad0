"""The operators whose meaning depends on where elements lie in memory, which a traced graph records."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import optimization_hint

from netkiln import ops
from netkiln.base.dtypes import BOOL, INT64
from netkiln.frontends.aten.arguments import at_least, flat
from netkiln.frontends.aten.dtypes import converted, from_torch, reinterpreted, tensor_of
from netkiln.frontends.aten.symbols import Symbols, expression_of
from netkiln.ir import Size, Value, dim
from netkiln.ops.dynamic import provided
from netkiln.ops.indexing import positions

aten = torch.ops.aten
Arguments = Mapping[str, Any]

# Functionalization's forms of a write. Their results lie in a copy of the first argument's whole storage.
_WRITES = (aten.as_strided_scatter, aten.copy, aten.diagonal_scatter, aten.select_scatter, aten.slice_scatter)


def viewed_by(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's result shares."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, fx.Node):
        return None
    if node.target is operator.getitem:
        return source if viewed_by(source) else None
    return source if isinstance(node.target, OpOverload) and node.target.is_view else None


def base_of(node: fx.Node) -> fx.Node:
    """The node that made the memory."""
    while (source := viewed_by(node)) is not None:
        node = source
    return node


def _hint(size: Any) -> int:
    return int(optimization_hint(size, 1009))


def storage_order(example: Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost, if there are no gaps between the elements. Those of size 1 keep their places."""
    sizes, steps = ([_hint(each) for each in part] for part in (example.shape, example.stride()))
    moving = sorted((axis for axis, size in enumerate(sizes) if size > 1), key=lambda axis: -steps[axis])
    expected = 1
    for axis in reversed(moving):
        if steps[axis] != expected:
            return None
        expected *= sizes[axis]
    ordered = iter(moving)
    return tuple(next(ordered) if size > 1 else axis for axis, size in enumerate(sizes))


def _fills_storage(example: Tensor) -> bool:
    nbytes = math.prod(map(_hint, example.shape)) * example.element_size()
    is_alone = _hint(example.storage_offset()) == 0 and _hint(example.untyped_storage().nbytes()) <= nbytes
    return is_alone and storage_order(example) is not None


def _is_write(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _WRITES


def has_own_storage(node: Any) -> bool:
    """Whether its storage holds just its elements in every run. An input's may hold more than when it was traced."""
    while _is_write(node):
        node = node.args[0]
    is_part = viewed_by(node) is not None and not has_own_storage(base_of(node))
    return node.op != "placeholder" and not is_part and _fills_storage(node.meta["val"])


class Storage(NamedTuple):
    elements: Value
    shift: Value | None = None  # in bytes, of its tensors from where they were traced
    known: Value | None = None  # which elements the graph was given, if not all


class Memory:
    """The storage of a graph's tensors. `supply` may give that of a placeholder, and its offset in this run."""

    def __init__(
        self,
        look_up: Callable[[Any], Any],
        symbols: Symbols,
        supply: Callable[[fx.Node], tuple[Value, Value]] | None,
    ) -> None:
        self._look_up, self._symbols, self._supply = look_up, symbols, supply
        self._storages: dict[fx.Node, Storage] = {}

    def as_strided(self, node: Any, arguments: Arguments) -> Value:
        storage = self._storage(node.args[0])
        return _read(storage, self._places(node.args[0], storage, arguments))

    def as_strided_scatter(self, node: Any, arguments: Arguments) -> Value:
        source, storage = node.args[0], self._storage(node.args[0])
        places = self._places(source, storage, arguments)
        written = self._storages[node] = self._written(node, storage, places, arguments["src"])
        return _read(written, self._places(source, storage))

    def resize(self, node: Any, arguments: Arguments) -> Value:
        """What lies beyond the old storage is uninitialised, and so 0."""
        source, example = node.args[0], node.meta["val"]
        storage, layout = self._storage(source), self._layout(example)
        grown = storage._replace(elements=ops.pad(storage.elements, [(0, dim.product(layout["size"]))]), known=None)
        return _read(grown, self._places(source, grown, layout))

    def learn_offset(self, node: Any, arguments: Arguments) -> None:
        """PyTorch has a new symbol for the offset of a slice or a selection whose start depends on data."""
        offset, source = expression_of(node.meta["val"].storage_offset()), node.args[0].meta["val"]
        axis = arguments.get("dim", 0)
        parts = [expression_of(each) for each in (source.storage_offset(), source.stride(axis), source.shape[axis])]
        if not self._symbols.knows(offset) and all(map(self._symbols.knows, parts)):
            first, stride, length = map(self._symbols.size, parts)
            start = arguments.get("index", arguments.get("start"))
            position = 0 if start is None else dim.clamp(start + length * dim.at_least(-1, start), 0, length)
            self._symbols.bind(offset, first + position * stride)

    def _written(self, node: Any, storage: Storage, places: Value, updates: Value) -> Storage:
        """The result of a write starts where its first argument does, though the trace may not say so."""
        written = _write(storage, places, converted(updates, storage.elements.dtype))
        before, after = self._sizes([each.meta["val"].storage_offset() for each in (node.args[0], node)])
        moved = tensor_of((before - after) * storage.elements.dtype.itemsize)
        return written._replace(shift=moved if storage.shift is None else storage.shift + moved)

    def _sizes(self, sizes: Sequence[Any]) -> list[Size]:
        return [self._symbols.size(expression_of(size)) for size in sizes]

    def _layout(self, example: Tensor) -> Arguments:
        return {"size": self._sizes(example.shape), "stride": self._sizes(example.stride())}

    def _places(self, node: fx.Node, storage: Storage, layout: Arguments | None = None) -> Value:
        """Of the elements of `node`, or of those of another `layout` that starts where it does unless it says where."""
        example = node.meta["val"]
        layout = layout or self._layout(example)
        shape, given = tuple(layout["size"]), layout.get("storage_offset")
        first = self._sizes([example.storage_offset()])[0] if given is None else given
        places = at_least(ops.full(shape, first, INT64), first, 0, "the storage offset {0} is negative")
        if given is None and storage.shift is not None:
            places = places + storage.shift / example.element_size()
        for axis, stride in enumerate(layout["stride"]):
            places = at_least(places + positions(shape, axis) * stride, stride, 0, "the stride {0} is negative")
        return places

    def _storage(self, node: fx.Node) -> Storage:
        """In the type of `node`."""
        base, dtype = base_of(node), from_torch(node.meta["val"].dtype)
        if base not in self._storages:
            self._storages[base] = self._storage_of_base(base)
        elements, shift, known = self._storages[base]
        group = max(dtype.itemsize // elements.dtype.itemsize, 1)
        whole = elements.size // group * group
        if known is not None and dtype.itemsize != elements.dtype.itemsize:
            copies = ops.broadcast_to(ops.narrow(known, 0, 0, whole)[:, None], [whole, elements.dtype.itemsize])
            known = ops.reduce_min(ops.reshape(copies, [-1, dtype.itemsize]), 1, keepdims=False)
        return Storage(reinterpreted(ops.narrow(elements, 0, 0, whole), dtype), shift, known)

    def _storage_of_base(self, node: Any) -> Storage:
        example = node.meta["val"]
        if node.op == "placeholder" and self._supply:
            elements, offset = self._supply(node)
            return Storage(elements, (offset - self._sizes([example.storage_offset()])[0]) * example.element_size())
        value = self._look_up(node)
        if _is_write(node) and not has_own_storage(node):
            storage = self._storage(node.args[0])
            return self._written(node, storage, self._places(node.args[0], storage), value)
        if _fills_storage(example):
            return Storage(flat(ops.transpose(value, storage_order(example) or ())))
        layout = self._layout(example)
        reach = sum((size - 1) * stride for size, stride in zip(layout["size"], layout["stride"], strict=True))
        length = self._sizes([example.storage_offset()])[0] + dim.maximum(reach + 1, 0)
        known = None if node.op == "call_function" else ops.full([length], False, BOOL)
        blank = Storage(ops.full([length], 0, value.dtype), None, known)
        return _write(blank, self._places(node, blank), value)


def _read(storage: Storage, places: Value) -> Value:
    found = ops.gather(storage.elements, [places])
    if storage.known is None:
        return found
    message = "it reads memory between or before the elements of an input or a weight, which a model is not given"
    return provided(found, ops.gather(storage.known, [places]), message)


def _write(storage: Storage, places: Value, updates: Value) -> Storage:
    known = None if storage.known is None else ops.scatter(storage.known, [places], tensor_of(True))
    return Storage(ops.scatter(storage.elements, [places], updates), storage.shift, known)


OPERATORS: dict[OpOverload, Callable[[Memory, fx.Node, Arguments], Value]] = {
    aten.as_strided.default: Memory.as_strided,
    aten.as_strided_copy.default: Memory.as_strided,
    aten.as_strided_scatter.default: Memory.as_strided_scatter,
    aten.resize.default: Memory.resize,
    aten.resize_as.default: Memory.resize,
    torch.ops.prims.as_strided.default: Memory.as_strided,
}
OFFSETTING = (aten.slice.Tensor, aten.select.int)
