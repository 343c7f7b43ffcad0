"""The kernels behind `CACHED_ATTENTION`: append to the KV cache, attend to parts of it, and merge the parts.

A page holds its keys and values as the GEMM's panels, so nothing is packed again. A unit of work takes a few tokens
and all the query heads of one KV head, and visits only the pages that they see, with FlashAttention's online softmax
(Dao et al., 2022). Where tokens are few, the pages are split among units, as in Flash-Decoding (Dao et al., 2023).
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, INT64, UINT8, DType
from netkiln.base.limits import MAX_SIZE
from netkiln.base.state import PAGE_POSITIONS
from netkiln.ir import Size, Symbol, dim
from netkiln.kernels.core.evaluate import Lanes, evaluate, first_lanes
from netkiln.kernels.core.formula import Formula, Index
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.core.loops import for_each_vector, set_indices, share, split_index
from netkiln.kernels.gemm.calls import strided_rows_product
from netkiln.kernels.gemm.tile import Tile
from netkiln.lang import Expr, Kernel, Pointer, greater_of, lesser_of, multiply_add, select
from netkiln.lang.casts import cast
from netkiln.lang.functions import exp_of_nonpositive, tanh
from netkiln.ops.kv_cache import SPAN, Scoring

_ROWS = 24  # of queries in a unit, unless one token has more
_PAGES_PER_PART = 4
_MOST_PARTS = 32
_LINE = 16  # floats in a cache line
_INTERLEAVED = 4  # vectors; one alone leaves the CPU waiting for each step of its exponential
_LOWEST = dtypes.finite_range(FLOAT32)[0]  # the maximum of no logits. With -inf, their weights would be NaN
_FILLED = Symbol("filled", 0, PAGE_POSITIONS)  # the positions of a page that a unit sees


class PageLayout(NamedTuple):
    """One layer's share of a page: for each KV head, the panels of its transposed keys and then those of its values."""

    heads: int
    kv_heads: int
    depth: int
    columns: int
    key_tile: Tile
    value_tile: Tile

    @property
    def dtype(self) -> DType:
        return self.key_tile.microkernel.right

    @property
    def padded_columns(self) -> int:
        return -(-self.columns // self.value_tile.columns) * self.value_tile.columns

    @property
    def head_size(self) -> int:
        return PAGE_POSITIONS * (self.depth + self.padded_columns)

    @property
    def nbytes(self) -> int:
        return self.kv_heads * self.head_size * self.dtype.itemsize

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def unit_tokens(self) -> int:
        return max(_ROWS // self.group, 1)

    @property
    def part_size(self) -> int:
        """A part's result is the weighted values, the largest logit, and the sum of the weights."""
        return self.padded_columns + _LINE

    def parts(self, tokens: Size, sequences: Size, pages: Size) -> Size:
        """The threads have no say in it, so that the results do not depend on their number."""
        wanted = dim.clamp(dim.ceil_div(pages, _PAGES_PER_PART), 1, _MOST_PARTS)
        return dim.maximum(wanted * dim.at_least(sequences * self.unit_tokens, tokens), 1)


@dataclass(frozen=True)
class Cache:
    """Where a layer finds its pages. The last three are operands."""

    layout: PageLayout
    sequences: Size
    pages: Size
    spans: int
    sessions: int
    offset: int  # of this layer within a page, in bytes

    def span(self, launch: Launch, sequence: Expr) -> tuple[Expr, Expr]:
        """Its first token, and the positions before that."""
        span = launch.operand(self.spans, INT64) + sequence * SPAN
        return span[0], span[1]

    def keys(self, launch: Launch, sequence: Expr, page: Expr, kv_head: Expr) -> Pointer:
        k = page.k
        address = launch.operand(self.sessions, INT64)[sequence * k.size(self.pages + SPAN) + page + SPAN]
        layer = k.pointer(address + launch.operand(self.offset, INT64).load(), self.layout.dtype)
        return layer + kv_head * self.layout.head_size


@dataclass(frozen=True)
class AppendKV:
    cache: Cache
    token: Index
    kv_head: Index
    depth: Index
    column: Index
    keys: Formula
    values: Formula
    scratch_bytes = 0

    @property
    def units(self) -> Size:
        return self.token.extent

    @property
    def work(self) -> Size:
        return self.units * self.kv_head.extent * self.depth.extent * (self.keys.cost + self.values.cost)

    def emit(self, k: Kernel, launch: Launch) -> None:
        layout, width = self.cache.layout, k.target.lanes()
        key_columns, value_columns = layout.key_tile.columns, layout.value_tile.columns

        def stored(formula: Formula, lanes: Lanes) -> Expr:
            x, (low, high) = evaluate(k, launch, formula, lanes), dtypes.finite_range(layout.dtype)
            return x if layout.dtype == FLOAT32 else cast(lesser_of(greater_of(x, low), high), layout.dtype)

        def write_key(lanes: Lanes) -> None:
            panel = keys + slot // key_columns * (layout.depth * key_columns)
            first, x = panel + (k.symbols[self.depth] * key_columns + slot % key_columns), stored(self.keys, lanes)
            if lanes.count == 1:
                first.store(x)
            else:
                first.scatter(k.lane_numbers(lanes.count) * key_columns, x, lanes.mask)

        def write_value(lanes: Lanes) -> None:
            column = k.symbols[self.column]
            panel = keys + PAGE_POSITIONS * (layout.depth + column // value_columns * value_columns)
            (panel + (slot * value_columns + column % value_columns)).store(stored(self.values, lanes))

        with launch.units() as token:
            k.symbols[self.token], sequence = token, k.variable(0)
            with k.loop(self.cache.sequences, 1) as later:
                sequence.value += (self.cache.span(launch, later)[0] <= token).to(INT64)
            first_token, past = self.cache.span(launch, sequence.value)
            position = past + token - first_token
            slot = position % PAGE_POSITIONS
            with k.loop(layout.kv_heads) as k.symbols[self.kv_head]:
                keys = self.cache.keys(launch, sequence.value, position // PAGE_POSITIONS, k.symbols[self.kv_head])
                for_each_vector(k, self.depth, width, write_key)
                for_each_vector(k, self.column, width, write_value)


@dataclass(frozen=True)
class PagedAttention:
    cache: Cache
    token: Index
    head: Index
    depth: Index
    parts: Size
    queries: Formula
    scoring: Scoring
    result: int  # the operand, of (tokens, heads, parts, `part_size`)

    @property
    def rows(self) -> int:
        return self.cache.layout.unit_tokens * self.cache.layout.group

    @property
    def blocks(self) -> Size:
        """At least as many as the sequences' tokens fill."""
        return self.token.extent // self.cache.layout.unit_tokens + self.cache.sequences

    @property
    def units(self) -> Size:
        return self.cache.layout.kv_heads * self.blocks * self.parts

    @property
    def work(self) -> Size:
        layout = self.cache.layout
        rows = self.token.extent * layout.heads + self.cache.sequences * layout.kv_heads * 4  # for reading them
        return rows * self.cache.pages * PAGE_POSITIONS * ((layout.depth + layout.columns) // 4)

    @property
    def scratch_sizes(self) -> list[int]:
        layout, statistics = self.cache.layout, -(-self.rows // _LINE) * _LINE
        by_row = PAGE_POSITIONS, layout.value_tile.columns, _LINE, layout.depth
        return [statistics, statistics, *(self.rows * size for size in by_row)]

    @property
    def scratch_bytes(self) -> Size:
        return (sum(self.scratch_sizes) + _LINE) * FLOAT32.itemsize

    def emit(self, k: Kernel, launch: Launch) -> None:
        size = self.cache.layout.unit_tokens
        with launch.units() as unit:
            kv_head, block, part = split_index(k, unit, [self.cache.layout.kv_heads, self.blocks, self.parts])
            sequence, first, count, left = k.variable(0), k.variable(0), k.variable(0), k.variable(block)
            with k.loop(self.cache.sequences) as each:
                is_last = (each + 1).equals(k.size(self.cache.sequences))
                following = self.cache.span(launch, select(is_last, each, each + 1))[0]
                start, stop = self.cache.span(launch, each)[0], select(is_last, k.size(self.token.extent), following)
                own = start + left.value * size
                with k.when((left.value >= 0) & (own < stop)):
                    sequence.value, first.value, count.value = each, own, lesser_of(stop - own, size)
                left.value -= (stop - start + (size - 1)) // size
            with k.when(count.value > 0):
                _Unit(self, launch, sequence.value, kv_head, first.value, count.value, part).emit()


class _Unit:
    """A row is one token's query for one head of the group."""

    def __init__(
        self,
        kernel: PagedAttention,
        launch: Launch,
        sequence: Expr,
        kv_head: Expr,
        first: Expr,
        count: Expr,
        part: Expr,
    ) -> None:
        self.kernel, self.launch, self.k, self.layout = kernel, launch, first.k, kernel.cache.layout
        self.sequence, self.kv_head, self.first, self.count, self.part = sequence, kv_head, first, count, part
        self.lanes, self.rows = self.k.target.lanes(), count * self.layout.group
        self.wide = min(self.lanes * _INTERLEAVED, PAGE_POSITIONS)
        sizes = kernel.scratch_sizes
        places = (launch.scratch(FLOAT32) + sum(sizes[:number]) for number in range(len(sizes)))
        self.maxima, self.rescales, self.scores, self.sums, self.totals, self.queries = places
        first_token, past = kernel.cache.span(launch, sequence)
        self.position = past + first - first_token

    @contextmanager
    def _each_row(self) -> Iterator[tuple[Expr, Pointer]]:
        """Yields its number, and its place in the result."""
        k, kernel, layout = self.k, self.kernel, self.layout
        with k.loop(self.count) as offset, k.loop(layout.group) as member:
            token = k.symbols[kernel.token] = self.first + offset
            head = k.symbols[kernel.head] = self.kv_head * layout.group + member
            place = ((token * layout.heads + head) * k.size(kernel.parts) + self.part) * layout.part_size
            yield offset * layout.group + member, self.launch.operand(kernel.result, FLOAT32) + place

    def emit(self) -> None:
        k, kernel, behind = self.k, self.kernel, self.kernel.scoring.behind
        self._start()
        stop = self.position + self.count
        lowest = k.constant(0) if behind is None else greater_of(self.position - min(behind, MAX_SIZE), 0)
        first_page, last_page = lowest // PAGE_POSITIONS, (stop - 1) // PAGE_POSITIONS
        start, pages = share(last_page + 1 - first_page, k.size(kernel.parts), self.part)
        with k.loop(first_page + start + pages, first_page + start) as page:
            keys, following = (
                kernel.cache.keys(self.launch, self.sequence, each, self.kv_head)
                for each in (page, lesser_of(page + 1, last_page))
            )
            self._score(keys, following)
            self._softmax(page * PAGE_POSITIONS)
            self._weigh(keys, following, lesser_of(stop - page * PAGE_POSITIONS, PAGE_POSITIONS))
        with self._each_row() as (row, result):
            result[self.layout.padded_columns] = self.maxima[row]
            result[self.layout.padded_columns + 1] = self._total(row).load(self.lanes).fold_lanes(operator.add)

    def _total(self, row: Expr) -> Pointer:
        return self.totals + row * _LINE

    def _start(self) -> None:
        k, kernel, zero = self.k, self.kernel, self.k.constant(0, FLOAT32, self.lanes)

        def copy_query(lanes: Lanes) -> None:
            query = evaluate(k, self.launch, kernel.queries, lanes) * kernel.scoring.scale
            (self.queries + (row * self.layout.depth + k.symbols[kernel.depth])).store(query)

        with k.loop(self.rows, step=self.lanes) as row:
            for statistic in (self.maxima, self.rescales):
                (statistic + row).store(k.constant(_LOWEST, FLOAT32, self.lanes))
        with self._each_row() as (row, result):
            for_each_vector(k, kernel.depth, self.lanes, copy_query)
            self._total(row).store(zero)
            with k.loop(self.layout.padded_columns, step=self.lanes) as column:
                (result + column).store(zero)

    def _multiply(
        self,
        tile: Tile,
        left: tuple[Pointer, int],
        panels: tuple[Pointer, Pointer],
        sums: tuple[Pointer, int],
        run: Size,
    ) -> None:
        """`left` and `sums` come with their strides. A lone tile fetches the second of `panels` meanwhile."""
        k, streams = self.k, tile.prefetch_streams(self.k.target, 1)
        step = select(self.rows <= tile.rows, k.constant(tile.unrolled_bytes), 0)
        ahead = panels[1].to(UINT8), step, k.constant(k.target.tuning.cache_line_bytes)
        sizes = self.rows, k.size(run), k.constant(left[1]), k.constant(sums[1])
        k.call(strided_rows_product(k.module, tile, run, streams), left[0], panels[0], sums[0], *sizes, *ahead)

    def _score(self, keys: Pointer, following: Pointer) -> None:
        tile, depth = self.layout.key_tile, self.layout.depth
        with self.k.loop(PAGE_POSITIONS, step=tile.columns) as key:
            panels = keys + key * depth, following + key * depth
            self._multiply(tile, (self.queries, depth), panels, (self.scores + key, PAGE_POSITIONS), depth)

    def _logits(self, scores: Expr, own_lane: Expr) -> Expr:
        """Whatever a page holds beyond the query's own position is dropped here."""
        k, (_, softcap, behind) = self.k, self.kernel.scoring
        is_seen = first_lanes(k, own_lane + 1, scores.lanes)
        if behind is not None:
            is_seen &= ~first_lanes(k, own_lane - min(behind, MAX_SIZE), scores.lanes)
        return select(is_seen, tanh(scores * (1 / softcap)) * softcap if softcap else scores, -math.inf)

    def _softmax(self, first_key: Expr) -> None:
        """Leaves the page's weights in `scores`, and in `rescales` the factors for what came before them."""
        k, lanes, wide = self.k, self.lanes, self.wide
        with self._each_row() as (row, _):
            own_key = self.position + k.symbols[self.kernel.token] - self.first - first_key
            largest = k.variable(k.constant(_LOWEST, FLOAT32, wide))
            with k.loop(PAGE_POSITIONS, step=wide) as key:
                place = self.scores + (row * PAGE_POSITIONS + key)
                logits = self._logits(place.load(wide), own_key - key)
                place.store(logits)
                largest.value = greater_of(largest.value, logits)  # a NaN is missed here, but reaches the sums
            self.rescales[row] = largest.value.fold_lanes(greater_of)
        with k.loop(self.rows, step=lanes) as row:
            before = (self.maxima + row).load(lanes)
            after = greater_of(before, (self.rescales + row).load(lanes))
            (self.maxima + row).store(after)
            (self.rescales + row).store(exp_of_nonpositive(before - after))
        with k.loop(self.rows) as row:
            total = k.variable(self._total(row).load(lanes) * self.rescales[row])
            with k.loop(PAGE_POSITIONS, step=wide) as key:
                place = self.scores + (row * PAGE_POSITIONS + key)
                weights = exp_of_nonpositive(place.load(wide) - self.maxima[row])
                place.store(weights)
                for start in range(0, wide, lanes):
                    total.value += weights.shuffle(range(start, start + lanes))
            self._total(row).store(total.value)

    def _weigh(self, keys: Pointer, following: Pointer, filled: Expr) -> None:
        k, tile = self.k, self.layout.value_tile
        k.symbols[_FILLED] = filled
        with k.loop(self.layout.padded_columns, step=tile.columns) as column:
            start = (column + self.layout.depth) * PAGE_POSITIONS
            panels = keys + start, following + start
            self._multiply(tile, (self.scores, PAGE_POSITIONS), panels, (self.sums, tile.columns), _FILLED.dim)
            with self._each_row() as (row, result):
                before, sums = (result + column).load(tile.columns), (self.sums + row * tile.columns).load(tile.columns)
                (result + column).store(multiply_add(before, self.rescales[row], sums))


@dataclass(frozen=True)
class MergeParts:
    layout: PageLayout
    token: Index
    head: Index
    column: Index
    parts: Size
    source: int  # the operand that `PagedAttention` wrote
    sinks: Formula | None
    epilogue: Formula
    scratch_bytes = 0

    @property
    def units(self) -> Size:
        return self.token.extent * self.head.extent

    @property
    def work(self) -> Size:
        return self.units * self.column.extent * (self.parts + self.epilogue.cost)

    def emit(self, k: Kernel, launch: Launch) -> None:
        size, statistics, weights = self.layout.part_size, self.layout.padded_columns, k.stack(FLOAT32, _MOST_PARTS)

        def merge(lanes: Lanes) -> None:
            sums = k.variable(k.constant(0, FLOAT32, lanes.count))
            with k.loop(self.parts) as part:
                own = (first + (part * size + k.symbols[self.column])).load(lanes.count)
                sums.value = multiply_add(own, weights[part], sums.value)
            evaluate(k, launch, self.epilogue, lanes, sums.value * scale)

        with launch.units() as unit:
            set_indices(k, (self.token, self.head), unit)
            first = launch.operand(self.source, FLOAT32) + unit * k.size(self.parts * size)
            sink = evaluate(k, launch, self.sinks) if self.sinks else k.constant(-math.inf, FLOAT32)
            largest = k.variable(sink)
            with k.loop(self.parts) as part:
                largest.value = greater_of(largest.value, first[part * size + statistics])
            total = k.variable(exp_of_nonpositive(sink - largest.value))
            with k.loop(self.parts) as part:
                weights[part] = exp_of_nonpositive(first[part * size + statistics] - largest.value)
                total.value += weights[part] * first[part * size + statistics + 1]
            scale = 1.0 / total.value
            for_each_vector(k, self.column, k.target.lanes(), merge)
