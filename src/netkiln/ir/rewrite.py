"""Rebuilding a graph node by node."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

from netkiln.ir.dim import Symbol
from netkiln.ir.graph import Graph, reachable
from netkiln.ir.node import Node, Value, next_serial, originating_from

Replacement: TypeAlias = Value | Sequence[Value] | None
Rule: TypeAlias = Callable[[Node, "Rewriter"], Replacement]


def rewrite(graph: Graph, *rules: Rule, fixing: Mapping[Value, Value] | None = None) -> Graph:
    """Offers each node, its inputs already rewritten, to the rules in turn. The first that answers replaces it.

    The nodes that a rule makes are offered too, and so are those of subgraphs. A replacement has the type of
    what it replaces, and takes its name. `fixing` replaces some of the graph's inputs by constants.
    """
    return Rewriter(graph, rules).run(fixing or {})


class Rewriter:
    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self._graph, self._rules = graph, rules
        self._new: dict[Value, Value] = {}
        self._replaced: dict[Node, Sequence[Value]] = {}
        self._uses: Counter[Value] = Counter()
        self._binders: dict[Symbol, Node] = {}
        self._requirements = list(graph.requirements)
        self.seen: dict[Hashable, Node] = {}  # for a rule's own use, within this graph

    def uses(self, value: Value) -> int:
        return self._uses[value]

    def is_shared(self, value: Value) -> bool:
        """Whether something besides the node on offer uses `value`."""
        return self._uses[value] > 1

    def results(self, node: Node) -> Sequence[Value]:
        """What stands for the outputs of a node that was offered earlier."""
        return self._replaced.get(node, node.outputs)

    def run(self, fixing: Mapping[Value, Value]) -> Graph:
        graph = self._graph
        self._new.update((value, constant.node.copy(()).output) for value, constant in fixing.items())
        self._visit([node for node in graph.nodes if fixing.keys().isdisjoint(node.outputs)], graph.uses)
        return Graph(
            [self._new[value] for value in graph.inputs if value not in fixing],
            {name: self._new[value] for name, value in graph.outputs.items()},
            defaults=graph.defaults,
            _requirements=self._requirements,
            _binders=self._binders,
            _traits=graph.traits,
        )

    def _visit(self, nodes: Iterable[Node], uses: Counter[Value]) -> None:
        for old in nodes:
            inputs = [self._new.get(value, value) for value in old.inputs]
            if old.subgraphs:
                node = old.copy(inputs, subgraphs=tuple(rewrite(each, *self._rules) for each in old.subgraphs))
            else:
                node = old.copy(inputs)
            self._binders.update(dict.fromkeys(node.binds, node))
            for before, after in zip(old.outputs, node.outputs, strict=True):
                self._uses[after] = uses[before]
            for before, after in zip(old.outputs, self._replace(node), strict=True):
                assert after.type == before.type, f"a rule changed {before} into {after}"
                self._new[before] = after
                if after.node is not node:
                    # An input that stands in for the node loses the node's own use of it.
                    self._uses[after] += uses[before] - (after in inputs)

    def _replace(self, node: Node) -> Sequence[Value]:
        start = next_serial()
        with originating_from(node.origin):
            found = next((found for rule in self._rules if (found := rule(node, self)) is not None), None)
        if found is None:
            return node.outputs
        values = [found] if isinstance(found, Value) else list(found)
        made = reachable(values, since=start)
        self._requirements += [requirement for each in made for requirement in each.requirements]
        self._visit(made, Counter(value for each in made for value in each.inputs))
        values = [self._new[value] if value.node.serial > start else value for value in values]
        for before, after in zip(node.outputs, values, strict=True):
            if after.node.serial > start and before.name:
                after.name = before.name
        self._replaced[node] = values
        return values
