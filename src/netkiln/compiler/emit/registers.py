"""The entry function's state: an array of int64, with the plan's addresses and then the values of sizes."""

from collections.abc import Iterable

from netkiln.compiler.plan.program import Plan
from netkiln.ir import Dim, Size, Symbol, dim
from netkiln.kernels.core.launch import THREADS


class Registers:
    def __init__(self, plan: Plan) -> None:
        self.count = len(plan.registers)
        self.next_poll, self.arena_bytes = self.new(), self.new()
        self.symbols: dict[Symbol, int] = {}
        self.shared: dict[dim.Call, tuple[int, int]] = {}  # the value, and whether it overflowed
        self._early = dim.symbols_of(THREADS.dim, *(size for each in plan.inputs for size in each.shape))
        for symbol in sorted(self._early, key=lambda symbol: symbol.serial):
            self.of(symbol)

    def new(self) -> int:
        self.count += 1
        return self.count - 1

    def of(self, symbol: Symbol) -> int:
        if symbol not in self.symbols:
            self.symbols[symbol] = self.new()
        return self.symbols[symbol]

    def share_nested_sizes(self, plan: Plan, more: Iterable[Size]) -> None:
        """Gives registers to the nested sizes that follow from the inputs' shapes, so that each is computed once."""
        calls: set[dim.Call] = set()
        pending: list[object] = [*more, plan.actions, *map(list, plan.slots.values())]
        pending += [value.shape for value in plan.graph.outputs.values()]
        while pending:
            thing = pending.pop()
            if isinstance(thing, Dim):
                found = {atom for monomial in thing.terms for atom in monomial if isinstance(atom, dim.Call)} - calls
                calls |= found
                pending += [call.arguments for call in found]
            elif isinstance(thing, list | tuple):  # such as an action. A call's sizes are among `more`
                pending += thing
        for call in sorted(calls, key=lambda call: (call.depth, call.serial)):
            if call.depth > 1 and call.symbols <= self._early:
                self.shared[call] = self.new(), self.new()
