"""The numbers behind the compiler's choices. They were measured on AMD's Zen 3, and every target starts from them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """A change here alters which code is made, and how fast it is, but never what it means."""

    # The core, in vector instructions and cycles.
    multiply_adds_per_cycle: int = 2
    loads_per_cycle: int = 2
    multiply_add_latency: float = 4.5
    cycles_per_load: float = 0.03  # what a load costs even when it overlaps the arithmetic

    # Memory, as one core sees it.
    cache_line_bytes: int = 64
    cycles_per_l2_line: float = 0.25
    cycles_per_far_line: float = 1.0  # from beyond the second-level cache, with prefetching
    memory_bytes_per_cycle: int = 6
    unhidden_share: float = 0.3  # of the shorter of arithmetic and reading, when they overlap
    prefetch_vectors: int = 32  # how far ahead a single stream asks for its lines
    l2_per_block: int = 4  # the cache is this many times a block of panels, to hold the next one and the rows too
    l2_per_rows: int = 2
    panel_reading_rows: int = 8  # reading a GEMM's panels takes as long as multiplying these

    # The GEMM's register tile.
    most_tile_vectors: int = 4
    most_tile_rows: int = 8  # rows a power of two apart share a set of the first-level cache, which has no more ways
    block_tile_vectors: int = 2  # with weights in blocks, where each sum takes two registers
    cheap_tile_rows: int = 6
    cycles_per_further_row: float = 0.15
    panel_cache_share: float = 0.6  # of the second-level cache, which a panel may take and still stay there
    typical_columns: int = 64  # what a symbolic number of columns is taken for
    tile_overhead_steps: int = 6  # starting and storing a tile takes as long as these

    # A GEMM this shallow, with an epilogue this simple, gets its own copy of the microkernel, since a call would show.
    most_inline_steps: int = 192
    most_inline_cost: int = 24
    least_inline_tiles: int = 16

    # Convolution.
    typical_side: int = 256  # what a symbolic height or width is taken for
    few_channels: int = 16  # with fewer, a pixel is too short a run for an indirect convolution
    widest_shuffled_group: int = 8  # channels, up to which the depthwise kernel takes a grouped convolution
    depthwise_registers: int = 16  # for a strip's accumulators, as many weights, and one input
    winograd_input_cycles: int = 7  # to transform one vector at one point
    winograd_output_cycles: int = 3
    winograd_least_gain: float = 1.25  # a smaller one is not worth the memory and the rounding
    winograd_band_bytes: int = 4 * 2**20  # of transformed patches, which then stay in the last-level cache
    winograd_least_band: int = 128  # patches, enough to repay reading the weights again

    # Threads.
    work_per_task: int = 40_000  # operations on one element, which repay waking another thread
    tasks_per_thread: int = 16
