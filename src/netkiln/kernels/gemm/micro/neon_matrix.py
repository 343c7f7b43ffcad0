"""ARM's matrix instructions, of i8mm and bf16: two rows by two columns, 8 bytes deep, into a register of four sums."""

from typing import ClassVar

from netkiln.base.dtypes import INT8
from netkiln.kernels.gemm.microkernel import Cpu, Microkernel
from netkiln.lang import Expr, Pointer, Target, Variable
from netkiln.lang.casts import BFLOAT16
from netkiln.lang.instructions import instruction

_LANES = 4
_UPPER, _LOWER = (0, 1, 4, 5), (2, 3, 6, 7)  # the rows of two squares that lie side by side


class _Squares(Microkernel):
    """A pair of rows shares its registers: the first row's hold the left squares, and the second's the right."""

    intrinsic: ClassVar[str]
    spare_registers = 2

    def most_rows(self, target: Target, vectors: int) -> int:
        return max((target.registers - 2 * vectors - self.spare_registers) // vectors & -2, 1)

    def add_steps(
        self, tile: list[list[Variable]], rows: list[Pointer], panel: Pointer, first: Expr, count: int
    ) -> None:
        depth, squares = self.step_depth, 2 * len(tile[0])
        for step in (first + n for n in range(count)):
            right = [(panel + (step * squares + n) * (2 * depth)).load(2 * depth) for n in range(squares)]
            left = [(row + step * depth).load(depth) for row in rows]
            for row in range(0, len(rows), 2):
                pair = left[row].shuffle(range(2 * depth), left[min(row + 1, len(rows) - 1)])
                for vector, accumulator in enumerate(tile[row]):
                    halves = right[2 * vector : 2 * vector + 2]
                    if row + 1 < len(rows):
                        for each, columns in zip((accumulator, tile[row + 1][vector]), halves, strict=True):
                            each.value = self.add_square(each.value, pair, columns)
                    else:  # a row without a partner stands for both, and keeps its sums in order
                        zero = first.k.constant(0, self.accumulator, _LANES)
                        a, b = (self.add_square(zero, pair, columns) for columns in halves)
                        accumulator.value += a.shuffle(_UPPER, b)

    def sums(self, tile: list[list[Variable]]) -> list[list[Expr]]:
        rows = super().sums(tile)
        for row in range(0, len(rows) - 1, 2):
            squares = list(zip(rows[row], rows[row + 1], strict=True))
            rows[row : row + 2] = ([a.shuffle(lanes, b) for a, b in squares] for lanes in (_UPPER, _LOWER))
        return rows

    def add_square(self, sums: Expr, rows: Expr, columns: Expr) -> Expr:
        return instruction(f"aarch64.neon.{self.intrinsic}", self.accumulator, sums, rows, columns)


class SignedSquares(_Squares):
    instruction, intrinsic = "smmla", "smmla.v4i32.v16i8"
    cpus = (Cpu("aarch64", 128, ("i8mm",)),)
    cost = 0.125
    step_depth = 8


class BFloat16Squares(_Squares):
    instruction = intrinsic = "bfmmla"
    cpus = (Cpu("aarch64", 128, ("bf16",)),)
    cost = 0.25
    step_depth = 4


VARIANTS = [SignedSquares(INT8, INT8), BFloat16Squares(BFLOAT16, BFLOAT16)]
