"""A graph: the nodes between some inputs and some outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from netkiln.base.dtypes import Array
from netkiln.base.errors import UnsupportedError
from netkiln.base.lazy import cached_property
from netkiln.base.limits import MAX_NODES
from netkiln.base.state import StateInfo
from netkiln.ir import dim
from netkiln.ir.dim import Size, Symbol
from netkiln.ir.node import Node, Value
from netkiln.ir.printer import format_graph
from netkiln.ir.types import Requirement


def reachable(
    values: Iterable[Value],
    symbols: Iterable[Symbol] = (),
    binder_of: Callable[[Symbol], Node | None] = lambda symbol: symbol.binder,
    since: int = -1,
) -> list[Node]:
    """The nodes with serials above `since` that `values` and `symbols` need, in an order that can run."""
    found: set[Node] = set()
    pending = [*(value.node for value in values), *map(binder_of, symbols)]
    while pending:
        node = pending.pop()
        if node is not None and node.serial > since and node not in found:
            found.add(node)
            pending += [value.node for value in node.inputs]
            pending += map(binder_of, node.symbols)
    return sorted(found, key=lambda node: node.serial)


@dataclass(frozen=True)
class Traits:
    """What a model has beside its computation. Rewrites keep it, and the `.kiln` file carries it."""

    state: tuple[StateInfo, ...] = ()
    buffers: tuple[str, ...] = ()  # inputs that are yet to become state, each fed by NAME_updated
    sequence_input: str = ""  # with a KV cache in pages: the one that is (batch, new positions, ...)
    is_ragged: bool = False  # whether that takes several sequences end to end, in a batch of one
    context: int = 0  # the most positions of a sequence, if there is a limit
    attachments: Mapping[str, str] = field(default_factory=dict)  # texts by name, such as a tokenizer
    edges: str = ""  # what callers see in place of some tensors, as `formats.edges` writes it


class Graph:
    """A model. `inputs` come from `ops.placeholder`, and `outputs` maps names to values computed from them.

    `defaults` makes inputs optional. The other arguments serve rewrites, which must keep the size checks of
    the nodes that they drop, and which move each symbol that depends on data to a new node.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Mapping[str, Value],
        *,
        defaults: Mapping[str, Array] | None = None,
        _requirements: Iterable[Requirement] = (),
        _binders: Mapping[Symbol, Node] | None = None,
        _traits: Traits | None = None,
    ) -> None:
        self.traits = _traits or Traits()
        self.inputs, self.outputs, self.defaults = tuple(inputs), dict(outputs), dict(defaults or {})
        inherited = list(_requirements)
        self.nodes = reachable(
            [*self.inputs, *self.outputs.values()],
            {symbol for requirement in inherited for symbol in requirement.symbols},
            (lambda symbol: symbol.binder) if _binders is None else _binders.get,
        )
        if len(self.nodes) > MAX_NODES:
            raise UnsupportedError(f"the graph has {len(self.nodes):,} operations; the limit is {MAX_NODES:,}")
        distinct: dict[Size, Requirement] = {}
        for requirement in [*inherited, *(each for node in self.nodes for each in node.requirements)]:
            distinct.setdefault(requirement.margin, requirement)
        self.requirements = tuple(distinct.values())

    @cached_property
    def binders(self) -> dict[Symbol, Node]:
        return {symbol: node for node in self.nodes for symbol in node.binds}

    @cached_property
    def free_symbols(self) -> frozenset[Symbol]:
        """The symbols that get their values from the inputs' shapes or from an enclosing graph."""
        used = frozenset().union(*(each.symbols for each in self.nodes), *(r.symbols for r in self.requirements))
        return used.difference(self.binders)

    @cached_property
    def input_symbols(self) -> frozenset[Symbol]:
        return dim.symbols_of(*(size for value in self.inputs for size in value.shape))

    @cached_property
    def uses(self) -> Counter[Value]:
        return Counter([*(value for node in self.nodes for value in node.inputs), *self.outputs.values()])

    @cached_property
    def values(self) -> dict[str, Value]:
        """Every value that has a name, in the order of computation."""
        return {value.name: value for node in self.nodes for value in node.outputs if value.name}

    def with_outputs(self, outputs: Mapping[str, Value]) -> Graph:
        """Those that feed the state stay."""
        state = {each.output: self.outputs[each.output] for each in self.traits.state}
        return self._changed({**outputs, **state}, self.traits)

    def with_traits(self, traits: Traits) -> Graph:
        return self._changed(self.outputs, traits)

    def _changed(self, outputs: Mapping[str, Value], traits: Traits) -> Graph:
        return Graph(
            self.inputs,
            outputs,
            defaults=self.defaults,
            _requirements=self.requirements,
            _binders=self.binders,
            _traits=traits,
        )

    def __str__(self) -> str:
        return format_graph(self)
