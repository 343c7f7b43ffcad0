"""Microkernels for weights in blocks: integers of a few bits, with a scale for each block of a column.

A step is one block. In a panel it is the levels, then the columns' scales, then any zero points. A lane is a column,
and holds a word of four bytes of it, so no instruction crosses lanes. The bytes are those of `dequantize_blocks`:
a word's low nibbles are its even depths and its high nibbles the odd ones, and each such set is a plane.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.base.dtypes import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from netkiln.ir import Value
from netkiln.kernels.gemm.microkernel import Microkernel
from netkiln.lang import Expr, Pointer, Target, Variable, multiply_add
from netkiln.lang.casts import cast
from netkiln.lang.instructions import reinterpret
from netkiln.ops.elementwise import bitcast
from netkiln.ops.weights import BLOCK
from netkiln.passes.stored import Stored

WORD = 4  # bytes
RUN_TRAILER = 8  # bytes after a run of activations: its scale, and what corrects for the weights' zero point


class BlockFormat(NamedTuple):
    bits: int = 4
    size: int = BLOCK  # weights in a block, a multiple of 16
    scale: DType = FLOAT16
    zero_point: DType | None = None  # None where all are the middle level

    @property
    def level_bytes(self) -> int:
        return self.size * self.bits // 8

    @property
    def planes(self) -> int:
        return 8 // self.bits

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def run(self) -> int:
        """The activations that share a scale."""
        return BLOCK if self.size % BLOCK == 0 else BLOCK // 2


@dataclass(frozen=True, repr=False)
class BlockMicrokernel(Microkernel):
    """Widens each weight to float32. The left operand stays as it is."""

    format: BlockFormat = BlockFormat()  # noqa: RUF009

    bits: ClassVar[tuple[int, ...]] = (2, 4, 8)  # that it takes
    signs_bytes: ClassVar[bool] = False  # whether it wants levels of 8 bits less 128, as int8
    unroll = 1
    read_streams = 1
    spare_registers = 6

    def __repr__(self) -> str:
        return f"{self.instruction}({self.left}, int{self.format.bits} in blocks of {self.format.size})"

    @property
    def accumulator(self) -> DType:
        return FLOAT32

    @property
    def left_step(self) -> int:
        return self.format.size

    @property
    def step_cost(self) -> int:
        return int(self.format.size * min(self.cost, 1))

    @property
    def level_offset(self) -> int:
        """What was taken off the levels as they were packed."""
        return 128 if self.signs_bytes and self.format.bits == 8 else 0

    def panel_step(self, columns: int) -> int:
        zero_point_bytes = self.format.zero_point.itemsize if self.format.zero_point else 0
        step = columns * (self.format.level_bytes + self.format.scale.itemsize + zero_point_bytes)
        return -(-step // WORD) * WORD

    def pack_stored(self, weights: Stored, width: int, target: Target) -> Array:
        format, panels, steps = self.format, weights.columns // width, weights.values.shape[1]
        words = np.ascontiguousarray(weights.values ^ self.level_offset).view(np.uint32)
        parts: list[Array] = [words.reshape(panels, width, steps, -1).transpose(0, 2, 3, 1)]
        for numbers, dtype in ((weights.scales, format.scale), (weights.zero_points, format.zero_point)):
            if numbers is not None and dtype is not None:
                stored = numbers.astype(dtype.newbyteorder(">" if target.big_endian else "<"))
                parts.append(stored.reshape(panels, width, steps).transpose(0, 2, 1))
        packed = np.concatenate(
            [np.ascontiguousarray(each).reshape(panels, steps, -1).view(UINT8) for each in parts], 2
        )
        return np.pad(packed, [(0, 0), (0, 0), (0, self.panel_step(width) - packed.shape[2])])

    def unpack_columns(self, panels: Value, columns: Value, width: int, target: Target) -> Value:
        format, steps = self.format, panels.shape[1]
        panel, lane = (ops.expand_dims(each, [-2, -1]) for each in (columns / width, ops.remainder(columns, width)))

        def byte(offsets: Value) -> Value:
            return ops.gather(panels, [panel, ops.expand_dims(ops.iota(steps), 1), offsets])

        def number(start: int, dtype: DType) -> Value:
            unsigned, places = np.dtype(f"u{dtype.itemsize}"), range(dtype.itemsize)[:: -1 if target.big_endian else 1]
            parts = [ops.cast(byte(lane * dtype.itemsize + (start + place)), unsigned) for place in places]
            whole = reduce(operator.or_, [part << 8 * position for position, part in enumerate(parts)])
            return ops.cast(bitcast(whole, dtype), FLOAT32)

        within, plane = np.divmod(np.arange(format.size), format.planes)
        packed = byte(lane * WORD + (within // WORD * WORD * width + within % WORD)) ^ self.level_offset
        levels = ops.cast((packed >> (plane * format.bits).astype(UINT8)) & (2**format.bits - 1), FLOAT32)
        scales_at = width * format.level_bytes
        zero_points_at = scales_at + width * format.scale.itemsize
        zero = number(zero_points_at, format.zero_point) if format.zero_point else format.middle
        return ops.reshape((levels - zero) * number(scales_at, format.scale), [*columns.shape, steps * format.size])

    def add_steps(
        self, tile: list[list[Variable]], rows: list[Pointer], panel: Pointer, first: Expr, count: int
    ) -> None:
        block = _Block(self, panel, first, len(tile[0]))
        format, k = self.format, panel.k
        scales, zero_points = block.scales(), block.zero_points()
        with k.loop(format.level_bytes // WORD) as word:
            words = [reinterpret(each, INT32) for each in block.words(word)]
            for depth in range(WORD * format.planes):
                byte, plane = divmod(depth, format.planes)
                shift = 8 * (WORD - 1 - byte if k.target.big_endian else byte) + plane * format.bits
                levels = [((each >> shift) & (2**format.bits - 1)).to(FLOAT32) for each in words]
                weights = [(n - zero) * scale for n, zero, scale in zip(levels, zero_points, scales, strict=True)]
                for row, accumulators in zip(rows, tile, strict=True):
                    x = row[first * format.size + word * (WORD * format.planes) + depth]
                    for weight, accumulator in zip(weights, accumulators, strict=True):
                        accumulator.value = multiply_add(x, weight, accumulator.value)


class IntegerBlocks(BlockMicrokernel):
    """Takes activations as `RoundRows` leaves them. A run is summed in integers, and then scaled into float32.

    A module in `micro/` overrides `dot` with its instruction.
    """

    sums_dtype: ClassVar[DType] = INT32  # within a run
    # In a trip of the loop over a run. Given a whole run, LLVM takes the rows one by one, and keeps all its weights.
    words_at_once: ClassVar[int] = 8

    @property
    def left_step(self) -> int:
        return self.format.size // self.format.run * (self.format.run + RUN_TRAILER)

    @property
    def correction(self) -> int | None:
        """The factor of a run's sum that cancels the zero point. None if those vary, and the sum is a scaled float."""
        return None if self.format.zero_point else self.level_offset - self.format.middle

    def most_rows(self, target: Target, vectors: int) -> int:
        return max((target.registers - 2 * vectors - self.spare_registers) // (2 * vectors), 2)

    def dot(self, sums: Expr, levels: Expr, x: Expr) -> Expr:
        """Adds four products to each lane."""
        products = (levels.bits_as(INT8) if self.level_offset else levels).to(INT16) * x.to(INT16)
        parts = [products.shuffle(range(first, products.lanes, WORD)).to(INT32) for first in range(WORD)]
        return reduce(operator.add, parts, sums)

    def total(self, sums: Expr) -> Expr:
        """In int32."""
        return sums

    def add_steps(
        self, tile: list[list[Variable]], rows: list[Pointer], panel: Pointer, first: Expr, count: int
    ) -> None:
        block, format = _Block(self, panel, first, len(tile[0])), self.format
        with panel.k.loop(format.size // format.run) as run:
            starts = [row + (first * self.left_step + run * (format.run + RUN_TRAILER)) for row in rows]
            totals = self._integer_sums(block, starts, run)
            scales = block.scales()
            for start, accumulators, row_totals in zip(starts, tile, totals, strict=True):
                trailer = (start + format.run).to(FLOAT32)
                for accumulator, total, scale in zip(accumulators, row_totals, scales, strict=True):
                    accumulator.value = multiply_add(total.to(FLOAT32) * scale, trailer[0], accumulator.value)
                if self.correction is None:
                    for accumulator, zero, scale in zip(accumulators, block.zero_points(), scales, strict=True):
                        accumulator.value = multiply_add(
                            (self.level_offset - zero) * scale, trailer[1], accumulator.value
                        )

    def _integer_sums(self, block: "_Block", starts: list[Pointer], run: Expr) -> list[list[Expr]]:
        k, lanes = run.k, block.lanes
        zero = reinterpret(k.constant(0, INT32, lanes), self.sums_dtype)
        corrections = [
            (start + self.format.run).to(INT32)[1].splat(lanes) if self.correction else k.constant(0, INT32, lanes)
            for start in starts
        ]
        starts_corrected = self.sums_dtype == INT32  # which spares an addition
        sums = [[k.variable(each if starts_corrected else zero) for _ in range(block.vectors)] for each in corrections]
        words = self.format.run * self.format.bits // (8 * WORD)
        at_once = words if len(starts) == 1 else min(self.words_at_once, words)
        with k.loop(words, step=at_once) as first:
            for word in (first + each for each in range(at_once)):
                self._add_word(sums, starts, word, block.words(run * words + word))
        if starts_corrected:
            return [[each.value for each in row] for row in sums]
        return [[self.total(each.value) + more for each in row] for row, more in zip(sums, corrections, strict=True)]

    def _add_word(self, sums: list[list[Variable]], starts: list[Pointer], word: Expr, packed: list[Expr]) -> None:
        bits, planes = self.format.bits, self.format.planes
        for plane in range(planes):
            levels = [(each >> plane * bits) & (2**bits - 1) for each in packed]
            for start, row_sums in zip(starts, sums, strict=True):
                x = reinterpret(start.to(INT32)[word * planes + plane].splat(word.k.target.lanes()), INT8)
                for each, own in zip(row_sums, levels, strict=True):
                    each.value = self.dot(each.value, own, x)


class _Block:
    """One step of a panel."""

    def __init__(self, microkernel: BlockMicrokernel, panel: Pointer, step: Expr, vectors: int) -> None:
        self.format, self.vectors, self.lanes = microkernel.format, vectors, panel.k.target.lanes()
        self.columns = vectors * self.lanes
        self.start = panel + step * microkernel.panel_step(self.columns)

    def words(self, number: Expr) -> list[Expr]:
        start, size = self.start + number * (WORD * self.columns), WORD * self.lanes
        return [(start + vector * size).load(size) for vector in range(self.vectors)]

    def scales(self) -> list[Expr]:
        return self._floats(self.format.level_bytes, self.format.scale)

    def zero_points(self) -> list[Expr]:
        if self.format.zero_point is None:
            return [self.start.k.constant(self.format.middle, FLOAT32)] * self.vectors
        return self._floats(self.format.level_bytes + self.format.scale.itemsize, self.format.zero_point)

    def _floats(self, bytes_before: int, dtype: DType) -> list[Expr]:
        start = (self.start + bytes_before * self.columns).to(dtype)
        return [cast((start + vector * self.lanes).load(self.lanes), FLOAT32) for vector in range(self.vectors)]
