"""What the entry function does, as a list of actions.

Its state is an array of int64 registers, which hold the symbols' values and the buffers' addresses.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from netkiln.base.dtypes import DType
from netkiln.ir import Dim, Shape, Size, Symbol, dim
from netkiln.lang import Function


class Location(NamedTuple):
    """A register's value plus a constant."""

    register: int
    offset: int = 0


ZERO, CONTEXT, WEIGHTS, NEXT_POLL, FIXED_REGISTERS = range(5)


@dataclass(frozen=True)
class Assign:
    """Evaluates all the sizes, then sets the registers."""

    sizes: tuple[tuple[int, Size], ...]


@dataclass(frozen=True)
class Read:
    """Sets a register from memory, saturating at the limit of sizes."""

    register: int
    source: Location
    dtype: DType


@dataclass(frozen=True)
class Write:
    destination: Location
    size: Size


@dataclass(frozen=True)
class Require:
    margin: Size
    sizes: tuple[Size, Size]
    check: int


@dataclass(frozen=True)
class Reserve:
    """Makes one of the context's buffers hold the product of `factors` in bytes, and puts its address in a register."""

    register: int
    buffer: int
    factors: Shape
    check: int
    keep: Size = 0


@dataclass(frozen=True)
class Copy:
    destination: Location
    source: Location
    nbytes: Size
    skip: Size = 0  # bytes of the destination


@dataclass(frozen=True)
class Run:
    """Launches the calls from `first` up to `stop`."""

    first: int
    stop: int


@dataclass(frozen=True)
class Branch:
    condition: Size
    if_nonzero: list[Action]
    if_zero: list[Action]


@dataclass(frozen=True)
class Repeat:
    condition: Size
    body: list[Action]


Action: TypeAlias = Assign | Read | Write | Require | Reserve | Copy | Run | Branch | Repeat


@dataclass(frozen=True)
class Call:
    function: Function
    flops: Location
    arguments: tuple[Location, ...]


@dataclass(frozen=True)
class Input:
    name: str
    shape: Shape
    register: int
    default: tuple[Location, tuple[int, ...]] | None


@dataclass
class Program:
    inputs: list[Input] = field(default_factory=list)
    output_shapes: list[Shape] = field(default_factory=list)
    # The arena is the first buffer after the outputs. Each slot in it is as large as the largest that it must hold.
    slots: dict[int, dict[Shape, int]] = field(default_factory=dict)  # register -> factors of a size -> its check
    actions: list[Action] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    symbols: dict[Symbol, int] = field(default_factory=dict)
    shared: dict[dim.Call, tuple[int, int]] = field(default_factory=dict)  # registers: the value, and if it overflowed
    registers: int = FIXED_REGISTERS
    buffers: int = 0

    def new_register(self) -> int:
        self.registers += 1
        return self.registers - 1

    def register_of(self, symbol: Symbol) -> int:
        if symbol not in self.symbols:
            self.symbols[symbol] = self.new_register()
        return self.symbols[symbol]

    def share_nested_sizes(self, early: frozenset[Symbol]) -> None:
        """Gives registers to the nested sizes that follow from `early` alone, so that each is computed once."""
        calls: set[dim.Call] = set()
        pending: list[object] = [self.actions, self.output_shapes, *map(list, self.slots.values())]
        while pending:
            thing = pending.pop()
            if isinstance(thing, Dim):
                found = {atom for monomial in thing.terms for atom in monomial if isinstance(atom, dim.Call)} - calls
                calls |= found
                pending += [call.arguments for call in found]
            elif isinstance(thing, list | tuple):
                pending += thing
            elif isinstance(thing, Action):
                pending += vars(thing).values()
        for call in sorted(calls, key=lambda call: (call.depth, call.serial)):
            if call.depth > 1 and call.symbols <= early:
                self.shared[call] = self.new_register(), self.new_register()

    def add_check(self, origin: str, message: str) -> int:
        self.messages.append(f"node {origin}: {message}" if origin else message)
        return len(self.messages) - 1
