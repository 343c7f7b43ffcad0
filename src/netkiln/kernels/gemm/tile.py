"""The matrix-multiply core: a tile of sums, held in registers. Every dense product and convolution runs on it."""

from dataclasses import dataclass
from enum import Enum, auto

from netkiln.base.dtypes import FLOAT32, INT32, DType, is_float
from netkiln.ir import Size, dim
from netkiln.lang import Expr, Kernel, Pointer, Target, multiply_add
from netkiln.lang.casts import cast
from netkiln.lang.dot import add_dot, has_signed_dot, has_vnni, regrouped

UNROLL = 4
_CACHE_LINE = 64
_MOST_ROWS = 8  # rows a power of two apart share a set of the first-level cache, which may have no more ways


def _multiplies_by_lane(target: Target, dtype: DType) -> bool:
    """NEON multiplies by any lane of a register, so one load brings a row's values for several steps."""
    return target.architecture == "aarch64" and dtype == FLOAT32 and target.lanes(dtype) == UNROLL


@dataclass(frozen=True)
class Factors:
    """What is multiplied. Short numbers come `group` to a step, which fills 32 bits of the left, and sum in 32 bits.

    A right that is shorter than the left is widened as it is loaded.
    """

    left: DType
    right: DType
    group: int = 1
    merged: int = 1  # how many steps may be summed in 16 bits, which spares widening each

    @property
    def sums(self) -> DType:
        return self.left if self.group == 1 else FLOAT32 if is_float(self.left) else INT32

    @property
    def left_bytes(self) -> int:
        return self.group * self.left.itemsize

    @property
    def right_bytes(self) -> int:
        return self.group * self.right.itemsize

    def spare_registers(self, target: Target) -> int:
        """For a value of the left, and for what a step computes on the way if it is not one instruction."""
        has_dot = is_float(self.left) or has_signed_dot(target) or (self.group == 4 and has_vnni(target))
        if self.group == 1 or has_dot:
            return 1
        return 2 + self.merged if self.group == 4 else 2


@dataclass(frozen=True)
class Tile:
    factors: Factors
    rows: int
    vectors: int
    lanes: int

    @property
    def dtype(self) -> DType:
        return self.factors.sums

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def step_bytes(self) -> int:
        """Of a panel."""
        return self.columns * self.factors.right_bytes

    def prefetch_streams(self, tiles: int) -> int:
        """How many it takes for `tiles` that use one panel to fetch another meanwhile."""
        return -(-UNROLL * self.step_bytes // (_CACHE_LINE * max(tiles, 1)))

    def prefetch_step(self, tiles: Size, streams: int) -> Size:
        return dim.minimum(dim.ceil_div(UNROLL * self.step_bytes // streams, tiles), _CACHE_LINE)

    @staticmethod
    def choose(target: Target, factors: Factors, rows: Size, depth: Size, columns: Size) -> "Tile":
        """The tile with the fewest cycles for each useful sum, on a core that starts two loads and two products."""
        dtype, lanes = factors.sums, target.lanes(factors.sums)

        def with_vectors(vectors: int) -> Tile:
            for_panel = vectors * factors.merged
            free = target.registers - for_panel - factors.spare_registers(target)
            most = min(free // (vectors + _multiplies_by_lane(target, dtype)), _MOST_ROWS, max(dim.bounds(rows)[1], 1))
            return Tile(factors, int(most), vectors, lanes)

        def cost(tile: Tile) -> float:
            width = columns if isinstance(columns, int) and columns else 64
            height = rows / -(-rows // tile.rows) if isinstance(rows, int) and rows else tile.rows
            loads, latency = height + tile.vectors, 4.5
            cycles = max(height * tile.vectors / 2, loads / 2, latency) + loads * 0.03 + max(tile.rows - 6, 0) * 0.15
            # The panel streams through the second-level cache, or from farther if it does not fit there.
            fits = dim.bounds(depth)[0] * tile.columns * factors.right.itemsize <= target.l2_bytes * 0.6
            cycles += tile.step_bytes / _CACHE_LINE * (0.25 if fits else 1.0)
            return cycles * -(-width // tile.columns) / height

        return min(map(with_vectors, (1, 2, 3, 4)), key=cost)


class Run(Enum):
    """How the steps of a run divide into unrolled ones."""

    SHORT = auto()  # none is unrolled. LLVM would schedule a loop of two trips so that it runs out of registers
    EVEN = auto()
    UNEVEN = auto()

    @staticmethod
    def of(steps: Size) -> "Run":
        return Run.SHORT if dim.bounds(steps)[1] < 3 * UNROLL else Run.EVEN if steps % UNROLL == 0 else Run.UNEVEN


class Prefetcher:
    """Walks through memory that will be needed soon, `step` bytes for every `UNROLL` steps of a tile.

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

    def __init__(self, k: Kernel, tile: Tile, rows: int) -> None:
        self.k, self.tile = k, tile
        self._zero = k.constant(0, tile.dtype, tile.lanes)
        self.rows = [[k.variable(self._zero) for _ in range(tile.vectors)] for _ in range(rows)]

    def add_run(
        self, starts: list[Pointer], panel: Pointer, span: tuple[Expr, Expr], kind: Run, ahead: Prefetcher | None
    ) -> None:
        """Adds the steps in `span`, which starts at a multiple of `UNROLL`."""
        start, stop = span
        whole = {Run.SHORT: start, Run.EVEN: stop, Run.UNEVEN: stop & -UNROLL}[kind]
        if kind is not Run.SHORT:
            with self.k.loop(whole, start, UNROLL) as step:
                if ahead:
                    ahead.advance()
                self.add_steps(starts, panel, step, UNROLL)
        if kind is not Run.EVEN:
            with self.k.loop(stop, whole) as step:
                self.add_steps(starts, panel, step, 1)

    def add_steps(self, starts: list[Pointer], panel: Pointer, first: Expr, count: int) -> None:
        tile = self.tile
        by_lane = count == UNROLL and _multiplies_by_lane(self.k.target, tile.dtype)
        loaded = [(start + first).load(UNROLL) for start in starts if by_lane]
        for step in range(0, count, tile.factors.merged):
            steps = [first + each for each in range(step, min(step + tile.factors.merged, count))]
            columns = [[self._weights(panel, each, vector) for each in steps] for vector in range(tile.vectors)]
            for row, totals in enumerate(self.rows):
                values = (
                    [loaded[row].shuffle([step] * UNROLL)] if by_lane else [self._spread(starts[row], n) for n in steps]
                )
                for weights, total in zip(columns, totals, strict=True):
                    if tile.factors.group == 1:
                        total.value = multiply_add(values[0], weights[0], total.value)
                    else:
                        total.value = add_dot(total.value, *zip(values, weights, strict=True))

    def _weights(self, panel: Pointer, step: Expr, vector: int) -> Expr:
        tile, factors = self.tile, self.tile.factors
        weights = (panel + (step * tile.columns + vector * tile.lanes) * factors.group).load(tile.lanes * factors.group)
        return cast(weights, factors.left) if factors.right.itemsize < factors.left.itemsize else weights

    def _spread(self, row: Pointer, step: Expr) -> Expr:
        """A row's part of a step, repeated for each lane."""
        group = self.tile.factors.group
        if group == 1:
            return row[step]
        return regrouped(regrouped((row + step * group).load(group), INT32).splat(self.tile.lanes), row.dtype)

    def flush(self, sums: Pointer, stride: Expr | int, adding: bool = False) -> None:
        """Moves the sums to memory, where rows are `stride` apart."""
        for row, totals in enumerate(self.rows):
            for vector, total in enumerate(totals):
                place = sums + stride * row + vector * self.tile.lanes
                place.store(place.load(self.tile.lanes) + total.value if adding else total.value)
                total.value = self._zero
