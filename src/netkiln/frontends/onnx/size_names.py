"""Tells which of the inputs' axes that share a name have to be equal.

ONNX says that all do. But exporters write "sequence" for a past and for a new length alike, and other engines run that.
So each axis first gets a size of its own, and those that the graph then ties together share one again, as the kernels
are faster for knowing it.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Generic, TypeAlias, TypeVar

from netkiln.base.errors import Error
from netkiln.frontends.shapes import NamedShape
from netkiln.ir import Graph, Size, Symbol, dim

Shapes: TypeAlias = Mapping[str, NamedShape]
_Member = TypeVar("_Member", bound=Hashable)


def build_with_needed_ties(build: Callable[[Shapes], Graph], shapes: Shapes, binding: Collection[object]) -> Graph:
    """The graph for inputs of `shapes`. The names in `binding` stand for one size, whatever the graph needs."""
    uses = Counter(size for shape in shapes.values() for size in shape if isinstance(size, str))
    axes = [
        (name, axis, size)
        for name, shape in shapes.items()
        for axis, size in enumerate(shape)
        if isinstance(size, str) and uses[size] > 1 and size not in binding
    ]
    if not axes:
        return build(shapes)

    def named(groups: Mapping[tuple[str, int, str], Hashable]) -> Shapes:
        """The first group of each name keeps it, and the others are numbered, as `kiln.size_name` expects."""
        renamed, names = {name: list(shape) for name, shape in shapes.items()}, dict[Hashable, str]()
        for (name, axis, size), group in groups.items():
            if group not in names:
                numbered = (f"{size}~{n}" for n in itertools.count(2) if f"{size}~{n}" not in uses)
                names[group] = next(each for each in itertools.chain([size], numbered) if each not in names.values())
            renamed[name][axis] = names[group]
        return renamed

    apart = named({each: each for each in axes})
    try:
        graph = build(apart)
    except Error:  # if the model is at fault, the next import says so in its own names
        return build(shapes)
    symbols = {(name, axis, size): _symbol(str(apart[name][axis])) for name, axis, size in axes}
    ties = _ties(graph, {symbol: _symbol(size) for (_, _, size), symbol in symbols.items()})
    tied = named({each: ties.leader(symbol) for each, symbol in symbols.items()})
    if tied == apart:
        return graph
    del graph
    return build(tied)


def _symbol(name: str) -> Symbol:
    (symbol,) = dim.symbol(name).symbols
    return symbol


class _Partition(Generic[_Member]):
    """Union-find."""

    def __init__(self) -> None:
        self._parents: dict[_Member, _Member] = {}

    def leader(self, member: _Member) -> _Member:
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def join(self, a: _Member, b: _Member) -> bool:
        """Whether they were apart."""
        a, b = self.leader(a), self.leader(b)
        self._parents[b] = a
        return a != b


def _matched_sizes(graph: Graph) -> Iterator[tuple[Size, Size]]:
    """The pairs of unknown sizes that must be equal, or must broadcast."""
    for each in graph.requirements:
        if each.matches_sizes and all(map(dim.symbols_of, each.sizes)):
            yield each.sizes
            # A decoder crops its mask to each layer's past and new length. One input cropped to another is no tie.
            sums = [(size, limit) for size in each.sizes for limit in dim.limits_of(size)]
            yield from ((size, limit) for size, limit in sums if len(dim.symbols_of(limit)) > 1)
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _matched_sizes(subgraph)


def _ties(graph: Graph, declared: Mapping[Symbol, Symbol]) -> _Partition[Symbol]:
    """Ties two symbols of one `declared` name where matched sizes differ only by having one for the other."""
    ties, pairs = _Partition[Symbol](), set(_matched_sizes(graph))
    as_declared = {symbol: name.dim for symbol, name in declared.items()}
    while True:
        matched = _Partition[Size]()
        for pair in pairs:
            matched.join(*pair)
        alike = defaultdict(list)
        for size in {size for pair in pairs for size in pair}:
            alike[matched.leader(size), dim.substitute(size, as_declared)].append(dim.symbols_of(size))
        joined = [
            ties.join(a, b)
            for group in alike.values()
            for left, right in itertools.combinations(group, 2)
            for a, b in _counterparts(left - right, right - left, declared)
        ]
        if not any(joined):
            return ties
        leaders = {symbol: ties.leader(symbol).dim for symbol in declared}
        pairs = {(dim.substitute(a, leaders), dim.substitute(b, leaders)) for a, b in pairs}


def _counterparts(
    left: Collection[Symbol], right: Collection[Symbol], declared: Mapping[Symbol, Symbol]
) -> Iterator[tuple[Symbol, Symbol]]:
    """Two sums that are equal say nothing of their terms, so each side must have just one symbol of the name."""
    for name in {declared[symbol] for symbol in left if symbol in declared}:
        a, b = ([symbol for symbol in side if declared.get(symbol) is name] for side in (left, right))
        if len(a) == len(b) == 1:
            yield a[0], b[0]
