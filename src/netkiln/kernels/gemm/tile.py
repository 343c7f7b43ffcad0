"""The register tile: a microkernel's rows and vectors for one GEMM, and the cost model that picks them."""

from dataclasses import dataclass

from netkiln.base.dtypes import DType
from netkiln.ir import Size, dim
from netkiln.kernels.gemm.microkernel import Microkernel
from netkiln.lang import Target


@dataclass(frozen=True, repr=False)
class Tile:
    microkernel: Microkernel
    rows: int
    vectors: int
    lanes: int

    def __repr__(self) -> str:
        return f"{self.rows}x{self.columns} {self.microkernel}"

    @property
    def dtype(self) -> DType:
        return self.microkernel.accumulator

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def step_size(self) -> int:
        """The elements of a panel that one step reads."""
        return self.microkernel.panel_step(self.columns)

    @property
    def step_bytes(self) -> int:
        return self.step_size * self.microkernel.right.itemsize

    @property
    def unrolled_bytes(self) -> int:
        return self.microkernel.unroll * self.step_bytes

    def prefetch_streams(self, target: Target, tiles: int) -> int:
        """How many it takes for `tiles` that use one panel to fetch another meanwhile."""
        return -(-self.unrolled_bytes // (target.tuning.cache_line_bytes * max(tiles, 1)))

    def prefetch_step(self, target: Target, tiles: Size, streams: int) -> Size:
        return dim.minimum(dim.ceil_div(self.unrolled_bytes // streams, tiles), target.tuning.cache_line_bytes)


def choose_tile(target: Target, microkernel: Microkernel, *, rows: Size, depth: Size, columns: Size) -> Tile:
    """The tile that takes the fewest cycles for one step of one whole row."""
    tuning = target.tuning

    def with_vectors(vectors: int) -> Tile:
        most = min(microkernel.most_rows(target, vectors), tuning.most_tile_rows, max(dim.bounds(rows)[1], 1))
        return Tile(microkernel, int(most), vectors, target.lanes(microkernel.accumulator))

    def cost(tile: Tile) -> float:
        width = columns if isinstance(columns, int) and columns else tuning.typical_columns
        height = rows / -(-rows // tile.rows) if isinstance(rows, int) and rows else tile.rows  # as they are dealt
        loads = height + tile.vectors
        multiplying = height * tile.vectors / tuning.multiply_adds_per_cycle
        cycles = max(multiplying, loads / tuning.loads_per_cycle, tuning.multiply_add_latency)
        cycles += loads * tuning.cycles_per_load
        cycles += max(tile.rows - tuning.cheap_tile_rows, 0) * tuning.cycles_per_further_row
        # The panel streams through the second-level cache, or from farther if it does not fit there.
        panel_bytes = dim.bounds(depth)[0] * tile.columns * microkernel.right.itemsize
        fits = panel_bytes <= target.l2_bytes * tuning.panel_cache_share
        lines = tile.step_bytes / tuning.cache_line_bytes
        cycles += lines * (tuning.cycles_per_l2_line if fits else tuning.cycles_per_far_line)
        return cycles * -(-width // tile.columns) / height

    return min(map(with_vectors, range(1, tuning.most_tile_vectors + 1)), key=cost)
