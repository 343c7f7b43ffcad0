"""Winograd's convolution, F(4, 3) and its kin, which takes up to four times fewer multiplications.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). The picture is cut into overlapping
patches, and is taken a band of them at a time. One kernel transforms each patch to a few dozen points. The other runs
a GEMM with the transformed weights for each point, and transforms the sums back to a square of results.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from netkiln.base.dtypes import FLOAT32, INT32, INT64, UINT8
from netkiln.base.lazy import cached_property
from netkiln.ir import Size, dim
from netkiln.kernels.conv.cook_toom import Transform, output_transform_function
from netkiln.kernels.conv.winograd_range import magnitude, narrow_range_function
from netkiln.kernels.core.evaluate import Lanes
from netkiln.kernels.core.formula import Formula, Index, Load
from netkiln.kernels.core.launch import BAND, THREADS, Launch
from netkiln.kernels.core.loops import for_each_vector, share, split_index
from netkiln.kernels.gemm.calls import apply_epilogue, listed_rows_product, strided_rows_product
from netkiln.kernels.gemm.tile import Tile
from netkiln.lang import Expr, Kernel, Pointer, Target, greater_of, lesser_of

Corner = tuple[Expr, Expr, Expr]  # the position of a patch's first result

_LEAST_BLOCK_TILES = 4


@dataclass(frozen=True)
class Patches:
    """The input of a convolution, as patches."""

    transforms: tuple[Transform, Transform]  # down and across
    results: tuple[Size, Size, Size]  # pictures, and the height and width of the result
    pads: tuple[Size, Size]  # above and to the left
    bands: Size
    pixel: tuple[Index, Index, Index]
    channel: Index
    channels: Load  # the start of a pixel's
    zeros: int  # the operand that stands in for a pixel in the padding

    @property
    def counts(self) -> tuple[Size, Size, Size]:
        return patch_counts(self.results, self.transforms)

    @property
    def per_band(self) -> Size:
        """At most."""
        return dim.ceil_div(dim.product(self.counts), self.bands)

    @property
    def points(self) -> int:
        return self.transforms[0].points * self.transforms[1].points

    def band(self, k: Kernel) -> tuple[Expr, Expr]:
        """The first patch of this launch's band, and how many it has."""
        number = 0 if self.bands == 1 else BAND.dim
        return share(k.size(dim.product(self.counts)), k.size(self.bands), k.size(number))

    def corner(self, k: Kernel, patch: Expr) -> Corner:
        picture, row, column = split_index(k, patch, self.counts)
        return picture, row * self.transforms[0].outputs, column * self.transforms[1].outputs

    def square_at(self, k: Kernel, top: Expr, left: Expr) -> tuple[Expr, Expr]:
        """The height and the width of a patch's results, which the picture's edge may cut short."""
        (_, height, width), (down, across) = self.results, self.transforms
        return lesser_of(k.size(height) - top, down.outputs), lesser_of(k.size(width) - left, across.outputs)

    def channels_at(self, k: Kernel, launch: Launch, picture: Expr, y: Expr, x: Expr) -> Pointer:
        """`y` and `x` count from the start of the padding."""
        position = picture, y - k.size(self.pads[0]), x - k.size(self.pads[1])
        k.symbols.update(zip(self.pixel, position, strict=True))
        in_height, in_width = ((k.symbols[i] >= 0) & (k.symbols[i] < k.size(i.extent)) for i in self.pixel[1:])
        inside = in_height & in_width
        start = launch.operand(self.channels.operand, FLOAT32) + k.size(self.channels.offset)
        return start.only_if(inside, launch.operand(self.zeros, FLOAT32))


def patch_counts(results: tuple[Size, ...], transforms: tuple[Transform, Transform]) -> tuple[Size, Size, Size]:
    """Pictures, patches down and patches across."""
    (pictures, height, width), (down, across) = results, transforms
    return pictures, dim.ceil_div(height, down.outputs), dim.ceil_div(width, across.outputs)


@dataclass(frozen=True)
class Workspace:
    """A band's transformed patches: for each point, a row of whole vectors for each patch. Then a flag for each."""

    operand: int
    points: int
    point_stride: Size
    patch_stride: int

    def row(self, k: Kernel, launch: Launch, point: Expr, patch: Expr) -> Pointer:
        return launch.operand(self.operand, FLOAT32) + (point * k.size(self.point_stride) + patch * self.patch_stride)

    def is_accurate(self, k: Kernel, launch: Launch) -> Pointer:
        return launch.operand(self.operand, INT32) + k.size(self.points * self.point_stride)


@dataclass(frozen=True)
class WinogradInput:
    """A unit of work is a patch."""

    patches: Patches
    workspace: Workspace
    scratch_bytes = 0

    @property
    def units(self) -> Size:
        return self.patches.per_band

    @property
    def work(self) -> Size:
        return self.units * self.patches.points * self.patches.channel.extent * 8

    def emit(self, k: Kernel, launch: Launch) -> None:
        first, count = self.patches.band(k)
        with launch.units() as patch, k.when(patch < count):
            self._transform_patch(k, launch, patch, self.patches.corner(k, first + patch))

    def _transform_patch(self, k: Kernel, launch: Launch, patch: Expr, corner: Corner) -> None:
        (picture, top, left), (down, across), lanes = corner, self.patches.transforms, k.target.lanes()
        magnitudes = k.stack(INT32, self.patches.points * lanes)

        def place(y: Expr | int, x: Expr | int) -> Pointer:
            return self.workspace.row(k, launch, k.size(y * across.points + x), patch)

        def transform(along: Transform, inputs: list[Pointer], results: list[Pointer], vector: Lanes) -> list[Expr]:
            channel = k.symbols[self.patches.channel]
            values = [(each + channel).load(vector.count, vector.mask) for each in inputs]
            for result, value in zip(results, along.transform_input(values), strict=True):
                (result + channel).store(value)
            return values

        def transform_row(vector: Lanes) -> None:
            for peak, value in zip(peaks, transform(across, pixels, row, vector), strict=True):
                peak.value = greater_of(peak.value, magnitude(value))

        with k.loop(down.points) as y:
            pixels = [self.patches.channels_at(k, launch, picture, top + y, left + x) for x in range(across.points)]
            row = [place(y, x) for x in range(across.points)]
            peaks = [k.variable(k.constant(0, INT32, lanes)) for _ in pixels]
            for_each_vector(k, self.patches.channel, lanes, transform_row)
            for offset, peak in enumerate(peaks):
                (magnitudes + (y * across.points + offset) * lanes).store(peak.value)
        with k.loop(across.points if down.points > 1 else 0) as x:
            column = [place(y, x) for y in range(down.points)]
            for_each_vector(k, self.patches.channel, lanes, partial(transform, down, column, column))
        is_narrow = narrow_range_function(k.module, self.patches.transforms)
        square = self.patches.square_at(k, top, left)
        self.workspace.is_accurate(k, launch)[patch] = k.call(is_narrow, magnitudes, *square, returns=INT32)


@dataclass(frozen=True)
class WinogradProduct:
    """A unit of work is a block of patches times one panel, at every point."""

    patches: Patches
    workspace: Workspace
    weights: int  # the operand: (panels, points, channels, the tile's columns)
    direct_weights: int  # likewise, with the window's taps in place of the points
    pixel: tuple[Index, Index, Index]
    column: Index
    epilogue: Formula
    tile: Tile
    target: Target

    @property
    def depth(self) -> Size:
        return self.patches.channel.extent

    @property
    def panel_count(self) -> Size:
        return dim.ceil_div(self.column.extent, self.tile.columns)

    @property
    def patch_sums(self) -> int:
        return self.patches.points * self.tile.columns

    @property
    def square_size(self) -> int:
        return self.patches.transforms[0].outputs * self.patches.transforms[1].outputs

    @cached_property
    def most_patches(self) -> int:
        """In a block. Its sums stay in the second-level cache, and its tiles are enough to repay reading weights."""
        fitting = self.target.l2_bytes // self.target.tuning.l2_per_block // (FLOAT32.itemsize * self.patch_sums)
        return max(fitting // self.tile.rows, _LEAST_BLOCK_TILES) * self.tile.rows

    @cached_property
    def blocks(self) -> Size:
        """As many as the cache needs, or more if the panels are fewer than the threads."""
        for_threads = dim.minimum(
            THREADS.dim // dim.maximum(self.panel_count, 1), self.patches.per_band // self.tile.rows
        )
        return dim.maximum(self.cache_blocks, for_threads)

    @property
    def cache_blocks(self) -> Size:
        return dim.ceil_div(self.patches.per_band, self.most_patches)

    @property
    def units(self) -> Size:
        return self.blocks * self.panel_count

    @property
    def work(self) -> Size:
        rows = self.patches.per_band + self.target.tuning.panel_reading_rows
        return rows * self.patches.points * self.column.extent * (self.depth // 2 + 8)

    @property
    def scratch_bytes(self) -> Size:
        return FLOAT32.itemsize * self.most_patches * self.patch_sums

    def emit(self, k: Kernel, launch: Launch) -> None:
        tile, sums = self.tile, launch.scratch(FLOAT32)
        square = k.stack(FLOAT32, (self.square_size + tile.rows) * tile.columns)
        transform_output = output_transform_function(k.module, self.patches.transforms, tile.columns)
        band_start, band_size = self.patches.band(k)
        with launch.units() as unit:
            block, panel = split_index(k, unit, [self.blocks, self.panel_count])
            first, count = share(band_size, k.size(self.blocks), block)
            self._multiply(k, launch, panel, sums, first, count)
            with k.loop(count) as patch:
                corner = self.patches.corner(k, band_start + first + patch)
                k.call(transform_output, sums + patch * self.patch_sums, square)
                with k.when(self.workspace.is_accurate(k, launch)[first + patch].equals(0), likely=False):
                    self._convolve_directly(k, launch, panel, corner, square)
                each_pixel = partial(self._each_pixel, k, corner, square)
                apply_epilogue(launch, self.epilogue, tile, self.column, panel, each_pixel)

    def _multiply(self, k: Kernel, launch: Launch, panel: Expr, sums: Pointer, first: Expr, count: Expr) -> None:
        """While one point's weights are in use, the tiles prefetch those of the next."""
        tile, point_size = self.tile, k.size(self.depth * self.tile.columns)
        weights = launch.operand(self.weights, FLOAT32) + panel * point_size * self.patches.points
        tiles = dim.ceil_div(self.patches.per_band // self.cache_blocks, tile.rows)
        streams = tile.prefetch_streams(k.target, tiles if isinstance(tiles, int) else 2)
        multiply = strided_rows_product(k.module, tile, self.depth, streams)
        sizes = [k.size(size) for size in (count, self.depth, self.workspace.patch_stride, self.patch_sums)]
        pace = k.size(tile.prefetch_step(k.target, tiles, streams)), k.size(self.depth * tile.step_bytes // streams)
        with k.loop(self.patches.points) as point:
            rows, right = self.workspace.row(k, launch, point, first), weights + point * point_size
            k.call(multiply, rows, right, sums + point * tile.columns, *sizes, (right + point_size).to(UINT8), *pace)

    def _convolve_directly(self, k: Kernel, launch: Launch, panel: Expr, corner: Corner, square: Pointer) -> None:
        """Fills `square` as an indirect convolution would, a tile of pixels at a time."""
        (picture, top, left), (down, across), tile = corner, self.patches.transforms, self.tile
        taps = down.taps * across.taps
        weights = launch.operand(self.direct_weights, FLOAT32) + panel * k.size(taps * self.depth * tile.columns)
        multiply = listed_rows_product(k.module, tile, tile.rows, taps, self.depth, streams=0)
        table, zero = k.stack(INT64, taps * tile.rows), k.constant(0)
        with k.loop(self.square_size, step=tile.rows) as first:
            with k.loop(taps * tile.rows) as entry:
                below, beside, row = split_index(k, entry, [down.taps, across.taps, tile.rows])
                y, x = split_index(k, first + row, [down.outputs, across.outputs])
                table[entry] = self.patches.channels_at(k, launch, picture, top + y + below, left + x + beside).address
            sums = square + first * tile.columns
            k.call(multiply, table, weights, sums, k.size(taps), k.size(self.depth), weights.to(UINT8), zero, zero)

    def _each_pixel(self, k: Kernel, corner: Corner, square: Pointer) -> Iterator[tuple[Pointer, None]]:
        (picture, top, left), across = corner, self.patches.transforms[1]
        height, width = self.patches.square_at(k, top, left)
        with k.loop(height) as y, k.loop(width) as x:
            k.symbols.update(zip(self.pixel, (picture, top + y, left + x), strict=True))
            yield square + (y * across.outputs + x) * self.tile.columns, None
