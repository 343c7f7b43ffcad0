"""What planning decides: the entry function, as a list of actions.

Its state is the values of symbols, and numbered registers that hold addresses.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from netkiln.base.dtypes import Array, DType
from netkiln.base.errors import CheckKind
from netkiln.compiler.lower.weights import Panels
from netkiln.compiler.select.steps import Step
from netkiln.ir import Graph, Shape, Size, Symbol, dim
from netkiln.lang import Target


class Location(NamedTuple):
    """A register's value plus a constant."""

    register: int
    offset: int = 0


ZERO, CONTEXT, WEIGHTS = range(3)


class Assign(NamedTuple):
    """Evaluates all the sizes, then sets the symbols."""

    sizes: tuple[tuple[Symbol, Size], ...]


class Read(NamedTuple):
    """Sets a symbol from memory, saturating at the limit of sizes."""

    symbol: Symbol
    source: Location
    dtype: DType


class Write(NamedTuple):
    destination: Location
    size: Size


class Require(NamedTuple):
    margin: Size
    sizes: tuple[Size, Size]
    check: int


class Reserve(NamedTuple):
    """Makes one of the context's buffers hold the product of `factors` in bytes, and puts its address in a register."""

    register: int
    buffer: int
    factors: Shape
    check: int
    keep: Size = 0


class Copy(NamedTuple):
    destination: Location
    source: Location
    nbytes: Size
    skip: Size = 0  # bytes of the destination


@dataclass(frozen=True, eq=False)
class Call:
    """Launches a step's kernel, as `tasks` that may run at once."""

    step: Step
    tasks: Size
    operands: tuple[Location, ...]
    scratch: Location  # of all threads
    first_check: int  # the kernel's own checks count from here


class Branch(NamedTuple):
    condition: Size
    if_nonzero: list[Action]
    if_zero: list[Action]


class Repeat(NamedTuple):
    condition: Size
    body: list[Action]


Action: TypeAlias = Assign | Read | Write | Require | Reserve | Copy | Call | Branch | Repeat


class Input(NamedTuple):
    name: str
    shape: Shape
    register: int
    default: tuple[Location, tuple[int, ...]] | None


class Checks(list[tuple[str, CheckKind]]):
    """The message and the kind of each way in which a call can fail."""

    def add(self, origin: str, message: str, kind: CheckKind = CheckKind.OTHER) -> int:
        self.append((f"node {origin}: {message}" if origin else message, kind))
        return len(self) - 1


@dataclass
class Plan:
    graph: Graph
    target: Target
    buffers: int  # of the context: the inputs, the outputs, the arena, then those that grow
    inputs: list[Input] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # those among the actions, at any depth
    # Each slot of the arena is as large as the largest value that it holds.
    slots: dict[int, dict[Shape, int]] = field(default_factory=dict)  # register -> factors of a size -> its check
    weights: list[tuple[int, Array | Panels]] = field(default_factory=list)  # each with its offset
    weight_bytes: int = 0
    registers: list[str] = field(default_factory=lambda: ["0", "context", "weights"])  # their names
    checks: Checks = field(default_factory=Checks)
    in_place: set[str] = field(default_factory=set)  # the state's inputs whose outputs may share their memory
    first_late_check: int | None = None  # from here on, a failure may leave such memory overwritten

    def new_register(self, name: str) -> int:
        self.registers.append(name)
        return len(self.registers) - 1

    @property
    def arena_bytes(self) -> int | None:
        """On one thread, if the inputs' shapes are fixed."""
        if self.graph.input_symbols:
            return None
        return sum(max(dim.guess(dim.product(factors), 1) for factors in sizes) for sizes in self.slots.values())

    def __str__(self) -> str:
        lines = [f"weights: {self.weight_bytes} bytes"]
        for register, sizes in self.slots.items():
            lines.append(f"{self.registers[register]}: {dim.maximum(*map(dim.product, sizes))} bytes of the arena")
        return "\n".join([*lines, *self._lines(self.actions)])

    def _place(self, location: Location) -> str:
        return self.registers[location.register] + f"{location.offset:+}" * bool(location.offset)

    def _lines(self, actions: list[Action]) -> Iterator[str]:
        place = self._place
        for action in actions:
            match action:
                case Assign(sizes):
                    yield from (f"{symbol} = {size}" for symbol, size in sizes)
                case Read(symbol, source):
                    yield f"{symbol} = read {place(source)}"
                case Write(destination, size):
                    yield f"write {size} to {place(destination)}"
                case Require(margin):
                    yield f"require {margin} >= 0"
                case Reserve(register, _, factors):
                    yield f"reserve {dim.product(factors)} bytes for {self.registers[register]}"
                case Copy(destination, source, nbytes):
                    yield f"copy {nbytes} bytes from {place(source)} to {place(destination)}"
                case Call(step, tasks, operands, scratch):
                    yield f"call {step.kind}({', '.join(map(place, operands))})"
                    yield f"  tasks: {tasks}"
                    yield from [f"  scratch: {place(scratch)}"] if scratch.register != ZERO else []
                case Branch(condition, if_nonzero, if_zero):
                    for head, body in ((f"if {condition}:", if_nonzero), ("else:", if_zero)):
                        yield head
                        yield from ("  " + line for line in self._lines(body))
                case Repeat(condition, body):
                    yield f"while {condition}:"
                    yield from ("  " + line for line in self._lines(body))
