"""Winograd's convolution, which takes up to four times fewer products.

The picture is cut into overlapping patches. One kernel spreads each patch over a few dozen points. For each point,
the other multiplies patches by weights that were spread likewise, then gathers the points into a square of results.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

from netkiln.base.dtypes import BOOL, FLOAT32, INT64, UINT8
from netkiln.base.lazy import cached_property
from netkiln.ir import Size, dim
from netkiln.kernels.cook_toom import Transform
from netkiln.kernels.evaluate import Lanes
from netkiln.kernels.formula import Formula, Index, Load
from netkiln.kernels.launch import Launch
from netkiln.kernels.loops import for_each_vector, share, split_index
from netkiln.kernels.tile import Tile
from netkiln.kernels.tile_calls import finish_panel, strided_rows_product
from netkiln.kernels.winograd_squares import direct_function, gather_function
from netkiln.lang import Expr, Kernel, Pointer, lesser_of


@dataclass(frozen=True)
class Patches:
    """The input of a convolution, as patches."""

    transforms: tuple[Transform, Transform]  # down and across
    counts: tuple[Size, Size, Size]  # pictures, patches down and patches across
    pads: tuple[Size, Size]  # above and to the left
    pixel: tuple[Index, Index, Index]
    channel: Index
    channels: Load  # the start of a pixel's
    zeros: int  # the operand that stands in for a pixel in the padding

    @property
    def count(self) -> Size:
        return dim.product(self.counts)

    @property
    def points(self) -> int:
        return self.transforms[0].points * self.transforms[1].points

    def corner(self, k: Kernel, patch: Expr) -> tuple[Expr, Expr, Expr]:
        """The position of a patch's first result."""
        picture, row, column = split_index(k, patch, self.counts)
        return picture, row * self.transforms[0].outputs, column * self.transforms[1].outputs

    def channels_at(self, k: Kernel, launch: Launch, picture: Expr, y: Expr, x: Expr) -> Pointer:
        """`y` and `x` count from the start of the padding."""
        position = picture, y - k.size(self.pads[0]), x - k.size(self.pads[1])
        k.symbols.update(zip(self.pixel, position, strict=True))
        inside = reduce(
            operator.and_, [(k.symbols[i] >= 0) & (k.symbols[i] < k.size(i.extent)) for i in self.pixel[1:]]
        )
        start = launch.operand(self.channels.operand, FLOAT32) + k.size(self.channels.offset)
        return start.only_if(inside, launch.operand(self.zeros, FLOAT32))


@dataclass(frozen=True)
class Spread:
    """Where the spread patches are: for each point, a row of whole vectors for each patch."""

    operand: int
    point_stride: Size
    patch_stride: int

    def row(self, k: Kernel, launch: Launch, point: Expr, patch: Expr) -> Pointer:
        return launch.operand(self.operand, FLOAT32) + (point * k.size(self.point_stride) + patch * self.patch_stride)


@dataclass(frozen=True)
class WinogradInput:
    patches: Patches
    spread: Spread
    scratch_bytes = 0

    @property
    def units(self) -> Size:
        return self.patches.count

    @property
    def work(self) -> Size:
        return self.units * self.patches.points * self.patches.channel.extent * 8

    def emit(self, k: Kernel, launch: Launch) -> None:
        patches, (down, across) = self.patches, self.patches.transforms
        with launch.units() as patch:
            picture, top, left = patches.corner(k, patch)

            def place(y: Expr | int, x: Expr | int) -> Pointer:
                return self.spread.row(k, launch, k.size(y * across.points + x), patch)

            with k.loop(down.points) as y:
                pixels = [patches.channels_at(k, launch, picture, top + y, left + x) for x in range(across.points)]
                self._spread_channels(k, across, pixels, [place(y, x) for x in range(across.points)])
            with k.loop(across.points if down.points > 1 else 0) as x:
                column = [place(y, x) for y in range(down.points)]
                self._spread_channels(k, down, column, column)

    def _spread_channels(self, k: Kernel, transform: Transform, inputs: list[Pointer], results: list[Pointer]) -> None:
        def spread_vector(lanes: Lanes) -> None:
            channel = k.symbols[self.patches.channel]
            values = transform.spread([(each + channel).load(lanes.count, lanes.mask) for each in inputs])
            for place, value in zip(results, values, strict=True):
                (place + channel).store(value)

        for_each_vector(k, self.patches.channel, k.target.lanes(), spread_vector)


@dataclass(frozen=True)
class WinogradProduct:
    """A unit of work is a block of patches times one panel, at every point."""

    patches: Patches
    spread: Spread
    weights: int  # the operand: (panels, points, channels, the tile's columns)
    pixel: tuple[Index, Index, Index]
    column: Index
    finish: Formula
    tile: Tile
    cache_bytes: int

    @property
    def depth(self) -> Size:
        return self.patches.channel.extent

    @property
    def panel_count(self) -> Size:
        return dim.ceil_div(self.column.extent, self.tile.columns)

    @property
    def patch_sums(self) -> int:
        return self.patches.points * self.tile.columns

    @cached_property
    def most_patches(self) -> int:
        """In a block. Its sums stay in the second-level cache, and its tiles are enough to repay reading weights."""
        return max(self.cache_bytes // 4 // (FLOAT32.itemsize * self.patch_sums) // self.tile.rows, 4) * self.tile.rows

    @cached_property
    def blocks(self) -> Size:
        return dim.ceil_div(self.patches.count, self.most_patches)

    @property
    def units(self) -> Size:
        return self.blocks * self.panel_count

    @property
    def work(self) -> Size:
        return (self.patches.count + 8) * self.patches.points * self.column.extent * (self.depth // 2 + 8)

    @property
    def scratch_bytes(self) -> Size:
        return 4 * self.most_patches * self.patch_sums

    def emit(self, k: Kernel, launch: Launch) -> None:
        tile, transforms, sums = self.tile, self.patches.transforms, launch.scratch(FLOAT32)
        square = k.stack(FLOAT32, transforms[0].outputs * transforms[1].outputs * tile.columns)
        gather, convolve = gather_function(k.module, tile, transforms), direct_function(k.module, tile, transforms)
        with launch.units() as unit:
            block, panel = split_index(k, unit, [self.blocks, self.panel_count])
            first, count = share(k.size(self.patches.count), k.size(self.blocks), block)
            weights = launch.operand(self.weights, FLOAT32) + panel * k.size(self.patch_sums * self.depth)
            self._multiply(k, launch, weights, sums, first, count)
            with k.loop(count) as patch:
                corner = self.patches.corner(k, first + patch)
                with k.when(~k.call(gather, sums + patch * self.patch_sums, square, returns=BOOL), likely=False):
                    k.call(convolve, self._list_pixels(k, launch, corner), weights, square, k.size(self.depth))
                each_pixel = partial(self._each_pixel, k, corner, square)
                finish_panel(launch, self.finish, tile, self.column, panel, each_pixel)

    def _multiply(self, k: Kernel, launch: Launch, weights: Pointer, sums: Pointer, first: Expr, count: Expr) -> None:
        """While one point's weights are in use, the tiles prefetch those of the next."""
        tile, point_size = self.tile, k.size(self.depth * self.tile.columns)
        tiles = dim.ceil_div(self.patches.count // self.blocks, tile.rows)
        streams = tile.prefetch_streams(tiles if isinstance(tiles, int) else 2)
        multiply = strided_rows_product(k.module, tile, self.depth, streams)
        sizes = [k.size(size) for size in (count, self.depth, self.spread.patch_stride, self.patch_sums)]
        pace = k.size(tile.prefetch_step(tiles, streams)), k.size(self.depth * tile.step_bytes // streams)
        with k.loop(self.patches.points) as point:
            rows, panel = self.spread.row(k, launch, point, first), weights + point * point_size
            k.call(multiply, rows, panel, sums + point * tile.columns, *sizes, (panel + point_size).to(UINT8), *pace)

    def _list_pixels(self, k: Kernel, launch: Launch, corner: tuple[Expr, Expr, Expr]) -> Pointer:
        (picture, top, left), table = corner, k.stack(INT64, self.patches.points)
        with k.loop(self.patches.points) as pixel:
            y, x = split_index(k, pixel, [each.points for each in self.patches.transforms])
            table[pixel] = self.patches.channels_at(k, launch, picture, top + y, left + x).address
        return table

    def _each_pixel(
        self, k: Kernel, corner: tuple[Expr, Expr, Expr], square: Pointer
    ) -> Iterator[tuple[Pointer, None]]:
        (picture, top, left), (down, across) = corner, self.patches.transforms
        height, width = (k.size(each.extent) for each in self.pixel[1:])
        with k.loop(lesser_of(height - top, down.outputs)) as y, k.loop(lesser_of(width - left, across.outputs)) as x:
            k.symbols.update(zip(self.pixel, (picture, top + y, left + x), strict=True))
            yield square + (y * across.outputs + x) * self.tile.columns, None
