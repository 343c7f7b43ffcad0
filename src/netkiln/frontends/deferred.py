"""What a front end does when a model's structure depends on something that only a run provides."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import UnsupportedError
from netkiln.ir import Graph, Node, Size, Symbol, Value, dim
from netkiln.ops.core import PLACEHOLDER, as_array
from netkiln.ops.dynamic import CHECKED, RANDOM_STATE, READ_SIZES, read_sizes
from netkiln.ops.elementwise import Elementwise
from netkiln.ops.indexing import GATHER
from netkiln.ops.movement import BROADCAST, CLAMPED_SLICE, CONCAT, PAD, RESHAPE, SLICE, TRANSPOSE
from netkiln.ops.reference import evaluate

MAX_PARAMETER_SIZE = 1024
_PASSING_ON = (BROADCAST, CHECKED, CLAMPED_SLICE, CONCAT, GATHER, PAD, READ_SIZES, RESHAPE, SLICE, TRANSPOSE)


class Undecided(UnsupportedError):
    """The graph can be built once the `values` of some inputs and the `shapes` of some inputs are given."""

    def __init__(self, message: str, values: frozenset[str] = frozenset(), shapes: frozenset[str] = frozenset()):
        super().__init__(message)
        self.values, self.shapes = values, shapes


class NotKnown(Exception):
    """An operator's rank, axes or the like depend on these. The importer turns it into `Undecided`."""

    def __init__(self, role: str, *causes: Value | Size) -> None:
        super().__init__(role)
        self.role, self.causes = role, causes
        self.subject = ""  # the node that needed to know

    def as_error(self, inputs: Sequence[Value]) -> UnsupportedError:
        """`Undecided` if some of the model's `inputs` would settle the matter, and a plain refusal otherwise."""
        nodes, symbols = _sources(self.causes)
        needed = [value for value in inputs if value.node in nodes]
        problem = f"{self.subject}: {self.role} must be known at compile time, but"
        if not _only_parameters(nodes, needed):
            names = "".join(f" of input '{value.name}'" for value in needed[:1])
            return UnsupportedError(f"{problem} that takes computing with the data{names}")
        shaped: list[Value] = []
        for value in inputs:
            own = dim.symbols_of(*value.shape)
            if own & symbols or (own and value in needed):
                shaped.append(value)
                symbols -= own
        # An input of symbolic size must first prove to be small.
        fixed = [value for value in needed if value.type.is_static]
        wanted = [f"the values of input '{value.name}'" for value in fixed]
        wanted += [f"the shape of input '{value.name}'" for value in shaped]
        if not wanted:
            return UnsupportedError(f"{problem} only a run can tell")
        return Undecided(f"{problem} that takes {' and '.join(wanted)}", _names(fixed), _names(shaped))


def _names(values: Iterable[Value]) -> frozenset[str]:
    return frozenset(str(value.name) for value in values)


def _sources(causes: Iterable[Value | Size]) -> tuple[set[Node], set[Symbol]]:
    """The nodes and the symbolic sizes that `causes` are computed from."""
    pending: list[Node | Size] = [cause.node if isinstance(cause, Value) else cause for cause in causes]
    nodes: set[Node] = set()
    symbols: set[Symbol] = set()
    while pending:
        cause = pending.pop()
        if not isinstance(cause, Node):
            new = dim.symbols_of(cause) - symbols
            symbols |= new
            pending += [symbol.binder for symbol in new if symbol.binder]
        elif cause not in nodes:
            nodes.add(cause)
            pending += [value.node for value in cause.inputs]
            pending += [symbol.dim for symbol in cause.symbols]
    return nodes, symbols


def _only_parameters(nodes: set[Node], inputs: Sequence[Value]) -> bool:
    """Whether `inputs` are small and reach their use nearly as they are. Fixing data would compile at every run."""
    if sum(node.op in (PLACEHOLDER, RANDOM_STATE) for node in nodes) > len(inputs):
        return False  # a loop's own variable, or chance
    if any(dim.bounds(value.size)[0] > MAX_PARAMETER_SIZE for value in inputs):
        return False
    from_inputs = {value.node for value in inputs}
    for node in sorted(nodes, key=lambda node: node.serial):
        if any(value.node in from_inputs for value in node.inputs):
            if not isinstance(node.op, Elementwise) and node.op not in _PASSING_ON:
                return False
            from_inputs.add(node)
    return True


def known_array(value: Value, role: str) -> Array:
    """The contents of `value`, which the graph's structure depends on. `role` says how, such as "the axes"."""
    if (array := as_array(value)) is not None:
        return array
    if value.size == 0 and value.type.is_static:
        return np.empty(cast("tuple[int, ...]", value.shape), value.dtype)
    nodes, symbols = _sources([value])
    if any(node.op in (PLACEHOLDER, RANDOM_STATE) for node in nodes) or any(not each.binder for each in symbols):
        raise NotKnown(role, value)
    return evaluate(Graph([], {role: value}), {})[role]  # constant, but too large to have been folded


def known_ints(value: Value, role: str) -> list[int]:
    return [int(entry) for entry in known_array(value, role).flat]


def known_size(size: Size, role: str) -> int:
    if not isinstance(size, int):
        raise NotKnown(role, size)
    return size


def sizes_in(value: Value, role: str, signed: bool = False) -> tuple[Size, ...]:
    """The elements of `value` as sizes. A run may decide what they are, but not how many."""
    count = known_size(value.size, f"the length of {role}")
    if count > MAX_PARAMETER_SIZE:
        raise UnsupportedError(f"{role} has {count:,} entries; the limit is {MAX_PARAMETER_SIZE:,}")
    return read_sizes(value, signed) if count else ()
