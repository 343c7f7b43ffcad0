"""Nodes and the values that flow between them. Both are immutable, but for a value's name."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from netkiln.base.dtypes import Array, DType
from netkiln.base.lazy import cached_property
from netkiln.ir import dim
from netkiln.ir.dim import Dim, Size, Symbol
from netkiln.ir.types import Needs, Requirement, Shape, TensorType

if TYPE_CHECKING:
    from netkiln.ir.graph import Graph

Attributes: TypeAlias = Mapping[str, Any]
Operand: TypeAlias = "Value | Array | Dim | float"

# What `+` and the like mean is up to `ops`, which fills this table.
OPERATORS: dict[str, Callable[..., Value]] = {}

_serials = itertools.count()
_origin = ContextVar("origin", default="")


class Op(Protocol):
    @property
    def name(self) -> str: ...

    def __hash__(self) -> int: ...

    def infer(self, needs: Needs, inputs: Sequence[TensorType], attrs: Attributes) -> tuple[TensorType, ...]:
        """The types of the results. Raises `ModelError` if the inputs or the attributes do not fit."""
        ...


@contextmanager
def originating_from(origin: str) -> Iterator[None]:
    """Errors and profiles will name `origin`, a node of the source model, for the nodes made inside."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def current_origin() -> str:
    return _origin.get()


def next_serial() -> int:
    """A number above the serial of every node so far."""
    return next(_serials)


class Node:
    """One use of an operator. Serials rise with time, so they sort nodes into an order that can run."""

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Value],
        attrs: Attributes,
        types: Sequence[TensorType],
        requirements: Sequence[Requirement] = (),
    ) -> None:
        self.op, self.inputs, self.attrs = op, tuple(inputs), attrs
        self.outputs = tuple(Value(self, type) for type in types)
        self.requirements = tuple(requirements)
        self.origin = current_origin()
        self.serial = next_serial()

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The symbols that get their values from this node's data."""
        return tuple(self.attrs.get("binds", ()))

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return tuple(self.attrs.get("subgraphs", ()))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that must have values before this node runs."""
        sizes: list[Size] = [size for value in self.outputs for size in value.shape]
        for attribute in self.attrs.values():
            map_dims(attribute, sizes.append)
        used = dim.symbols_of(*sizes).union(
            *(requirement.symbols for requirement in self.requirements),
            *(graph.free_symbols for graph in self.subgraphs),
        )
        return used.difference(self.binds)

    def copy(self, inputs: Sequence[Value], **attrs: Any) -> Node:
        """The same operation on other values of the same types."""
        node = Node(self.op, inputs, {**self.attrs, **attrs}, [value.type for value in self.outputs])
        node.origin, node.requirements = self.origin, self.requirements
        if not attrs and "symbols" in vars(self):
            node.symbols = self.symbols
        for old, new in zip(self.outputs, node.outputs, strict=True):
            new.name = old.name
        return node

    def __repr__(self) -> str:
        return f"<{self.op.name} node {self.origin}>"


def map_dims(attribute: Any, change: Callable[[Dim], Any]) -> Any:
    """Applies `change` to each `Dim` in an attribute, through tuples and named tuples."""
    if isinstance(attribute, Dim):
        return change(attribute)
    if isinstance(attribute, tuple):
        return getattr(attribute, "_make", tuple)(map_dims(item, change) for item in attribute)
    return attribute


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: OPERATORS[name](other, self) if swapped else OPERATORS[name](self, other)


class Value:
    """A tensor in a graph. `==` is identity; `ops.equal` compares elements."""

    __array_ufunc__ = None  # so that `array + value` comes here

    def __init__(self, node: Node, type: TensorType) -> None:
        self.node, self.type = node, type
        self.name: str | None = None

    @property
    def op(self) -> Op:
        return self.node.op

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Size:
        return self.type.size

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swapped=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and", swapped=True)
    __or__, __ror__ = _operator("or"), _operator("or", swapped=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swapped=True)
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)

    def __neg__(self) -> Value:
        return OPERATORS["negative"](self)

    def __invert__(self) -> Value:
        return OPERATORS["not"](self)

    def __getitem__(self, key: object) -> Value:
        return OPERATORS["getitem"](self, key)

    def __iter__(self) -> Iterator[Value]:
        raise TypeError("a graph's value cannot be iterated over")

    def __bool__(self) -> bool:
        raise TypeError("a graph's value has no truth until the graph runs; use ops.where or ops.cond")

    def __repr__(self) -> str:
        return f"<{self.name or self.op.name}: {self.type}>"
