"""A microkernel: the GEMM's inner loop, for one family of instructions and one pair of operand types.

It keeps a tile of accumulators in registers, some rows by some vectors. In each step it loads the vectors from a packed
panel of the right operand, broadcasts a value from each row of the left, and adds the outer product. See Goto and
van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008).

This class does that in portable arithmetic. A module in `micro/` overrides what its instructions do differently.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

import numpy as np

from netkiln.base.dtypes import FLOAT32, INT32, Array, DType, is_float
from netkiln.ir import Value, dim
from netkiln.lang import Expr, Pointer, Target, Variable, multiply_add
from netkiln.lang.casts import cast
from netkiln.lang.instructions import reinterpret
from netkiln.ops.elementwise import remainder
from netkiln.ops.indexing import gather, iota
from netkiln.ops.movement import expand_dims, move_axis, pad_axis, reshape
from netkiln.ops.weights import pack_panels
from netkiln.passes.stored import Stored


class Cpu(NamedTuple):
    """A kind of CPU that has a microkernel's instructions. The features have LLVM's names."""

    architecture: str
    vector_bits: int
    features: tuple[str, ...] = ()

    def describes(self, target: Target) -> bool:
        has_vectors = (self.architecture, self.vector_bits) == (target.architecture, target.vector_bits)
        return has_vectors and all(name in target.features for name in self.features)


@dataclass(frozen=True, repr=False)
class Microkernel:
    left: DType
    right: DType  # if it is narrower than the left, it is widened as it is loaded

    instruction: ClassVar[str] = "multiply-add"  # as assembly spells it
    cpus: ClassVar[tuple[Cpu, ...]] = ()  # any one of them; none stands for every CPU
    cost: ClassVar[float] = 1.0  # of one product, where that of a float32 multiply-add is 1

    step_depth: ClassVar[int] = 1  # products to a lane in one step. Short numbers are summed in 32 bits
    unroll: ClassVar[int] = 4  # the most steps that `add_steps` is given at once
    read_streams: ClassVar[int] = 4  # into which a lone row splits its panel, as memory serves several faster than one
    steps_at_once: ClassVar[int] = 1  # if above 1, `multiply_add_steps` must be overridden
    spare_registers: ClassVar[int] = 1  # for the broadcast, and for what `multiply_add` computes on its way
    registers_per_row: ClassVar[int] = 0  # beside its accumulators

    def __repr__(self) -> str:
        return f"{self.instruction}({self.left}, {self.right})"

    @property
    def accumulator(self) -> DType:
        if self.step_depth == 1:
            return self.left
        return FLOAT32 if is_float(self.left) else INT32

    @property
    def left_step(self) -> int:
        """The elements of a row that one step reads."""
        return self.step_depth

    @property
    def step_cost(self) -> int:
        """In instructions for each accumulator, roughly."""
        return 1

    def panel_step(self, columns: int) -> int:
        """The elements of a panel that one step reads."""
        return columns * self.step_depth

    def runs_on(self, target: Target) -> bool:
        return not self.cpus or any(cpu.describes(target) for cpu in self.cpus)

    def is_exact_for(self, weights: Array | None) -> bool:
        """Of weights that fit the type `right`, as (..., depth, columns), or of any such if they are not known."""
        return True

    def most_rows(self, target: Target, vectors: int) -> int:
        """Of a tile that is `vectors` wide and stays in registers."""
        free = target.registers - vectors * self.steps_at_once - self.spare_registers
        return free // (vectors + self.registers_per_row)

    def pack(self, matrices: Value, width: int) -> Value:
        """(..., depth, columns) as (..., panels, steps, `width` columns of `step_depth` values each).

        These are ordinary nodes, so packing folds for constant weights and fuses into the producer of any others.
        """
        if self.step_depth > 1:
            panels = pack_panels(matrices, width, self.step_depth)
            return reshape(panels, [*panels.shape[:-2], width * self.step_depth])
        *batch, depth, columns = matrices.shape
        count = dim.ceil_div(columns, width)
        padded = pad_axis(matrices, -1, 0, count * width - columns)
        return move_axis(reshape(padded, [*batch, depth, count, width]), -2, -3)

    def pack_stored(self, weights: Stored, width: int, target: Target) -> Array:
        """What `pack` gives, for whole panels of one matrix that keeps its type."""
        return np.swapaxes(weights.values.reshape(-1, width, weights.depth), 1, 2)

    def unpack_columns(self, panels: Value, columns: Value, width: int, target: Target) -> Value:
        """Reads some columns back from what `pack_stored` gave, for a table that is tied to a product."""
        columns = expand_dims(columns, -1)
        return gather(panels, [columns / width, iota(panels.shape[1]), remainder(columns, width)])

    def add_steps(
        self, tile: list[list[Variable]], rows: list[Pointer], panel: Pointer, first: Expr, count: int
    ) -> None:
        """Emits the inner loop's body: `count` steps from `first` on. `tile` has each row's accumulators."""
        vectors, lanes = len(tile[0]), panel.k.target.lanes(self.accumulator)
        broadcast = self.broadcaster(rows, first, count)

        def load(step: int, vector: int) -> Expr:
            start = ((first + step) * (vectors * lanes) + vector * lanes) * self.step_depth
            weights = (panel + start).load(lanes * self.step_depth)
            return cast(weights, self.left) if self.right.itemsize < self.left.itemsize else weights

        for start in range(0, count, self.steps_at_once):
            steps = range(start, min(start + self.steps_at_once, count))
            right = [[load(step, vector) for step in steps] for vector in range(vectors)]
            for row, accumulators in enumerate(tile):
                left = [broadcast(row, step) for step in steps]
                for weights, accumulator in zip(right, accumulators, strict=True):
                    accumulator.value = self.multiply_add_steps(accumulator.value, [*zip(left, weights, strict=True)])

    def sums(self, tile: list[list[Variable]]) -> list[list[Expr]]:
        """What the accumulators hold, as each row's vectors."""
        return [[accumulator.value for accumulator in row] for row in tile]

    def broadcaster(self, rows: list[Pointer], first: Expr, count: int) -> Callable[[int, int], Expr]:
        """A function of a row and of a step after `first`, which gives that step's values in every lane."""

        def broadcast(row: int, step: int) -> Expr:
            values = (rows[row] + (first + step) * self.step_depth).load(self.step_depth)
            if self.step_depth == 1:
                return values
            word = np.dtype(f"i{self.step_depth * self.left.itemsize}")
            return reinterpret(reinterpret(values, word).splat(first.k.target.lanes(INT32)), self.left)

        return broadcast

    def multiply_add_steps(self, accumulator: Expr, steps: list[tuple[Expr, Expr]]) -> Expr:
        ((left, right),) = steps
        return self.multiply_add(accumulator, left, right)

    def multiply_add(self, accumulator: Expr, left: Expr, right: Expr) -> Expr:
        """One step. `left` is a row's values, broadcast, and `right` is a vector of the panel."""
        if self.step_depth == 1:
            return multiply_add(left, right, accumulator)
        products = cast(left, self.accumulator) * cast(right, self.accumulator)
        parts = [products.shuffle(range(first, products.lanes, self.step_depth)) for first in range(self.step_depth)]
        return reduce(operator.add, parts, accumulator)
