"""The GEMM's driver: the cache blocking and the loops around the microkernel, for products and convolutions.

The left operand stays where it is: each row is a list of contiguous runs, one for each tap of a convolution's window.
That is Dukhan's "The Indirect Convolution Algorithm" (2019), and it needs no im2col copy.
The right operand is packed into panels as wide as the tile. A unit of work is one tile's rows times a block of panels
that stays in the second-level cache while the units that follow use it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from netkiln.base.dtypes import INT64, UINT8
from netkiln.base.lazy import cached_property
from netkiln.base.limits import MAX_THREADS
from netkiln.ir import Size, dim
from netkiln.kernels.core.evaluate import Lanes, all_hold, evaluate
from netkiln.kernels.core.formula import Formula, Index, Load
from netkiln.kernels.core.launch import THREADS, Launch
from netkiln.kernels.core.loops import Indices, count_of, nested_loops, set_indices, share, split_index
from netkiln.kernels.gemm import calls
from netkiln.kernels.gemm.tile import Tile
from netkiln.lang import Expr, Kernel, Pointer, Target, greater_of, lesser_of, select

_LEAST_BLOCK_TILES = 32  # in a block of rows, which repay reading the panels again
_UNITS_PER_THREAD = 2


@dataclass(frozen=True)
class MatMul:
    batch: Indices
    row: Index
    column: Index
    taps: Indices
    run: Size  # in steps of the tile
    left: Load  # the start of a run, by batch, row and tap
    padding: int | None  # the operand that stands in for a run whose guards fail
    panels: Load  # the start of the packed matrix, by batch
    epilogue: Formula
    tile: Tile
    target: Target
    streams_weights: bool = False  # whether a lone tile of rows leaves the threads a panel at a time
    skips_padding: bool = False  # whether a tap is left out where all a tile's rows have it in the padding
    choice: Formula | None = None  # looks up an index of `panels`, by batch

    @property
    def depth(self) -> Size:
        return count_of(self.taps) * self.run

    @property
    def panel_count(self) -> Size:
        return dim.ceil_div(self.column.extent, self.tile.columns)

    @property
    def panel_size(self) -> Size:
        return self.depth * self.tile.step_size

    @property
    def has_tiles_to_spare(self) -> bool:
        """Whether its rows alone keep any number of threads busy."""
        return dim.bounds(count_of(self.batch) * self.row.extent)[0] >= MAX_THREADS * self.tile.rows // 2

    @cached_property
    def column_blocks(self) -> Size:
        """As many as the cache needs, or more if the rows are too few to give each thread some units."""
        block_bytes = self.target.l2_bytes // self.target.tuning.l2_per_block
        fitting = block_bytes // self.panels.dtype.itemsize // dim.maximum(self.panel_size, 1)
        blocks = dim.ceil_div(self.panel_count, dim.maximum(fitting, 1))
        if not self.streams_weights:
            tiles = dim.maximum(count_of(self.batch) * dim.ceil_div(self.row.extent, self.tile.rows), 1)
            for_threads = dim.ceil_div(_UNITS_PER_THREAD * (THREADS.dim - 1), tiles)
            return (
                blocks if self.has_tiles_to_spare else dim.maximum(blocks, dim.minimum(for_threads, self.panel_count))
            )
        return dim.maximum(blocks, self.panel_count * dim.at_least(self.tile.rows, self.row.extent))

    @cached_property
    def row_blocks(self) -> Size:
        """Rows stay in the cache across the column blocks, if enough fit to repay reading the panels again."""
        step_bytes = self.tile.microkernel.left_step * self.left.dtype.itemsize
        fitting = self.target.l2_bytes // self.target.tuning.l2_per_rows // step_bytes // dim.maximum(self.run, 1)
        return dim.maximum(self.row.extent // dim.maximum(fitting, _LEAST_BLOCK_TILES * self.tile.rows), 1)

    @cached_property
    def tiles_per_block(self) -> Size:
        return dim.ceil_div(dim.ceil_div(self.row.extent, self.tile.rows), self.row_blocks)

    @cached_property
    def units(self) -> Size:
        return count_of(self.batch) * self.row_blocks * self.column_blocks * self.tiles_per_block

    @property
    def work(self) -> Size:
        # Products come several to a cycle, but with few rows the time goes on reading the panels.
        rows = self.row.extent + self.target.tuning.panel_reading_rows
        per_result = self.depth * self.tile.microkernel.step_cost // 2 + self.epilogue.cost
        return count_of(self.batch) * rows * self.column.extent * per_result

    @property
    def scratch_bytes(self) -> Size:
        return count_of(self.taps) * self.tile.rows * INT64.itemsize

    @property
    def is_inline(self) -> bool:
        """Whether the microkernel is written out here, so that the epilogue reads its registers."""
        tuning = self.target.tuning
        is_large = dim.bounds(self.row.extent)[1] >= tuning.least_inline_tiles * self.tile.rows
        is_shallow = isinstance(self.depth, int) and self.depth <= tuning.most_inline_steps
        is_shallow &= self.tile.microkernel.step_cost == 1
        is_wide = dim.bounds(self.column.extent)[0] >= self.tile.columns
        return is_large and is_shallow and is_wide and self.epilogue.cost <= tuning.most_inline_cost

    def emit(self, k: Kernel, launch: Launch) -> None:
        counts = self.row_blocks, self.column_blocks, self.tiles_per_block
        row_blocks, column_blocks, tiles_per_block, panel_count = map(k.size, (*counts, self.panel_count))
        all_rows, all_tiles = k.size(self.row.extent), row_blocks * tiles_per_block
        with launch.units() as unit:
            batch, row_block, column_block, tile = split_index(k, unit, [count_of(self.batch), *counts])
            set_indices(k, self.batch, batch)
            if self.choice:
                evaluate(k, launch, self.choice)
            # Rows are dealt evenly, so that no tile is much shorter than the others.
            first_row, rows = share(all_rows, all_tiles, row_block * tiles_per_block + tile)
            first_panel, panels = share(panel_count, column_blocks, column_block)
            _Unit(self, k, launch, first_row, rows, first_panel=first_panel, panels=panels, turn=tile).emit()

    def emit_rows(self, k: Kernel, launch: Launch, start: Expr, stop: Expr) -> None:
        """Computes these rows alone, of a product without a batch whose panels stay in the cache."""
        set_indices(k, self.batch, k.constant(0))
        with k.loop(stop, start, self.tile.rows) as first:
            rows = lesser_of(stop - first, self.tile.rows)
            panels = k.size(self.panel_count)
            _Unit(self, k, launch, first, rows, first_panel=k.constant(0), panels=panels, turn=None).emit()


@dataclass
class _Unit:
    """One tile's rows times a block of panels."""

    product: MatMul
    k: Kernel
    launch: Launch
    first_row: Expr
    rows: Expr
    first_panel: Expr
    panels: Expr
    turn: Expr | None  # among the tiles that use this block, each of which prefetches its share of the next

    def emit(self) -> None:
        k, product, tile = self.k, self.product, self.product.tile
        panel, stop = k.variable(self.first_panel), self.first_panel + self.panels
        if product.is_inline:
            with k.when(self.rows.equals(tile.rows)):
                panel.value = greater_of(lesser_of(stop, k.size(product.column.extent // tile.columns)), panel.value)
                self._multiply_inline(panel.value)
        with k.when(panel.value < stop):
            table, sums = self._list_rows(), k.stack(tile.dtype, tile.rows * tile.columns)
            if product.skips_padding:
                self._mark_padding(table)
            with k.loop(stop, panel.value) as number:
                self._multiply(table, number, sums)
                self._apply_epilogue(sums, number)

    def _panel(self, number: Expr) -> Pointer:
        k, panels = self.k, self.product.panels
        start = self.launch.operand(panels.operand, panels.dtype) + k.size(panels.offset)
        return start + number * k.size(self.product.panel_size)

    def _run_start(self) -> Pointer:
        k, left, padding = self.k, self.product.left, self.product.padding
        start = self.launch.operand(left.operand, left.dtype) + k.size(left.offset)
        if padding is None:
            return start
        return start.only_if(all_hold(k, left.guards), self.launch.operand(padding, left.dtype))

    def _list_rows(self) -> Pointer:
        k, product, table = self.k, self.product, self.launch.scratch(INT64)
        with k.loop(self.rows) as row:
            k.symbols[product.row], entry = self.first_row + row, k.variable(row)
            with nested_loops(k, product.taps):
                table[entry.value] = self._run_start().address
                entry.value += product.tile.rows
        return table

    def _mark_padding(self, table: Pointer) -> None:
        k, product = self.k, self.product
        assert product.padding is not None
        padding = self.launch.operand(product.padding, UINT8).address
        with k.loop(count_of(product.taps)) as tap:
            runs, differences = table + tap * product.tile.rows, k.variable(0)
            with k.loop(self.rows) as row:
                differences.value |= runs[row] ^ padding
            runs[0] = select(differences.value.equals(0), 0, runs[0])

    def _ahead(self, number: Expr, rows: int) -> tuple[int, Pointer, Expr, Expr]:
        """The `Prefetcher` for a tile of `rows` and one panel. Short tiles come only where there are few."""
        k, product, tile = self.k, self.product, self.product.tile
        following = self._panel(self.first_panel + self.panels).to(UINT8)
        if self.turn is None:
            return 0, following, k.constant(0), k.constant(0)
        tiles = product.tiles_per_block
        likely_tiles = 1 if rows <= tile.rows // 2 or product.streams_weights else 3
        streams = tile.prefetch_streams(k.target, tiles if isinstance(tiles, int) else likely_tiles)
        step = k.size(tile.prefetch_step(k.target, tiles, streams))
        own = self.turn * self.panels + number - self.first_panel
        apart = self.panels * k.size(product.depth * tile.step_bytes // streams)
        if product.streams_weights:  # the CPU's own prefetcher joins in only where the lines come in order
            step, apart = step * streams, step
        return streams, following + own * step * k.size(product.depth // tile.microkernel.unroll), step, apart

    def _row_counts(self) -> list[int]:
        rows, tiles = self.product.row.extent, self.product.row_blocks * self.product.tiles_per_block
        if isinstance(rows, int) and isinstance(tiles, int) and self.turn is not None:
            return sorted({rows // tiles, -(-rows // tiles)} - {0})
        return list(range(1, self.product.tile.rows + 1))

    def _multiply(self, table: Pointer, number: Expr, sums: Pointer) -> None:
        k, tile, panel = self.k, self.product.tile, self._panel(number)
        sizes = count_of(self.product.taps), self.product.run
        for count in self._row_counts():
            with k.when(self.rows.equals(count)):
                # That function sums in another order, and in a fused block the threads decide which rows are alone.
                if count == 1 and not self.product.taps and self.turn is not None:
                    row = k.pointer(table[0], tile.microkernel.left)
                    k.call(calls.lone_row_product(k.module, tile), row, panel, sums, k.size(self.product.run))
                else:
                    streams, start, *pace = self._ahead(number, count)
                    function = calls.listed_rows_product(
                        k.module, tile, count, *sizes, streams, self.product.skips_padding
                    )
                    k.call(function, table, panel, sums, *map(k.size, sizes), start, *pace)

    def _apply_epilogue(self, sums: Pointer, number: Expr) -> None:
        k, product = self.k, self.product

        def each_row() -> Iterator[tuple[Pointer, None]]:
            with k.loop(self.rows) as row:
                k.symbols[product.row] = self.first_row + row
                yield sums + row * product.tile.columns, None

        calls.apply_epilogue(self.launch, product.epilogue, product.tile, product.column, number, each_row)

    def _multiply_inline(self, stop: Expr) -> None:
        """A whole tile times whole panels, with the epilogue straight from the registers."""
        k, product, tile, run = self.k, self.product, self.product.tile, self.product.run
        table = self._list_rows() if product.taps else None

        def start_of(row: int, tap: Expr) -> Pointer:
            k.symbols[product.row] = self.first_row + row
            return k.pointer(table[tap * tile.rows + row], tile.microkernel.left) if table else self._run_start()

        with k.loop(stop, self.first_panel) as number:
            accumulators = calls.Accumulators(k, tile, tile.rows, calls.Unrolling.of(tile, run))
            ahead = calls.Prefetcher(*self._ahead(number, tile.rows)) if product.column_blocks != 1 else None
            with k.loop(count_of(product.taps)) as tap:
                starts = [start_of(row, tap) for row in range(tile.rows)]
                panel = self._panel(number) + tap * k.size(run * tile.step_size)
                accumulators.add_run(starts, panel, (k.constant(0), k.size(run)), ahead)
            for row, sums in enumerate(tile.microkernel.sums(accumulators.rows)):
                for vector, value in enumerate(sums):
                    k.symbols[product.row] = self.first_row + row
                    k.symbols[product.column] = number * tile.columns + vector * tile.lanes
                    evaluate(k, self.launch, product.epilogue, Lanes(product.column, tile.lanes), value)
