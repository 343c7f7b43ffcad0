"""Symbolic sizes: integer polynomials over symbols, floor divisions, minima and maxima.

Arithmetic keeps a canonical form and yields a plain `int` whenever the result is known, so `==` compares
structure: equal `Size`s are always equal, and unequal ones may still be equal for some inputs.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from netkiln.base.errors import UnsupportedError
from netkiln.base.lazy import cached_property
from netkiln.base.limits import MAX_SIZE

Monomial: TypeAlias = "tuple[Atom, ...]"
Function: TypeAlias = Literal["floordiv", "min", "max", "broadcast"]

_MAX_DEPTH = 100
_serials = itertools.count()
_interned: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_interning = threading.RLock()
os.register_at_fork(before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release)


class Atom:
    """A factor of a monomial. Equal atoms are one object."""

    def __init__(self, low: float, high: float, depth: int) -> None:
        self.low, self.high, self.depth = low, high, depth
        self.serial = next(_serials)

    @property
    def dim(self) -> Dim:
        return Dim({(self,): 1})

    @property
    def symbols(self) -> frozenset[Symbol]:
        raise NotImplementedError


class Symbol(Atom):
    """An unknown integer from `low` to `last`."""

    def __init__(self, name: str, low: float = 0, last: float | Dim = MAX_SIZE) -> None:
        super().__init__(low, last.high if isinstance(last, Dim) else last, 0)
        self.name, self.last = name, last
        self.binder: Any = None  # the node that first gave it a value, if it depends on data

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset((self,))

    def __repr__(self) -> str:
        return self.name


class Call(Atom):
    """A function of sizes that no polynomial expresses."""

    def __init__(self, function: Function, arguments: tuple[Size, ...]) -> None:
        depth = 1 + max(atom.depth for size in arguments for monomial in terms_of(size) for atom in monomial)
        if depth > _MAX_DEPTH:
            raise UnsupportedError(f"a symbolic size nests more than {_MAX_DEPTH} deep; give fixed shapes")
        super().__init__(*_call_bounds(function, [bounds(size) for size in arguments]), depth)
        self.function, self.arguments = function, arguments
        self._symbols = symbols_of(*arguments)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return self._symbols

    def __repr__(self) -> str:
        if self.depth > 5:  # shared parts would make the text grow exponentially
            return f"size{self.serial}"
        if self.function == "floordiv":
            return "({} // {})".format(*(f"({size})" if " " in str(size) else size for size in self.arguments))
        return f"{self.function}({', '.join(map(str, self.arguments))})"


class Dim:
    """A size that is not known at compile time. Make one with `symbol`."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for monomial in self.terms for atom in monomial))

    @cached_property
    def _bounds(self) -> tuple[float, float]:
        low: float = 0
        high: float = 0
        for monomial, coefficient in self.terms.items():
            ends: list[float] = [coefficient]
            for atom in monomial:
                ends = [x * y if x and y else 0 for x in (min(ends), max(ends)) for y in (atom.low, atom.high)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    @property
    def high(self) -> float:
        return self._bounds[1]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is not known at compile time")

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Dim):
            return NotImplemented
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return _polynomial(terms)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Dim):
            return NotImplemented
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for (left, x), (right, y) in itertools.product(self.terms.items(), terms_of(other).items()):
            monomial = tuple(sorted(left + right, key=_serial)) if left and right else left or right
            terms[monomial] = terms.get(monomial, 0) + x * y
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)

    def __repr__(self) -> str:
        text = ""
        for monomial in sorted(self.terms, key=lambda monomial: (not monomial, self.terms[monomial] < 0)):
            coefficient = self.terms[monomial]
            factors = [abs(coefficient)] if abs(coefficient) != 1 or not monomial else []
            text += (" - " if coefficient < 0 else " + ") + "*".join(map(str, [*factors, *monomial]))
        return text[3:] if text[1] == "+" else "-" + text[3:]


Size: TypeAlias = int | Dim


def symbol(name: str) -> Dim:
    """The size called `name`. One name is one size, in every graph."""
    return _intern(name, lambda: Symbol(name)).dim


def fresh_symbol(prefix: str, low: float = 0, last: float | Dim = MAX_SIZE) -> Symbol:
    return Symbol(f"{prefix}{next(_serials)}", low, last)


def as_symbol(size: Size) -> Symbol | None:
    atom = _only_atom(size)
    return atom if isinstance(atom, Symbol) else None


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Dim) else {(): size} if size else {}


def symbols_of(*sizes: Size) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Dim)))


def bounds(size: Size) -> tuple[float, float]:
    return size._bounds if isinstance(size, Dim) else (size, size)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def minimum(*sizes: Size) -> Size:
    return _extreme("min", sizes)


def maximum(*sizes: Size) -> Size:
    return _extreme("max", sizes)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def at_least(a: Size, b: Size) -> Size:
    """1 where `a >= b`, and 0 elsewhere."""
    return clamp(a - b + 1, 0, 1)


def equals(a: Size, b: Size) -> Size:
    """1 where `a == b`, and 0 elsewhere."""
    return at_least(a, b) * at_least(b, a)


def select(flag: Size, if_one: Size, if_zero: Size) -> Size:
    return if_zero + flag * (if_one - if_zero)


def broadcast(*sizes: Size) -> Size:
    """The common size of sizes that are each either 1 or that size."""
    parts: list[Size] = []
    for size in sizes:
        parts += _arguments(size, "broadcast") or [size]
    parts = [size for size in dict.fromkeys(parts) if size != 1]
    for size in parts:
        if not bounds(size)[0] <= 1 <= bounds(size)[1]:
            return size
    # A size that is 1 wherever another is adds nothing to it. Slices that crop one tensor to fit another are such.
    for size in sorted(parts, key=_count_extremes, reverse=True):
        if any(other is not size and _is_one_with(size, other) for other in parts):
            parts.remove(size)
    return _call("broadcast", parts) if len(parts) > 1 else parts[0] if parts else 1


def limits_of(size: Size) -> tuple[Size, ...]:
    """The sizes of which `size` is the least, if it is a minimum."""
    return _arguments(size, "min")


def is_nonnegative(size: Size, effort: int = 3) -> bool:
    """Whether `size >= 0` can be proved."""
    low, high = bounds(size)
    if low >= 0 or high < 0 or not effort:
        return low >= 0
    for monomial, coefficient in terms_of(size).items():
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            if any(other.low < 0 for other in others):
                continue
            factor = _polynomial({others: coefficient})
            if isinstance(atom, Symbol) and coefficient < 0 and isinstance(atom.last, Dim):
                return is_nonnegative(size + factor * (atom.last - atom.dim), effort)
            if isinstance(atom, Call) and atom.function in ("min", "max"):
                proofs = (is_nonnegative(size + factor * (part - atom.dim), effort - 1) for part in atom.arguments)
                return all(proofs) if (atom.function == "min") == (coefficient > 0) else any(proofs)
    return False


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    """Replaces symbols."""
    return _replace(size, dict(values.items()), values)


def _replace(size: Size, done: dict[Atom, Size], affected: Iterable[Symbol]) -> Size:
    """Replaces the atoms in `done`, each of which has some of the symbols `affected`."""

    def of_atom(atom: Atom) -> Size:
        if atom not in done:
            if isinstance(atom, Call) and not atom.symbols.isdisjoint(affected):
                done[atom] = _FUNCTIONS[atom.function](*map(of_size, atom.arguments))
            else:
                done[atom] = atom.dim
        return done[atom]

    def of_size(size: Size) -> Size:
        if isinstance(size, int) or size.symbols.isdisjoint(affected):
            return size
        return sum(product(map(of_atom, monomial)) * factor for monomial, factor in size.terms.items())

    return of_size(size)


def simplify(size: Size, nonnegative: Sequence[Size] = ()) -> Size:
    """An equal size with fewer minima and maxima, given that the sizes in `nonnegative` are so.

    Most clamps of a slice matter only where an axis is empty, so this tries each symbol at 0 and above 0 apart.
    """
    for symbol in sorted(symbols_of(size), key=_serial):
        if symbol.low != 0 or not _count_extremes(size):
            continue
        above = Symbol(symbol.name)
        if_positive = substitute(substitute(size, {symbol: above.dim + 1}), {above: symbol.dim - 1})
        same_at_zero = substitute(if_positive, {symbol: 0}) == substitute(size, {symbol: 0})
        never_zero = any(bounds(substitute(each, {symbol: 0}))[1] < 0 for each in nonnegative)
        if (same_at_zero or never_zero) and _count_extremes(if_positive) < _count_extremes(size):
            size = if_positive
    if _count_extremes(size) == 1 and (subtracted := _added_call(-size, "max")):
        return minimum(*(size + subtracted.dim - part for part in subtracted.arguments))
    return size


def _count_extremes(size: Size) -> int:
    calls: set[Call] = set()
    pending = [size]
    while pending:
        found = {atom for monomial in terms_of(pending.pop()) for atom in monomial if isinstance(atom, Call)} - calls
        calls |= found
        pending += [argument for call in found for argument in call.arguments]
    return sum(call.function in ("min", "max") for call in calls)


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    result = substitute(size, values)
    assert isinstance(result, int), f"{result} has symbols without values"
    return result


def guess(size: Size, typical: int) -> int:
    """The size if each of its symbols is `typical`, for choices that affect only speed."""
    return evaluate(size, dict.fromkeys(symbols_of(size), typical))


def linear_in(size: Size, variable: Symbol) -> tuple[Size, Size] | None:
    """`(base, slope)` such that `size == base + slope * variable` and neither has `variable`, if they exist."""
    slope: dict[Monomial, int] = {}
    base: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(size).items():
        having = [atom for atom in monomial if variable in atom.symbols]
        if not having:
            base[monomial] = coefficient
        elif having == [variable]:
            slope[tuple(atom for atom in monomial if atom is not variable)] = coefficient
        else:
            return None
    return _polynomial(base), _polynomial(slope)


def _serial(atom: Atom) -> int:
    return atom.serial


def _polynomial(terms: Mapping[Monomial, int]) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Dim(kept) if any(kept) else kept.get((), 0)


def _intern(key: object, make: Callable[[], Atom]) -> Atom:
    with _interning:
        atom: Atom | None = _interned.get(key)
        if atom is None:
            atom = _interned[key] = make()
        return atom


def _call(function: Function, arguments: Iterable[Size]) -> Size:
    ordered = tuple(arguments)
    key = ordered if function == "floordiv" else frozenset(ordered)
    atom = _intern((function, key), lambda: Call(function, ordered))
    return int(atom.low) if atom.low == atom.high else atom.dim


def _call_bounds(function: Function, ranges: list[tuple[float, float]]) -> tuple[float, float]:
    lows, highs = zip(*ranges, strict=True)
    if function == "min":
        return min(lows), min(highs)
    if function == "max":
        return max(lows), max(highs)
    if function == "broadcast":
        return max(min(lows), 0), max(highs)
    if lows[1] == highs[1]:
        return tuple(end if math.isinf(end) else end // lows[1] for end in ranges[0])  # type: ignore[return-value]
    return min(lows[0], 0), max(highs[0], 0)


def _only_atom(size: Size) -> Atom | None:
    match list(terms_of(size).items()):
        case [((atom,), 1)]:
            return atom
    return None


def _arguments(size: Size, function: Function) -> tuple[Size, ...]:
    atom = _only_atom(size)
    return atom.arguments if isinstance(atom, Call) and atom.function == function else ()


def _is_one_with(size: Size, other: Size) -> bool:
    """Whether `other == 1` can be proved to imply `size == 1`, for a size that is not negative."""
    if not isinstance(size, Dim) or not isinstance(other, Dim) or size.symbols.isdisjoint(other.symbols):
        return False
    parts = _arguments(size, "min")
    if other in parts and all(part == other or bounds(part)[0] >= 1 for part in parts):
        return True
    for monomial, coefficient in other.terms.items():
        if len(monomial) == 1 and abs(coefficient) == 1:
            (atom,) = monomial
            then = _replace(size, {atom: atom.dim + (1 - other) * coefficient}, atom.symbols)
            if then == 1 or bounds(then)[1] < 0:
                return True
    return False


def _added_call(size: Size, function: Function) -> Call | None:
    """A call of `function` that is a whole term of `size`."""
    for monomial, coefficient in terms_of(size).items():
        atom = monomial[0] if coefficient == 1 and len(monomial) == 1 else None
        if isinstance(atom, Call) and atom.function == function:
            return atom
    return None


@lru_cache(maxsize=4096)
def _extreme(function: Literal["min", "max"], sizes: tuple[Size, ...]) -> Size:
    sign = 1 if function == "max" else -1
    kept: list[Size] = []
    for size in sizes:
        inner = _added_call(size, function)
        for part in [size - inner.dim + argument for argument in inner.arguments] if inner else [size]:
            if not any(is_nonnegative((other - part) * sign) for other in kept):
                kept = [*(other for other in kept if not is_nonnegative((part - other) * sign)), part]
    return kept[0] if len(kept) == 1 else _call(function, kept)


@lru_cache(maxsize=4096)
def _floordiv(a: Size, b: Size) -> Size:
    """A divisor below 1 counts as 1, so that the size arithmetic of an empty tensor cannot trap."""
    if isinstance(b, Dim):
        quotient, rest = _long_division(a, b)
        if rest == 0 or (is_nonnegative(rest) and is_nonnegative(b - 1 - rest)):
            return quotient
        return _call("floordiv", (a, b))
    if b <= 1 or isinstance(a, int):
        return a // b if b > 1 else a
    quotient, rest = _split_multiples(a, b)
    low, high = bounds(rest)
    if high - low < b and low // b == high // b:
        return quotient + int(low // b)
    for factor in sorted({math.gcd(coefficient, b) for coefficient in terms_of(rest).values()} - {1}, reverse=True):
        coarse, fine = _split_multiples(rest, factor)
        if bounds(fine)[0] >= 0 and bounds(fine)[1] < factor:
            return quotient + _floordiv(coarse, b // factor)
    inner = _added_call(rest, "floordiv")
    if inner and isinstance(divisor := inner.arguments[1], int):
        return quotient + _floordiv(inner.arguments[0] + (rest - inner.dim) * divisor, divisor * b)
    return quotient + _call("floordiv", (rest, b))


def _split_multiples(size: Size, divisor: int) -> tuple[Size, Size]:
    """`(quotient, rest)`, where the quotient takes the terms that `divisor` divides."""
    terms = terms_of(size).items()
    quotient = _polynomial({m: factor // divisor for m, factor in terms if factor % divisor == 0 or not m})
    return quotient, size - quotient * divisor


def _long_division(a: Size, b: Dim) -> tuple[Size, Size]:
    def order(monomial: Monomial) -> tuple[int, list[int]]:
        return len(monomial), [atom.serial for atom in monomial]

    lead = max(b.terms, key=order)
    quotient: Size = 0
    while True:
        for monomial in sorted(terms_of(a), key=order, reverse=True):
            factor, left_over = divmod(terms_of(a)[monomial], b.terms[lead])
            if not left_over and all(monomial.count(atom) >= lead.count(atom) for atom in lead):
                others = list(monomial)
                for atom in lead:
                    others.remove(atom)
                step = _polynomial({tuple(others): factor})
                quotient, a = quotient + step, a - step * b
                break
        else:
            return quotient, a


_FUNCTIONS: dict[Function, Callable[..., Size]] = {
    "floordiv": _floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}
