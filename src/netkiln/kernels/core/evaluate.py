"""Emits a formula for one element, or for a vector of neighbours."""

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from netkiln.base.dtypes import BOOL, INT32, INT64, UINT64, DType
from netkiln.formats.abi import ALIGNMENT
from netkiln.ir import Size, Symbol, dim
from netkiln.kernels.core import formula as terms
from netkiln.kernels.core.arithmetic import ARITHMETIC, bitcast
from netkiln.kernels.core.formula import Formula, Guards, Index, is_short_stride, lane_slope
from netkiln.kernels.core.launch import Launch
from netkiln.lang import Expr, Kernel, Pointer, greater_of, lesser_of, select
from netkiln.lang.casts import cast


@dataclass(frozen=True)
class Lanes:
    """`count` neighbours along an index, from its current value, which is a multiple of `count`."""

    along: Index | None = None
    count: int = 1
    mask: Expr | None = None  # the lanes that exist, in the last vector of an axis
    filled: int | None = None  # how many those are, if that is known


SCALAR = Lanes()


def first_lanes(k: Kernel, count: Expr, lanes: int) -> Expr:
    """The mask of the lanes before `count`."""
    return k.lane_numbers(lanes, INT32) < lesser_of(greater_of(count, 0), lanes).to(INT32)


def all_hold(k: Kernel, guards: Guards) -> Expr:
    return reduce(operator.and_, [k.size(guard) >= 0 for guard in guards], k.constant(True, BOOL))


def evaluate(k: Kernel, launch: Launch, formula: Formula, lanes: Lanes = SCALAR, given: Expr | None = None) -> Expr:
    """The indices have their values in `k.symbols`."""
    return _Evaluation(k, launch, lanes, given).run(formula.terms)[-1].splat(lanes.count)


def evaluate_factors(k: Kernel, launch: Launch, formula: Formula, lanes: Lanes) -> tuple[Expr, Expr] | None:
    """The two factors of a formula that ends in a product, so that a sum can fuse the multiplication."""
    last = formula.terms[-1]
    if not isinstance(last, terms.Apply) or last.op != "multiply":
        return None
    values = _Evaluation(k, launch, lanes, None).run(formula.terms[:-1])
    return values[last.arguments[0]], values[last.arguments[1]]


def prefetch(k: Kernel, launch: Launch, formula: Formula, lanes: Lanes, ahead: Size, given: DType) -> None:
    """Asks for the memory that lies `ahead` elements past each of the formula's contiguous accesses."""
    if lanes.along is None or any(isinstance(term, terms.Lookup) for term in formula.terms):
        return
    for term in formula.terms:
        if isinstance(term, terms.Load | terms.Store) and lane_slope(term.offset, lanes.along, lanes.count) == 1:
            typed = term if isinstance(term, terms.Load) else formula.terms[term.value]
            dtype = typed.dtype if isinstance(typed, terms.Load | terms.Apply) else given
            first = launch.operand(term.operand, dtype) + k.size(term.offset + ahead)
            for start in range(0, lanes.count, ALIGNMENT // dtype.itemsize):
                (first + start).prefetch()


class _Evaluation:
    """What does not differ between lanes stays scalar."""

    def __init__(self, k: Kernel, launch: Launch, lanes: Lanes, given: Expr | None) -> None:
        self.k, self.launch, self.lanes, self.given = k, launch, lanes, given
        self.values: list[Expr] = []
        self.vector_lookups: set[Symbol] = set()
        self.runs: dict[Index, Expr] = {}  # whether a lookup's lanes are neighbours in order

    def run(self, formula: tuple[terms.Term, ...]) -> list[Expr]:
        for term in formula:
            self.values.append(self.emit(term))
        return self.values

    def emit(self, term: terms.Term) -> Expr:
        match term:
            case terms.Load():
                return self.load(term)
            case terms.Store():
                return self.store(term)
            case terms.Lookup():
                return self.look_up(term)
            case terms.Literal(bits, dtype):
                return bitcast(self.k.constant(bits, np.dtype(f"u{dtype.itemsize}")), dtype)
            case terms.SizeOf(size):
                return self.in_each_lane(size)
            case terms.Holds(guards):
                return self.holds(guards)
            case terms.Apply("cast", (x,), dtype):
                return cast(self.values[x], dtype)
            case terms.Apply("bitcast", (x,), dtype):
                return bitcast(self.values[x], dtype)
            case terms.Apply(op, arguments):
                return ARITHMETIC[op](*(self.values[position] for position in arguments))
            case terms.Given():
                assert self.given is not None
                return self.given

    def slope(self, size: Size) -> Size | None:
        if self.lanes.along is None or self.lanes.count == 1:
            return 0
        if not self.vector_lookups.isdisjoint(dim.symbols_of(size)):
            return None
        return lane_slope(size, self.lanes.along, self.lanes.count)

    def in_each_lane(self, size: Size) -> Expr:
        k, along, slope = self.k, self.lanes.along, self.slope(size)
        if slope is not None or along is None:
            return k.size(size) if slope == 0 else k.size(size) + self.steps(slope)
        start = k.symbols[along]
        k.symbols[along] = start + k.lane_numbers(self.lanes.count)
        result = k.size(size)
        k.symbols[along] = start
        return result

    def steps(self, slope: Size | None) -> Expr:
        assert slope is not None
        return self.k.lane_numbers(self.lanes.count) * self.k.size(slope)

    def holds(self, guards: Guards) -> Expr:
        result = self.k.constant(True, BOOL)
        for guard in guards:
            slope, count = self.slope(guard), self.lanes.count
            if slope == -1:  # the narrow comparison is the faster
                result &= first_lanes(self.k, self.k.size(guard) + 1, count)
            elif slope == 1:
                result &= ~first_lanes(self.k, -self.k.size(guard), count)
            else:
                result &= self.in_each_lane(guard) >= 0
        return result

    def active(self, guards: Guards) -> Expr | None:
        """The lanes that exist and pass the guards, as a scalar if they agree. None stands for all."""
        if not guards:
            return self.lanes.mask
        return self.holds(guards) if self.lanes.mask is None else self.holds(guards) & self.lanes.mask

    def load(self, term: terms.Load) -> Expr:
        k, count = self.k, self.lanes.count
        base, slope = self.launch.operand(term.operand, term.dtype), self.slope(term.offset)
        active = self.active(term.guards)
        mask = None if active is None else active.splat(count)
        if slope is None:
            return self.gather(base, term.offset, mask)
        first, is_given = base + k.size(term.offset), self.launch.is_given(term.operand)
        if slope == 0:
            wanted = active.fold_lanes(operator.or_) if active is not None and term.guards else None
            return self.unless_idle(first, wanted).load(unchanging=is_given)
        if slope == 1:
            if active is not None and active.lanes > 1:
                return first.load(count, mask)
            return self.unless_idle(first, active).load(count, unchanging=is_given)
        if isinstance(slope, int) and is_short_stride(slope) and (mask is None or term.dtype.itemsize >= 4):
            return first.load_strided(slope, count, mask)
        if dim.bounds(slope) != (0, 1):
            return first.gather(self.steps(slope), mask)
        # Whether this axis is broadcast is known only at run time.
        contiguous, repeated = k.branch(k.size(slope).equals(1))
        result = k.variable(self.zeros().to(term.dtype).load(count))
        with contiguous:
            result.value = first.load(count, mask)
        with repeated:
            result.value = self.unless_idle(first, None if mask is None else mask.fold_lanes(operator.or_)).load()
        return result.value

    def gather(self, base: Pointer, offset: Size, mask: Expr | None) -> Expr:
        k, count, symbols = self.k, self.lanes.count, dim.symbols_of(offset)
        found = next((each for each in self.runs if symbols & self.vector_lookups == {each}), None)
        parts = dim.linear_in(offset, found) if found and mask is None and self.lanes.along not in symbols else None
        if not found or not parts or parts[1] != 1:
            return base.gather(self.in_each_lane(offset), mask)
        result, (run, scattered) = k.variable(self.zeros().to(base.dtype).load(count)), k.branch(self.runs[found])
        with run:
            result.value = (base + (k.size(parts[0]) + k.symbols[found].lane(0))).load(count)
        with scattered:
            result.value = base.gather(self.in_each_lane(offset))
        return result.value

    def zeros(self) -> Pointer:
        return self.k.global_pointer(self.k.module.table(np.zeros(self.lanes.count, INT64)))

    def unless_idle(self, pointer: Pointer, wanted: Expr | None) -> Pointer:
        return pointer if wanted is None else pointer.only_if(wanted, self.zeros())

    def store(self, term: terms.Store) -> Expr:
        value, mask = self.values[term.value].splat(self.lanes.count), self.lanes.mask
        base, slope = self.launch.operand(term.operand, value.dtype), self.slope(term.offset)
        if slope is None:
            assert term.combine == "replace"
            base.scatter(self.in_each_lane(term.offset), value, mask)
            return value
        first = base + self.k.size(term.offset)
        if slope == 1 or value.lanes == 1:
            if term.combine != "replace":
                value = ARITHMETIC[term.combine](first.load(value.lanes, mask), value)
            first.store_first(value, self.lanes.filled) if self.lanes.filled else first.store(value, mask)
        else:
            assert term.combine == "replace"
            first.scatter(self.steps(slope), value, mask)
        return value

    def look_up(self, term: terms.Lookup) -> Expr:
        given = self.values[term.value]
        position = self.k.symbols[term.index] = given if term.check is None else self.checked(term, term.check, given)
        if position.lanes > 1:
            self.vector_lookups.add(term.index)
            if term.has_runs:
                is_run = position.equals(position.lane(0) + self.k.lane_numbers(position.lanes))
                self.runs[term.index] = is_run.fold_lanes(operator.and_)
        return position

    def checked(self, term: terms.Lookup, check: int, given: Expr) -> Expr:
        k, extent = self.k, self.k.size(term.index.extent)
        result = k.variable(given)
        with k.when(((given | (extent - 1 - given)) < 0).fold_lanes(operator.or_)):
            position = select(given < 0, given + extent, given)
            outside = position.to(UINT64) >= extent.to(UINT64)
            active = self.active(term.guards)
            wrong = outside if active is None else outside & active
            with k.when(wrong.fold_lanes(operator.or_), likely=False):
                culprit = select(wrong, given, -(2**63)).fold_lanes(greater_of)
                self.launch.fail(check, culprit, extent)
            result.value = select(outside, 0, position)
        return result.value
