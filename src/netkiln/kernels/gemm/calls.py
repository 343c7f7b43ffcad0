"""The microkernel as functions that all layers share. They leave their sums in memory, for each layer's epilogue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from netkiln.base.dtypes import INT64, UINT8, is_float
from netkiln.ir import Size, dim
from netkiln.kernels.core.evaluate import Lanes, evaluate, first_lanes
from netkiln.kernels.core.formula import Formula, Index
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.gemm.accumulators import Accumulators, Prefetcher, Unrolling
from netkiln.kernels.gemm.tile import Tile
from netkiln.lang import Expr, Function, Kernel, Module, Parameters, Pointer, PointerTo, lesser_of

_PART = 256  # a longer sum is made in parts, which keeps its rounding error small
_AHEAD: Parameters = (PointerTo(UINT8), INT64, INT64)


class _Product:
    """One tile's sums over any number of runs."""

    def __init__(
        self, k: Kernel, tile: Tile, rows: int, sums: Pointer, stride: Expr | int, form: tuple[Unrolling, bool]
    ):
        self.k, self.accumulators, self.sums, self.stride = k, Accumulators(k, tile, rows), sums, stride
        self.unrolling, self.in_parts = form
        self.pending = k.variable(0)
        if self.in_parts:
            self.accumulators.flush(sums, stride)

    def add_run(self, starts: list[Pointer], panel: Pointer, run: Expr, ahead: Prefetcher | None) -> None:
        k = self.k
        if not self.in_parts:
            self.accumulators.add_run(starts, panel, (k.constant(0), run), self.unrolling, ahead)
            return
        with k.loop(run, step=_PART) as start:
            with k.when(self.pending.value >= _PART):
                self.flush()
                self.pending.value = 0
            stop = lesser_of(run, start + _PART)
            self.accumulators.add_run(starts, panel, (start, stop), self.unrolling, ahead)
            self.pending.value += stop - start

    def flush(self) -> None:
        self.accumulators.flush(self.sums, self.stride, adding=self.in_parts)


def _form(tile: Tile, taps: Size, run: Size) -> tuple[Unrolling, bool]:
    """How a run is unrolled, and whether the sums need parts."""
    return Unrolling.of(run), is_float(tile.dtype) and dim.bounds(taps * run)[1] > 1.5 * _PART


def listed_rows_product(module: Module, tile: Tile, rows: int, taps: Size, run: Size, streams: int) -> Function:
    """`multiply(table, panel, sums, taps, run, *ahead)`: `rows` rows times a panel of the right operand.

    A row comes in `taps` runs of `run` steps, and `table` has the address of each, `tile.rows` for each tap.
    `sums` gets the result, row by row. `ahead` is what a `Prefetcher` takes.
    """
    form = _form(tile, taps, run)

    def write(k: Kernel, table: Pointer, panel: Pointer, sums: Pointer, taps: Expr, run: Expr, *ahead: Any) -> None:
        product, prefetcher = _Product(k, tile, rows, sums, tile.columns, form), Prefetcher(streams, *ahead)
        with k.loop(taps) as tap:
            starts = [k.pointer(table[tap * tile.rows + row], tile.microkernel.left) for row in range(rows)]
            product.add_run(starts, panel + tap * run * tile.step_size, run, prefetcher)
        product.flush()

    parameters: Parameters = [*map(PointerTo, (INT64, tile.microkernel.right, tile.dtype)), INT64, INT64, *_AHEAD]
    return module.function("multiply_tile", parameters, write, key=(tile, rows, form, streams))


def lone_row_product(module: Module, tile: Tile) -> Function:
    """`multiply(row, panel, sums, run)`. Its time is that of reading the panel, so it reads several parts at once."""
    parts = min((module.target.registers - 4) // tile.vectors, 4)

    def write(k: Kernel, row: Pointer, panel: Pointer, sums: Pointer, run: Expr) -> None:
        accumulators, length = [Accumulators(k, tile, 1) for _ in range(parts)], run // parts
        with k.loop(run, length * parts) as step:
            accumulators[0].add_steps([row], panel, step, 1)
        accumulators[0].flush(sums, 0)
        with k.loop(length, step=_PART) as start:
            with k.loop(lesser_of(length, start + _PART), start) as step:
                for number, part in enumerate(accumulators):
                    part.add_steps([row], panel, step + length * number, 1)
            for part in accumulators:
                part.flush(sums, 0, adding=True)

    parameters: Parameters = [*map(PointerTo, (tile.microkernel.left, tile.microkernel.right, tile.dtype)), INT64]
    return module.function("multiply_row", parameters, write, key=tile)


def strided_rows_product(module: Module, tile: Tile, run: Size, streams: int = 0) -> Function:
    """`multiply(left, panel, sums, rows, run, left_stride, sums_stride, *ahead)`: any number of rows times a panel.

    They are dealt evenly among tiles, so that none is much shorter than the others. Without `streams`, there is
    no `ahead`.
    """
    form = _form(tile, 1, run)

    def write(k: Kernel, left: Pointer, panel: Pointer, sums: Pointer, rows: Expr, run: Expr, *more: Any) -> None:
        left_stride, sums_stride, *ahead = more
        prefetcher = Prefetcher(streams, *ahead) if ahead else None
        done, tiles = k.variable(0), k.variable((rows + (tile.rows - 1)) // tile.rows)

        def needs(count: int) -> Expr:
            return rows - done.value > tiles.value * (count - 1)

        for count in range(tile.rows, 0, -1):
            with k.loop_while(partial(needs, count)):
                product = _Product(k, tile, count, sums + done.value * sums_stride, sums_stride, form)
                starts = [left + (done.value + row) * left_stride for row in range(count)]
                product.add_run(starts, panel, run, prefetcher)
                product.flush()
                done.value += count
                tiles.value -= 1

    parameters: Parameters = [
        *map(PointerTo, (tile.microkernel.left, tile.microkernel.right, tile.dtype)),
        *[INT64] * 4,
    ]
    return module.function(
        "multiply_rows", [*parameters, *(_AHEAD if streams else ())], write, key=(tile, form, streams)
    )


def apply_epilogue(
    launch: Launch,
    epilogue: Formula,
    tile: Tile,
    column: Index,
    panel: Expr,
    each_row: Callable[[], Iterator[tuple[Pointer, Expr | None]]],
) -> None:
    """Hands a panel's sums to `epilogue`. `each_row` loops over the rows, and yields their place and any scale."""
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
