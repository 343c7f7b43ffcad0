"""The matrices of Winograd's convolution along one axis, by the Cook-Toom construction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from netkiln.base.dtypes import FLOAT32, Array
from netkiln.lang import Expr, Function, Kernel, Module, Pointer, PointerTo, multiply_add

# Where the polynomials are evaluated, beside infinity. Opposite points share arithmetic, and these six round about
# three times better than the usual 0, 1 and 2. Eight would round too badly for float32.
_POINTS = {1: (), 4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
MOST_TAPS = max(_POINTS) - 1


@dataclass(frozen=True, repr=False)
class Transform:
    """`outputs` neighbouring results of a window of `taps`, from `points` products in place of `outputs * taps`."""

    outputs: int
    taps: int

    def __repr__(self) -> str:
        return f"F({self.outputs}, {self.taps})"

    @staticmethod
    def choices(taps: int) -> list["Transform"]:
        return [Transform(1, 1)] if taps == 1 else [Transform(n - taps + 1, taps) for n in _POINTS if n > taps]

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def _powers(self, count: int) -> Array:
        return np.array([*(np.power(float(point), range(count)) for point in _POINTS[self.points]), np.eye(count)[-1]])

    @property
    def of_inputs(self) -> Array:
        finite = _POINTS[self.points]
        roots = [*([other for other in finite if other != point] for point in finite), finite]
        rows = [np.polynomial.polynomial.polyfromroots(each) for each in roots]
        return np.array([np.pad(row, (0, self.points - len(row))) for row in rows])

    @property
    def of_weights(self) -> Array:
        finite = _POINTS[self.points]
        scales = [np.prod([point - other for other in finite if other != point]) for point in finite]
        return np.asarray(self._powers(self.taps) / np.array([*scales, 1])[:, None])

    @property
    def of_sums(self) -> Array:
        return self._powers(self.outputs).T

    # LLVM merges the arithmetic that these two spell alike for opposite points.

    def transform_input(self, inputs: Sequence[Expr]) -> list[Expr]:
        """`of_inputs @ inputs`, each as its even terms plus its odd ones."""

        def monic(row: Array, first: int) -> list[tuple[float, Expr]]:
            terms = [(factor, x) for factor, x in zip(row[first::2], inputs[first::2], strict=True) if factor]
            return [(terms[-1][0], _sum([(factor / terms[-1][0], x) for factor, x in terms]))] if terms else []

        return [_sum(monic(row, 0) + monic(row, 1)) for row in self.of_inputs]

    def transform_output(self, sums: Sequence[Expr]) -> list[Expr]:
        """`of_sums @ sums`, from the sums and differences of opposite points."""

        def result(row: Array) -> Expr:
            pairs = [(row[n], sums[n] + sums[n + 1] if row[n] == row[n + 1] else sums[n] - sums[n + 1]) for n in odd]
            return _sum([*pairs, *((row[n], sums[n]) for n in sorted({0, self.points - 1}) if row[n])])

        odd = range(1, self.points - 1, 2)
        return [result(row) for row in self.of_sums]


def output_transform_function(module: Module, transforms: tuple[Transform, Transform], columns: int) -> Function:
    """`transform(sums, square)`: from (points, columns), which it overwrites, to (a patch's results, columns)."""
    (down, across), lanes = transforms, module.target.lanes()
    line = across.points * columns

    def transform(along: Transform, source: Pointer, result: Pointer, stride: int) -> None:
        values = along.transform_output([(source + n * stride).load(lanes) for n in range(along.points)])
        for n, value in enumerate(values):
            (result + n * stride).store(value)

    def write(k: Kernel, sums: Pointer, square: Pointer) -> None:
        for offset in range(0, line if down.points > 1 else 0, lanes):
            transform(down, sums + offset, sums + offset, line)
        with k.loop(down.outputs) as y:
            for offset in range(0, columns, lanes):
                transform(across, sums + (y * line + offset), square + (y * across.outputs * columns + offset), columns)

    return module.function("output_transform", [PointerTo(FLOAT32)] * 2, write, key=(columns, transforms))


def _sum(terms: list[tuple[float, Expr]]) -> Expr:
    def add(total: Expr, term: tuple[float, Expr]) -> Expr:
        factor, x = term
        return total + x if factor == 1 else total - x if factor == -1 else multiply_add(x, float(factor), total)

    (factor, first), *rest = sorted(terms, key=lambda term: term[0] != 1)
    return reduce(add, rest, first if factor == 1 else first * float(factor))
