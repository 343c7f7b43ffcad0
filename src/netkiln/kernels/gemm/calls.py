"""The loops along the depth around a microkernel, as functions that all layers call, each with its own epilogue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any

from netkiln.base.dtypes import INT64, UINT8, is_float
from netkiln.ir import Size, dim
from netkiln.kernels.core.evaluate import Lanes, evaluate, first_lanes
from netkiln.kernels.core.formula import Formula, Index
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.gemm.tile import Tile
from netkiln.lang import Expr, Function, Kernel, Module, Parameters, Pointer, PointerTo, lesser_of

RowLoop = Callable[[], Iterator[tuple[Pointer, Expr | None]]]  # loops over rows, and yields their sums and any scale

_PART = 256  # a longer sum is made in parts, which keeps its rounding error small
_SPARE_REGISTERS = 4  # beside a lone row's accumulators
_AHEAD: Parameters = (PointerTo(UINT8), INT64, INT64)


class Unrolling(Enum):
    """How the steps of a run divide into unrolled ones."""

    NONE = auto()  # LLVM would schedule a loop of two trips so that it runs out of registers
    EVEN = auto()
    WITH_TAIL = auto()

    @staticmethod
    def of(tile: Tile, steps: Size) -> "Unrolling":
        unroll = tile.microkernel.unroll
        if unroll > 1 and dim.bounds(steps)[1] < 3 * unroll:
            return Unrolling.NONE
        return Unrolling.EVEN if steps % unroll == 0 else Unrolling.WITH_TAIL


class Prefetcher:
    """Walks through memory that will be needed soon, `step` bytes for each unrolled trip of a tile.

    It does so in `streams` places that are `apart` bytes apart, as memory serves several streams faster than one.
    """

    def __init__(self, streams: int, start: Pointer, step: Expr, apart: Expr) -> None:
        self._k, self._next = start.k, start.k.variable(start.address)
        self._step, self._apart, self._streams = step, apart, streams

    def advance(self) -> None:
        for stream in range(self._streams):
            self._k.pointer(self._next.value + self._apart * stream).prefetch()
        self._next.value += self._step


class Accumulators:
    """The tile's registers: the sums of `rows` rows of the left operand times one panel of the right."""

    def __init__(self, k: Kernel, tile: Tile, rows: int, unrolling: Unrolling = Unrolling.NONE) -> None:
        self.k, self.tile, self._unrolling = k, tile, unrolling
        self._zero = k.constant(0, tile.dtype, tile.lanes)
        self.rows = [[k.variable(self._zero) for _ in range(tile.vectors)] for _ in range(rows)]

    def add_run(self, starts: list[Pointer], panel: Pointer, span: tuple[Expr, Expr], ahead: Prefetcher | None) -> None:
        """Adds the steps in `span`, which starts at a multiple of the microkernel's `unroll`."""
        (start, stop), unrolling, unroll = span, self._unrolling, self.tile.microkernel.unroll
        whole = {Unrolling.NONE: start, Unrolling.EVEN: stop, Unrolling.WITH_TAIL: stop & -unroll}[unrolling]
        if unrolling is not Unrolling.NONE:
            with self.k.loop(whole, start, unroll) as step:
                if ahead:
                    ahead.advance()
                self.add_steps(starts, panel, step, unroll)
        if unrolling is not Unrolling.EVEN:
            with self.k.loop(stop, whole) as step:
                self.add_steps(starts, panel, step, 1)

    def add_steps(self, starts: list[Pointer], panel: Pointer, first: Expr, count: int) -> None:
        self.tile.microkernel.add_steps(self.rows, starts, panel, first, count)

    def flush(self, sums: Pointer, stride: Expr | int, adding: bool = False) -> None:
        """Moves the sums to memory, where rows are `stride` apart."""
        for row, values in enumerate(self.tile.microkernel.sums(self.rows)):
            for vector, value in enumerate(values):
                place = sums + stride * row + vector * self.tile.lanes
                place.store(place.load(self.tile.lanes) + value if adding else value)
                self.rows[row][vector].value = self._zero


class _Product:
    """One tile's sums over any number of runs."""

    def __init__(self, accumulators: Accumulators, sums: Pointer, *, stride: Expr | int, in_parts: bool) -> None:
        self.accumulators, self.sums, self.stride, self.in_parts = accumulators, sums, stride, in_parts
        self.pending = sums.k.variable(0)
        if self.in_parts:
            self.accumulators.flush(sums, stride)

    def add_run(self, starts: list[Pointer], panel: Pointer, run: Expr, ahead: Prefetcher | None) -> None:
        k = panel.k
        if not self.in_parts:
            self.accumulators.add_run(starts, panel, (k.constant(0), run), ahead)
            return
        with k.loop(run, step=_PART) as start:
            with k.when(self.pending.value >= _PART):
                self.flush()
                self.pending.value = 0
            stop = lesser_of(run, start + _PART)
            self.accumulators.add_run(starts, panel, (start, stop), ahead)
            self.pending.value += stop - start

    def flush(self) -> None:
        self.accumulators.flush(self.sums, self.stride, adding=self.in_parts)


def _needs_parts(tile: Tile, steps: Size) -> bool:
    return is_float(tile.dtype) and dim.bounds(steps)[1] > 1.5 * _PART


def listed_rows_product(
    module: Module, tile: Tile, rows: int, taps: Size, run: Size, streams: int, skips: bool = False
) -> Function:
    """`multiply(table, panel, sums, taps, run, *ahead)`: `rows` rows times a panel of the right operand.

    A row comes in `taps` runs of `run` steps, and `table` has the address of each, `tile.rows` for each tap.
    `sums` gets the result, row by row. `ahead` is what a `Prefetcher` takes. If it `skips`, a tap whose first address
    is 0 is left out.
    """
    unrolling, in_parts = Unrolling.of(tile, run), _needs_parts(tile, taps * run)

    def write(k: Kernel, table: Pointer, panel: Pointer, sums: Pointer, taps: Expr, run: Expr, *ahead: Any) -> None:
        product = _Product(Accumulators(k, tile, rows, unrolling), sums, stride=tile.columns, in_parts=in_parts)
        prefetcher = Prefetcher(streams, *ahead)
        with k.loop(taps) as tap, k.when(table[tap * tile.rows].differs(0)) if skips else nullcontext():
            starts = [k.pointer(table[tap * tile.rows + row], tile.microkernel.left) for row in range(rows)]
            product.add_run(starts, panel + tap * run * tile.step_size, run, prefetcher)
        product.flush()

    parameters: Parameters = [*map(PointerTo, (INT64, tile.microkernel.right, tile.dtype)), INT64, INT64, *_AHEAD]
    return module.function("multiply_tile", parameters, write, key=(tile, rows, unrolling, in_parts, streams, skips))


def lone_row_product(module: Module, tile: Tile) -> Function:
    """`multiply(row, panel, sums, run)`. Its time is that of reading the panel, which it splits or prefetches."""
    parts = min((module.target.registers - _SPARE_REGISTERS) // tile.vectors, tile.microkernel.read_streams)
    tuning = module.target.tuning
    distance = tuning.prefetch_vectors * tile.lanes * tile.dtype.itemsize

    def write(k: Kernel, row: Pointer, panel: Pointer, sums: Pointer, run: Expr) -> None:
        accumulators, length = [Accumulators(k, tile, 1) for _ in range(parts)], run // parts
        with k.loop(run, length * parts) as step:
            accumulators[0].add_steps([row], panel, step, 1)
        accumulators[0].flush(sums, 0)
        with k.loop(length, step=_PART) as start:
            with k.loop(lesser_of(length, start + _PART), start) as step:
                if parts == 1:
                    ahead = (panel + step * tile.step_size).to(UINT8) + distance
                    for line in range(0, tile.step_bytes, tuning.cache_line_bytes):
                        (ahead + line).prefetch()
                for number, part in enumerate(accumulators):
                    part.add_steps([row], panel, step + length * number, 1)
            for part in accumulators:
                part.flush(sums, 0, adding=True)

    return module.function("multiply_row", [*_pointers(tile), INT64], write, key=tile)


def strided_rows_product(module: Module, tile: Tile, run: Size, streams: int = 0) -> Function:
    """`multiply(left, panel, sums, rows, run, left_stride, sums_stride, *ahead)`: any number of rows times a panel.

    They are dealt evenly among tiles, so that none is much shorter than the others. Without `streams`, there is
    no `ahead`.
    """
    unrolling, in_parts = Unrolling.of(tile, run), _needs_parts(tile, run)

    def write(k: Kernel, left: Pointer, panel: Pointer, sums: Pointer, rows: Expr, run: Expr, *more: Any) -> None:
        left_stride, stride, *ahead = more
        prefetcher = Prefetcher(streams, *ahead) if ahead else None
        done, tiles = k.variable(0), k.variable((rows + (tile.rows - 1)) // tile.rows)

        def needs(count: int) -> Expr:
            return rows - done.value > tiles.value * (count - 1)

        for count in range(tile.rows, 0, -1):
            with k.loop_while(partial(needs, count)):
                place = sums + done.value * stride
                # A short tile waits for its own sums, so unrolling it serves only the prefetcher.
                own = unrolling if streams or 2 * count > tile.rows else Unrolling.NONE
                product = _Product(Accumulators(k, tile, count, own), place, stride=stride, in_parts=in_parts)
                starts = [left + (done.value + row) * left_stride for row in range(count)]
                product.add_run(starts, panel, run, prefetcher)
                product.flush()
                done.value += count
                tiles.value -= 1

    parameters: Parameters = [*_pointers(tile), *[INT64] * 4, *(_AHEAD if streams else ())]
    return module.function("multiply_rows", parameters, write, key=(tile, unrolling, in_parts, streams))


def _pointers(tile: Tile) -> Parameters:
    return [PointerTo(dtype) for dtype in (tile.microkernel.left, tile.microkernel.right, tile.dtype)]


def apply_epilogue(
    launch: Launch, epilogue: Formula, tile: Tile, column: Index, panel: Expr, each_row: RowLoop
) -> None:
    """Hands a panel's sums to `epilogue`."""
    k, columns, rows = panel.k, column.extent, contextmanager(each_row)
    first_column, width = panel * tile.columns, epilogue.widest_vector(column, tile.lanes, tile.columns)

    def store_vector(sums: Pointer, scale: Expr | None, offset: Expr | int, lanes: Lanes) -> None:
        k.symbols[column], given = first_column + offset, (sums + offset).load(lanes.count)
        evaluate(k, launch, epilogue, lanes, given if scale is None else given * scale)

    left = k.size(columns) - first_column
    if dim.bounds(columns)[1] >= tile.columns:
        with k.when((left >= tile.columns) | (columns % tile.columns == 0)), rows() as row:
            for offset in range(0, tile.columns, width):
                store_vector(*row, offset, Lanes(column, width))
    if columns % tile.columns != 0:
        with k.when(left < tile.columns), k.loop(left, step=tile.lanes) as start, rows() as row:
            mask = first_lanes(k, left - start, tile.lanes) if columns % tile.lanes != 0 else None
            store_vector(*row, start, Lanes(column, tile.lanes, mask))
