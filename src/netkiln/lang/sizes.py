"""Code that computes symbolic sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import TYPE_CHECKING, Literal

from netkiln.base.dtypes import BOOL, INT64, UINT64
from netkiln.ir import dim
from netkiln.ir.dim import Atom, Call, Size, Symbol
from netkiln.lang.expr import Expr, greater_of, lesser_of, overflowing, select

if TYPE_CHECKING:
    from netkiln.lang.kernel import Kernel


class SizeEmitter:
    """Remembers what it has computed, so use one within a single block."""

    def __init__(self, k: Kernel) -> None:
        self.k = k
        self._atoms: dict[Atom, Expr] = {}

    def combine(self, operation: Literal["add", "mul"], values: Iterable[Expr]) -> Expr:
        return reduce(operator.add if operation == "add" else operator.mul, values)

    def emit(self, size: Size) -> Expr:
        # Older symbols belong to outer loops. Summing them first lets that part of the sum move out of inner ones.
        terms = sorted(dim.terms_of(size).items(), key=lambda term: [atom.serial for atom in reversed(term[0])])
        products = []
        for monomial, coefficient in terms:
            factors = [self.k.constant(coefficient)] if coefficient != 1 or not monomial else []
            products.append(self.combine("mul", [*factors, *map(self._atom, monomial)]))
        return self.combine("add", products) if products else self.k.constant(0)

    def _atom(self, atom: Atom) -> Expr:
        if atom not in self._atoms:
            if isinstance(atom, Symbol):
                self._atoms[atom] = self.k.symbols[atom] if atom in self.k.symbols else self.k.find_symbol(atom)
            else:
                assert isinstance(atom, Call)
                given = self.k.find_call(atom)
                self._atoms[atom] = self._call(atom) if given is None else given
        return self._atoms[atom]

    def _call(self, call: Call) -> Expr:
        values = [self.emit(size) for size in call.arguments]
        if call.function == "broadcast":
            return reduce(lambda a, b: select(a.equals(1), b, a), values)
        if call.function != "floordiv":
            return reduce(lesser_of if call.function == "min" else greater_of, values)
        (dividend, divisor), (a, b) = call.arguments, values
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return a >> (divisor.bit_length() - 1)
        b = greater_of(b, 1)
        if dim.bounds(dividend)[0] >= 0:
            return (a.to(UINT64) // b.to(UINT64)).to(INT64)
        sign = a >> 63  # for a negative a, a // b is ~(~a // b)
        return ((a ^ sign).to(UINT64) // b.to(UINT64)).to(INT64) ^ sign


class CheckedSizeEmitter(SizeEmitter):
    """Also notes in `overflowed` whether any step left the range of int64."""

    def __init__(self, k: Kernel, known: Callable[[Call], tuple[Expr, Expr] | None]) -> None:
        """`known` gives a size that was computed before, and whether that overflowed."""
        super().__init__(k)
        self.overflowed, self._known = k.constant(False, BOOL), known

    def _call(self, call: Call) -> Expr:
        if (found := self._known(call)) is None:
            return super()._call(call)
        self.overflowed |= found[1]
        return found[0]

    def combine(self, operation: Literal["add", "mul"], values: Iterable[Expr]) -> Expr:
        def checked(a: Expr, b: Expr) -> Expr:
            result, overflowed = overflowing(operation, a, b)
            self.overflowed |= overflowed
            return result

        return reduce(checked, values)
