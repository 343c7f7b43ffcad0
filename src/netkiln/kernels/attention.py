"""Attention as one kernel. The scores of a few queries at a time stay in the cache, from one product to the next.

As in FlashAttention (Dao et al., 2022), no matrix of all queries by all keys is stored, and the softmax's division
waits for the second product. Unlike there, a row of scores is whole, so the softmax is not online.

A unit of work is a block of one head's queries. It packs its KV head for the microkernel, unless the queries are so
few, as in decoding, that reading it in place is quicker. Keys that none of its queries' bands reach are skipped.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from netkiln.base.dtypes import BOOL, FLOAT32
from netkiln.base.lazy import cached_property
from netkiln.base.limits import MAX_SIZE
from netkiln.ir import Size, Symbol, dim
from netkiln.kernels.core.accumulator import Accumulator
from netkiln.kernels.core.evaluate import Lanes, evaluate, first_lanes
from netkiln.kernels.core.formula import Formula, Index
from netkiln.kernels.core.launch import THREADS, Launch
from netkiln.kernels.core.loops import Indices, count_of, for_each_vector, set_indices, share, split_index
from netkiln.kernels.gemm.calls import apply_epilogue, strided_rows_product
from netkiln.kernels.gemm.tile import Tile
from netkiln.kernels.transpose import for_each_transposed
from netkiln.lang import Expr, Kernel, Pointer, greater_of, lesser_of, multiply_add, select
from netkiln.lang.functions import exp_of_nonpositive
from netkiln.ops.attention import Band

_ROWS = 24  # queries whose scores are kept at once
_FEW_QUERIES = 2  # up to here, packing keys and values costs more than it saves
_UNITS_PER_THREAD = 6
_LINE = 16  # floats in a cache line
_SOFTMAX_COST = 10  # for each score, in the units of `Formula.cost`
_PACKING_COST = 4  # as many queries as take as long
_INTERLEAVED = 4  # vectors; one alone leaves the CPU waiting for each step of its exponential
_SEEN = Symbol("seen")  # stands for a number of keys of which nothing is known


@dataclass(frozen=True)
class HeadGroups:
    """Grouped-query attention (Ainslie et al., 2023): neighbours along the last batch index share a KV head."""

    kv_head: Index
    heads_per_kv_head: Size


@dataclass(frozen=True)
class Mask:
    """What is added to the logits: a bias, and -inf outside the band."""

    band: Band | None
    offset: Formula | None  # a head's first query stands at this key
    bias: Formula | None
    zero_masked_rows: bool  # whether a query with every key masked gives zeros, and not NaN


@dataclass(frozen=True)
class Attention:
    batch: Indices
    query: Index
    key: Index
    depth: Index  # within a query or a key
    column: Index  # within a value
    groups: HeadGroups | None
    queries: Formula
    keys: Formula
    values: Formula
    logits: Formula  # from a score
    mask: Mask | None
    weights: Formula | None  # from a result of the softmax, if anything more is done to it
    epilogue: Formula
    key_tile: Tile
    value_tile: Tile

    @cached_property
    def blocks(self) -> Size:
        """Each packs the keys and values again, so there are only as many as keep the threads busy."""
        wanted = dim.ceil_div((THREADS.dim - 1) * _UNITS_PER_THREAD, count_of(self.batch))
        return dim.maximum(dim.minimum(wanted, self.query.extent // (2 * _ROWS)), 1)

    @property
    def units(self) -> Size:
        return count_of(self.batch) * self.blocks

    @property
    def work(self) -> Size:
        per_score = (self.depth.extent + self.column.extent) // 2 + self.logits.cost + _SOFTMAX_COST
        return count_of(self.batch) * (self.query.extent + _PACKING_COST) * self.key.extent * per_score

    @property
    def key_panels(self) -> Size:
        return dim.ceil_div(self.key.extent, self.key_tile.columns)

    @property
    def value_panels(self) -> Size:
        return dim.ceil_div(self.column.extent, self.value_tile.columns)

    @property
    def query_stride(self) -> Size:
        return dim.ceil_div(self.depth.extent, _LINE) * _LINE

    @property
    def score_stride(self) -> Size:
        return self.key_panels * self.key_tile.columns + (_INTERLEAVED + 1) * _LINE

    @property
    def scratch_sizes(self) -> list[Size]:
        keys = self.key_panels * self.key_tile.columns * self.depth.extent
        values = self.value_panels * self.value_tile.columns * self.key.extent
        return [keys, values, _ROWS * self.query_stride, _ROWS * self.score_stride]

    @property
    def scratch_bytes(self) -> Size:
        return sum(self.scratch_sizes) * FLOAT32.itemsize

    def emit(self, k: Kernel, launch: Launch) -> None:
        head = _Head(self, k, launch)
        with launch.units() as unit:
            batch, block = split_index(k, unit, [count_of(self.batch), self.blocks])
            set_indices(k, self.batch, batch)
            if groups := self.groups:
                k.symbols[groups.kv_head] = k.size(self.batch[-1].at // dim.maximum(groups.heads_per_kv_head, 1))
            if self.mask and self.mask.offset:
                head.offset = head.evaluate(self.mask.offset)
            start, count = self._queries_of(k, block)
            head.by_query_count(few=lambda: None, many=head.pack)
            with k.loop(start + count, start, _ROWS) as first:
                head.attend(first, lesser_of(start + count - first, _ROWS))

    @property
    def skips_keys(self) -> bool:
        return bool(self.mask and self.mask.band and not self.weights)

    def _queries_of(self, k: Kernel, block: Expr) -> tuple[Expr, Expr]:
        queries, blocks = k.size(self.query.extent), k.size(self.blocks)
        if not self.skips_keys:
            return share(queries, blocks, block)
        # What is skipped depends on the queries that go together, which must not depend on the threads.
        start, count = share(k.size(dim.ceil_div(self.query.extent, _ROWS)), blocks, block)
        return start * _ROWS, lesser_of(count * _ROWS, queries - start * _ROWS)


class _Head:
    """One thread's memory for a head, and the steps that fill it."""

    def __init__(self, kernel: Attention, k: Kernel, launch: Launch) -> None:
        self.kernel, self.k, self.launch = kernel, k, launch
        self.lanes = k.target.lanes()
        self.evaluate = partial(evaluate, k, launch)
        self.zero = k.constant(0, FLOAT32, self.lanes)
        starts = accumulate(kernel.scratch_sizes[:-1], operator.add, initial=0)
        self.keys, self.values, self.queries, self.scores = (launch.scratch(FLOAT32) + k.size(n) for n in starts)
        self.row_maxima, self.scales = k.stack(FLOAT32, _ROWS), k.stack(FLOAT32, _ROWS)
        self.sums = k.stack(FLOAT32, _ROWS * kernel.value_tile.columns)
        self.first = self.rows = self.offset = k.constant(0)
        self.span: tuple[Expr, Expr] | None = None  # of the keys that the current queries may see, if not all

    def by_query_count(self, *, few: Callable[[], None], many: Callable[[], None]) -> None:
        queries = self.kernel.query.extent
        if dim.bounds(queries)[0] <= _FEW_QUERIES:
            with self.k.when(self.k.size(queries) <= _FEW_QUERIES):
                few()
        if dim.bounds(queries)[1] > _FEW_QUERIES:
            with self.k.when(self.k.size(queries) > _FEW_QUERIES):
                many()

    def pack(self) -> None:
        k, kernel = self.k, self.kernel

        def writer(panels: Pointer, step: Index, column: Index, tile: Tile) -> Callable[[Lanes, Expr], None]:
            size = step.extent * tile.columns
            if column.extent % tile.columns != 0:  # what was there before may be denormal, which is slow
                with k.loop(size, step=self.lanes) as offset, k.when(k.size(column.extent % tile.columns) > 0):
                    (panels + k.size(column.extent // tile.columns * size) + offset).store(self.zero)
            panel = column.dim // tile.columns
            place = panel * size + step.dim * tile.columns + (column.dim - panel * tile.columns)
            return lambda lanes, value: (panels + k.size(place)).store(value)

        write_key = writer(self.keys, kernel.depth, kernel.key, kernel.key_tile)
        for_each_transposed(k, partial(self.evaluate, kernel.keys), write_key, (kernel.depth, kernel.key), FLOAT32)
        write_value = writer(self.values, kernel.key, kernel.column, kernel.value_tile)
        with k.loop(kernel.key.extent) as k.symbols[kernel.key]:
            for_each_vector(k, kernel.column, self.lanes, lambda v: write_value(v, self.evaluate(kernel.values, v)))

    def attend(self, first: Expr, rows: Expr) -> None:
        k, kernel, self.first, self.rows = self.k, self.kernel, first, rows
        if kernel.skips_keys and kernel.mask and kernel.mask.band:
            self.span = self._span_of(kernel.mask.band)
        with self._each_row() as row:
            query = self.queries + row * k.size(kernel.query_stride)
            self._along(kernel.depth, query, lambda place, lanes: place.store(self.evaluate(kernel.queries, lanes)))
        self.by_query_count(few=self._score_in_place, many=self._score_packed)
        self._softmax()
        with k.loop(kernel.value_panels) as panel:
            self.by_query_count(few=partial(self._weigh_in_place, panel), many=partial(self._weigh_packed, panel))
            apply_epilogue(self.launch, kernel.epilogue, kernel.value_tile, kernel.column, panel, self._each_sum)

    def _span_of(self, band: Band) -> tuple[Expr, Expr]:
        """In whole panels, and at least one, so that a query that sees nothing is treated as ever."""
        keys, width = self.k.size(self.kernel.key.extent), self.kernel.key_tile.columns
        own, last_panel = self.offset + self.first, greater_of(keys - 1, 0) // width

        def panel_of(key: Expr) -> Expr:
            return lesser_of(greater_of(key, 0) // width, last_panel)

        low = self.k.constant(0) if band.behind is None else panel_of(own - min(band.behind, MAX_SIZE))
        high = last_panel if band.ahead is None else panel_of(own + self.rows - 1 + min(band.ahead, MAX_SIZE))
        return low * width, lesser_of((greater_of(high, low) + 1) * width, keys)

    @property
    def _keys(self) -> tuple[Expr | Size, Expr | Size]:
        """As a loop takes them: the end, and the start."""
        return self.span[::-1] if self.span else (self.kernel.key.extent, 0)

    @contextmanager
    def _each_row(self) -> Iterator[Expr]:
        with self.k.loop(self.rows) as row:
            self.k.symbols[self.kernel.query] = self.first + row
            yield row

    def _along(self, index: Index, start: Pointer, body: Callable[[Pointer, Lanes], object]) -> None:
        span = self.span if index is self.kernel.key else None
        for_each_vector(self.k, index, self.lanes, lambda lanes: body(start + self.k.symbols[index], lanes), span)

    def _scores_of(self, row: Expr) -> Pointer:
        return self.scores + row * self.k.size(self.kernel.score_stride)

    def _score_packed(self) -> None:
        k, kernel, tile = self.k, self.kernel, self.kernel.key_tile
        multiply = strided_rows_product(k.module, tile, kernel.depth.extent)
        depth, *strides = map(k.size, (kernel.depth.extent, kernel.query_stride, kernel.score_stride))
        with k.loop(*self._keys, tile.columns) as key:
            k.call(multiply, self.queries, self.keys + key * depth, self.scores + key, self.rows, depth, *strides)

    def _score_in_place(self) -> None:
        k, kernel = self.k, self.kernel

        def include(query: Pointer, lanes: Lanes) -> None:
            total.include(query.load(self.lanes) * self.evaluate(kernel.keys, lanes), lanes.mask)

        with self._each_row() as row, k.loop(*self._keys) as k.symbols[kernel.key]:
            total = Accumulator(k, "add", FLOAT32, self.lanes, 1)
            self._along(kernel.depth, self.queries + row * k.size(kernel.query_stride), include)
            self._scores_of(row)[k.symbols[kernel.key]] = total.overall

    def _masking(self, mask: Mask, lanes: Lanes) -> Expr:
        """What the mask adds to a vector of the current query's logits."""
        k, added = self.k, self.evaluate(mask.bias, lanes) if mask.bias else None
        if mask.band:
            behind, ahead = mask.band
            own_lane = self.offset + k.symbols[self.kernel.query] - k.symbols[self.kernel.key]
            inside = k.constant(True, BOOL, self.lanes)
            if ahead is not None:
                inside &= first_lanes(k, own_lane + min(ahead, MAX_SIZE) + 1, self.lanes)
            if behind is not None:
                inside &= ~first_lanes(k, own_lane - min(behind, MAX_SIZE), self.lanes)
            outside = select(inside, self.zero, -math.inf)
            added = outside if added is None else added + outside
        assert added is not None
        return added

    def _sees_a_key(self, mask: Mask) -> Expr:
        """The logits cannot tell: a masked one may be NaN, and one that is not masked may be -inf."""
        seen = self.k.variable(self.k.constant(False, BOOL))

        def look(lanes: Lanes) -> None:
            unmasked = ~self._masking(mask, lanes).equals(-math.inf)
            seen.value |= (unmasked if lanes.mask is None else unmasked & lanes.mask).fold_lanes(operator.or_)

        for_each_vector(self.k, self.kernel.key, self.lanes, look)
        return seen.value

    def _softmax(self) -> None:
        """Leaves the division to `scales`. Each pass takes all rows, so that the CPU overlaps their waits."""
        k, kernel, wide = self.k, self.kernel, self.lanes * _INTERLEAVED

        def find_maximum(place: Pointer, lanes: Lanes) -> None:
            logit = self.evaluate(kernel.logits, lanes, place.load(self.lanes))
            if kernel.mask:
                logit += self._masking(kernel.mask, lanes)
            logit = logit if lanes.mask is None else select(lanes.mask, logit, -math.inf)
            place.store(logit)
            maxima.value = greater_of(maxima.value, logit)  # a NaN is missed here, but reaches the sum

        def adjust(weights: Formula, place: Pointer, lanes: Lanes) -> None:
            place.store(self.evaluate(weights, lanes, place.load(self.lanes) * scale))

        with self._each_row() as row:
            maxima = k.variable(k.constant(-math.inf, FLOAT32, self.lanes))
            self._along(kernel.key, self._scores_of(row), find_maximum)
            (self._scores_of(row) + k.size(self._keys[0])).store(k.constant(-math.inf, FLOAT32, wide))
            self.row_maxima[row] = maxima.value.fold_lanes(greater_of)
        with self._each_row() as row:
            row_maximum = self.row_maxima[row]
            total = Accumulator(k, "add", FLOAT32, wide, 1)
            with k.loop(*self._keys, wide) as key:
                place = self._scores_of(row) + key
                weight = exp_of_nonpositive(place.load(wide) - row_maximum)
                place.store(weight)
                total.include(weight)
            self.scales[row] = 1.0 / greater_of(total.overall, 1.0)  # it is less only if there are no keys
            if kernel.mask and kernel.mask.zero_masked_rows:
                with k.when(~(row_maximum > -math.inf), likely=False), k.when(~self._sees_a_key(kernel.mask)):
                    self.scales[row] = 0.0
        if kernel.weights:
            with self._each_row() as row:
                scale, self.scales[row] = self.scales[row], 1.0
                self._along(kernel.key, self._scores_of(row), partial(adjust, kernel.weights))

    def _weigh_packed(self, panel: Expr) -> None:
        k, kernel, tile = self.k, self.kernel, self.kernel.value_tile
        multiply = strided_rows_product(k.module, tile, _SEEN.dim if self.span else kernel.key.extent)
        keys, stop, start, *strides = map(k.size, (kernel.key.extent, *self._keys, kernel.score_stride, tile.columns))
        values = self.values + (panel * keys + start) * tile.columns
        k.call(multiply, self.scores + start, values, self.sums, self.rows, stop - start, *strides)

    def _weigh_in_place(self, panel: Expr) -> None:
        k, kernel, tile = self.k, self.kernel, self.kernel.value_tile
        is_even = kernel.column.extent % tile.columns == 0
        with self._each_row() as row:
            accumulators = {offset: k.variable(self.zero) for offset in range(0, tile.columns, self.lanes)}
            with k.loop(*self._keys) as k.symbols[kernel.key]:
                weight = self._scores_of(row)[k.symbols[kernel.key]]
                for offset, total in accumulators.items():
                    column = panel * tile.columns + offset
                    left = k.size(kernel.column.extent) - column
                    # What all lanes share is loaded whatever the mask, so an empty vector must start in bounds too.
                    k.symbols[kernel.column] = column if is_even else select(left > 0, column, 0)
                    lanes = Lanes(kernel.column, self.lanes, None if is_even else first_lanes(k, left, self.lanes))
                    total.value = multiply_add(weight, self.evaluate(kernel.values, lanes), total.value)
            for offset, total in accumulators.items():
                (self.sums + (row * tile.columns + offset)).store(total.value)

    def _each_sum(self) -> Iterator[tuple[Pointer, Expr]]:
        mask, columns = self.kernel.mask, self.kernel.value_tile.columns
        with self._each_row() as row:
            sums, scale = self.sums + row * columns, self.scales[row]
            if mask and mask.zero_masked_rows:
                with self.k.when(scale.equals(0.0), likely=False):  # the sums are NaN, which no scale mends
                    sums.store(self.k.constant(0, FLOAT32, columns))
            yield sums, scale
