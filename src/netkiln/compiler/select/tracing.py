"""Turns the values that fusion did not store into formulas."""

from collections.abc import Sequence

import numpy as np

from netkiln.base.dtypes import INT64, Array, DType
from netkiln.compiler.fuse.views import VIEWS, Position, behind_view, broadcast_position, flatten
from netkiln.ir import Node, Size, Value, dim
from netkiln.kernels.core import formula as terms
from netkiln.kernels.core.formula import Formula, Guards, index
from netkiln.ops.core import SIZES, as_array
from netkiln.ops.elementwise import Elementwise, multiply
from netkiln.ops.indexing import GATHER, IOTA
from netkiln.ops.movement import PAD

_MOST_STEPS = 6  # of arithmetic between a range and the indices made of it


class Operands:
    """The memory that one kernel uses, and the nodes that it computes."""

    def __init__(self, stored: set[Value]) -> None:
        self.stored = stored
        self.addresses: list[tuple[Value, int]] = []  # each with an offset in elements
        self.checks: list[Node] = []
        self.nodes: dict[Node, None] = {}

    def place(self, value: Value, offset: Size) -> tuple[int, Size]:
        """An operand, and the offset from it. The constant part moves out of the kernel, so more are equal."""
        start = dim.terms_of(offset).get((), 0)
        if (value, start) not in self.addresses:
            self.addresses.append((value, start))
        return self.addresses.index((value, start)), offset - start

    def load(self, value: Value, position: Position, guards: Guards = ()) -> terms.Load:
        return terms.Load(*self.place(value, flatten(position, value.shape)), value.dtype, guards)


def undecided(guards: Sequence[Size]) -> Guards:
    return tuple(guard for guard in guards if not dim.is_nonnegative(guard))


class Tracer:
    """Writes one formula. Its methods give positions of terms."""

    def __init__(self, operands: Operands, given: Value | None = None) -> None:
        self._operands, self._given = operands, given
        self._terms: dict[terms.Term, int] = {}
        self._read: dict[tuple[Value, Position, Guards], int] = {}

    def formula(self, result: int | None = None) -> Formula:
        assert result in (None, len(self._terms) - 1)
        return Formula(tuple(self._terms))

    def as_last(self, term: int, dtype: DType) -> int:
        """A gather's result may be a term that its indices had already used."""
        return term if term == len(self._terms) - 1 else self.add(terms.Apply("cast", (term,), dtype))

    def add(self, term: terms.Term) -> int:
        return self._terms.setdefault(term, len(self._terms))

    def literal(self, number: Array) -> int:
        return self.add(terms.Literal(int(number.reshape(1).view(f"u{number.dtype.itemsize}")[0]), number.dtype))

    def store(self, value: Value, position: Position, term: int, combine: str = "replace") -> Formula:
        operand, offset = self._operands.place(value, flatten(position, value.shape))
        return self.formula(self.add(terms.Store(operand, offset, term, combine)))

    def read(self, value: Value, position: Position, guards: Guards = ()) -> int:
        key = value, position, guards
        if key not in self._read:
            array = as_array(value)
            if value is self._given:
                self._read[key] = self.add(terms.Given())
            elif array is not None and array.size == 1:
                self._read[key] = self.literal(array)
            elif value in self._operands.stored:
                self._read[key] = self.add(self._operands.load(value, position, guards))
            else:
                self._read[key] = self.compute(value, position, guards)
        return self._read[key]

    def compute(self, value: Value, position: Position, guards: Guards = ()) -> int:
        node = value.node
        if value is self._given:
            return self.add(terms.Given())
        self._operands.nodes[node] = None
        if node.op in VIEWS:
            return self.read(node.inputs[0], behind_view(node, position), guards)
        if node.op is IOTA:
            return self.add(terms.SizeOf(position[0]))
        if node.op is SIZES:
            return self._pick(node.attrs["entries"], flatten(position, value.shape), value.dtype)
        if node.op is PAD:
            return self._pad(node, position, guards)
        if node.op is GATHER:
            source = self.indexed(node, node.inputs[0], node.inputs[1:], value, position, guards)
            return self.read(node.inputs[0], source, guards)
        arguments = [self.read(x, broadcast_position(position, value.shape, x.shape), guards) for x in node.inputs]
        return self.add(terms.Apply(node.op.name, tuple(arguments), value.dtype))

    def indexed(
        self, node: Node, x: Value, indices: Sequence[Value], part: Value, position: Position, guards: Guards = ()
    ) -> Position:
        """Where in `x` the element of `part`, a gather's result or a scatter's updates, belongs."""
        axis = node.attrs.get("axis", 0)
        end = part.rank - (x.rank - axis - len(indices))
        selected: list[Size] = []
        for each, extent in zip(indices, x.shape[axis:], strict=False):
            term = self.read(each, broadcast_position(position[axis:end], part.shape[axis:end], each.shape), guards)
            known = list(self._terms)[term]
            if isinstance(known, terms.SizeOf) and not undecided([known.size, extent - 1 - known.size]):
                selected.append(known.size)
                continue
            selected.append(self.look_up(node, term, extent, guards, each))
        return (*position[:axis], *selected, *position[end:])

    def look_up(self, node: Node, term: int, extent: Size, guards: Guards = (), indices: Value | None = None) -> Size:
        """The term's value as an index, or else `node` fails. It is one of `indices`."""
        check = len(self._operands.checks)
        self._operands.checks.append(node)
        found, known = index(f"found{check}", extent), None if indices is None else as_array(indices)
        is_safe = known is not None and known.size and 0 <= known.min() <= known.max() < dim.bounds(extent)[0]
        has_runs = indices is not None and _has_runs(indices)
        self.add(terms.Lookup(found, term, None if is_safe else check, guards, has_runs))
        return found.dim

    def or_else(self, guards: Guards, inside: int, outside: int, dtype: DType) -> int:
        return self.add(terms.Apply("where", (self.add(terms.Holds(guards)), inside, outside), dtype))

    def _pad(self, node: Node, position: Position, guards: Guards) -> int:
        (x, fill), pads = node.inputs, node.attrs["pads"]
        source = tuple(at - before for at, (before, _) in zip(position, pads, strict=True))
        inside = padding_guards(source, x.shape, pads)
        element = self.read(x, source, guards + inside)
        return self.or_else(inside, element, self.read(fill, ()), x.dtype) if inside else element

    def _pick(self, entries: Sequence[Size], at: Size, dtype: DType) -> int:
        if isinstance(at, int):
            entries, at = [entries[at if 0 <= at < len(entries) else 0]], 0
        result = self.add(terms.SizeOf(entries[0]))
        for number, entry in enumerate(entries[1:], 1):
            result = self.or_else((at - number,), self.add(terms.SizeOf(entry)), result, INT64)
        return result if dtype == np.int64 else self.add(terms.Apply("cast", (result,), dtype))


def _has_runs(indices: Value) -> bool:
    """Whether most follow the one before them, as those of a mirrored or wrapped padding do."""
    if indices.rank != 1 or (known := as_array(indices)) is None:
        return indices.rank == 1 and _counts_up(indices, _MOST_STEPS)
    return bool(2 * np.count_nonzero(np.diff(known) == 1) > known.size)


def _counts_up(value: Value, steps: int) -> bool:
    is_step = steps > 0 and isinstance(value.op, Elementwise) and value.dtype == INT64 and value.op is not multiply
    return value.op is IOTA or (is_step and any(_counts_up(each, steps - 1) for each in value.node.inputs))


def padding_guards(position: Position, shape: Sequence[Size], pads: Sequence[tuple[Size, Size]]) -> Guards:
    """When `position`, which may lie in the padding, is inside the tensor."""
    guards = []
    for at, size, (before, after) in zip(position, shape, pads, strict=True):
        guards += [at] if before != 0 else []
        guards += [size - 1 - at] if after != 0 else []
    return undecided(guards)
