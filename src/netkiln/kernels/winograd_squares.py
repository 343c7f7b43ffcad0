"""Two shared functions that give one patch's square of results, as (pixels, a panel's columns)."""

import operator

import numpy as np

from netkiln.base.dtypes import BOOL, FLOAT32, INT64
from netkiln.kernels.cook_toom import Transform
from netkiln.kernels.loops import split_index
from netkiln.kernels.tile import Tile
from netkiln.lang import Expr, Function, Kernel, Module, Parameters, Pointer, PointerTo, multiply_add

_FLOATS = PointerTo(FLOAT32)


def gather_function(module: Module, tile: Tile, transforms: tuple[Transform, Transform]) -> Function:
    """`gather(sums, square)` overwrites the sums at the patch's points, and tells whether they were all finite."""
    down, across = transforms
    line = across.points * tile.columns

    def gather(transform: Transform, source: Pointer, result: Pointer, stride: int) -> list[Expr]:
        values = transform.gather([(source + n * stride).load(tile.lanes) for n in range(transform.points)])
        for n, value in enumerate(values):
            (result + n * stride).store(value)
        return values

    def write(k: Kernel, sums: Pointer, square: Pointer) -> None:
        residue = k.variable(k.constant(0, FLOAT32, tile.lanes))
        for offset in range(0, line if down.points > 1 else 0, tile.lanes):
            gather(down, sums + offset, sums + offset, line)
        with k.loop(down.outputs) as y:
            for offset in range(0, tile.columns, tile.lanes):
                results = square + (y * (across.outputs * tile.columns) + offset)
                values = gather(across, sums + (y * line + offset), results, tile.columns)
                residue.value += (values[0] + values[-1]) * 0.0  # every point has a part in one of the two
        k.leave(residue.value.equals(0.0).fold_lanes(operator.and_))

    return module.function("gather_square", [_FLOATS, _FLOATS], write, returns=BOOL, key=(tile.columns, transforms))


def direct_function(module: Module, tile: Tile, transforms: tuple[Transform, Transform]) -> Function:
    """`convolve(pixels, spread_weights, square, channels)`, from the addresses of the patch's pixels.

    Spreading smears an infinity or a NaN over its whole patch. This way is slow, but keeps it where it belongs.
    """
    down, across = transforms
    points, outputs = down.points * across.points, down.outputs * across.outputs

    def write(k: Kernel, pixels: Pointer, spread_weights: Pointer, square: Pointer, channels: Expr) -> None:
        inverse = np.kron(np.linalg.pinv(down.of_weights), np.linalg.pinv(across.of_weights)).astype(FLOAT32)
        unspread, zero = k.global_pointer(module.table(inverse), FLOAT32), k.constant(0, FLOAT32, tile.lanes)
        with k.loop(outputs * tile.columns, step=tile.lanes) as offset:
            (square + offset).store(zero)
        with k.loop(len(inverse)) as tap, k.loop(channels) as channel, k.loop(tile.columns, 0, tile.lanes) as column:
            weight, (below, beside) = k.variable(zero), split_index(k, tap, [down.taps, across.taps])
            with k.loop(points) as point:
                spread = (spread_weights + ((point * channels + channel) * tile.columns + column)).load(tile.lanes)
                weight.value = multiply_add(unspread[tap * points + point], spread, weight.value)
            with k.loop(outputs) as output:
                y, x = split_index(k, output, [down.outputs, across.outputs])
                value = k.pointer(pixels[(y + below) * across.points + x + beside], FLOAT32)[channel]
                total = square + (output * tile.columns + column)
                total.store(multiply_add(value, weight.value, total.load(tile.lanes)))

    parameters: Parameters = [PointerTo(INT64), _FLOATS, _FLOATS, INT64]
    return module.function("convolve_square", parameters, write, key=(tile.columns, transforms))
