"""The loop along the depth, which runs a microkernel on a tile of accumulators."""

from enum import Enum, auto

from netkiln.ir import Size, dim
from netkiln.kernels.gemm.microkernel import UNROLL
from netkiln.kernels.gemm.tile import Tile
from netkiln.lang import Expr, Kernel, Pointer


class Unrolling(Enum):
    """How the steps of a run divide into unrolled ones."""

    NONE = auto()  # LLVM would schedule a loop of two trips so that it runs out of registers
    EVEN = auto()
    WITH_TAIL = auto()

    @staticmethod
    def of(steps: Size) -> "Unrolling":
        if dim.bounds(steps)[1] < 3 * UNROLL:
            return Unrolling.NONE
        return Unrolling.EVEN if steps % UNROLL == 0 else Unrolling.WITH_TAIL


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
        self,
        starts: list[Pointer],
        panel: Pointer,
        span: tuple[Expr, Expr],
        unrolling: Unrolling,
        prefetcher: Prefetcher | None,
    ) -> None:
        """Adds the steps in `span`, which starts at a multiple of `UNROLL`."""
        start, stop = span
        whole = {Unrolling.NONE: start, Unrolling.EVEN: stop, Unrolling.WITH_TAIL: stop & -UNROLL}[unrolling]
        if unrolling is not Unrolling.NONE:
            with self.k.loop(whole, start, UNROLL) as step:
                if prefetcher:
                    prefetcher.advance()
                self.add_steps(starts, panel, step, UNROLL)
        if unrolling is not Unrolling.EVEN:
            with self.k.loop(stop, whole) as step:
                self.add_steps(starts, panel, step, 1)

    def add_steps(self, starts: list[Pointer], panel: Pointer, first: Expr, count: int) -> None:
        self.tile.microkernel.add_steps(self.rows, starts, panel, first, count)

    def flush(self, sums: Pointer, stride: Expr | int, adding: bool = False) -> None:
        """Moves the sums to memory, where rows are `stride` apart."""
        for row, accumulators in enumerate(self.rows):
            for vector, accumulator in enumerate(accumulators):
                place = sums + stride * row + vector * self.tile.lanes
                place.store(place.load(self.tile.lanes) + accumulator.value if adding else accumulator.value)
                accumulator.value = self._zero
