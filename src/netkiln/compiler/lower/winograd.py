"""Chooses the convolutions that Winograd's method makes faster, and transforms their weights."""

import itertools

import numpy as np

from netkiln.base.dtypes import FLOAT32, Array, DType
from netkiln.compiler.lower.operators import TYPICAL_SIDE, WINOGRAD_CONV
from netkiln.ir import Node, Size, dim
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.kernels.conv.cook_toom import Transform
from netkiln.kernels.conv.winograd import patch_counts
from netkiln.kernels.conv.winograd_range import LARGEST_WEIGHT
from netkiln.kernels.gemm.tile import Factors, Tile
from netkiln.lang import Target, dot
from netkiln.ops.core import as_array, constant
from netkiln.ops.linear import CONV, has_exact_filter

_WEIGHT_BYTES_PER_CYCLE = 6  # from main memory, to one core
_LEAST_GAIN = 1.25  # a smaller one is not worth the memory and the rounding

Transforms = tuple[Transform, Transform]


def use_winograd(target: Target, precision: DType, node: Node, rewriter: Rewriter) -> Replacement:
    """Only for pictures: along a signal the gain is small, and vocoders magnify the rounding."""
    if node.op is not CONV or node.output.dtype != FLOAT32 or node.attrs["groups"] != 1 or node.output.rank != 4:
        return None
    x, weights, window = node.inputs[0], as_array(node.inputs[1]), node.attrs["window"]
    if (
        weights is None
        or not weights.size
        or not isinstance(x.shape[-1], int)
        or {*window.strides, *window.dilations} != {1}
    ):
        return None
    shape, pads = node.output.shape, tuple(before for before, _ in window.pads)
    transforms = _fastest(target, precision, shape[1:3], weights.shape)
    if transforms is None or not np.abs(weights).max() < LARGEST_WEIGHT or has_exact_filter(weights):
        return None
    if not weights.any((2, 3)).all():  # a masked tap is outside the window, and must pass nothing on
        return None

    channels, columns = weights.shape[2:]
    patches = dim.product(patch_counts(shape[:3], transforms))
    tile = Tile.choose(target, Factors(FLOAT32, FLOAT32), patches, channels, columns)
    matrix = np.kron(*(each.of_weights for each in transforms))
    transformed, plain = (constant(_panels(weights, each, tile.columns)) for each in (matrix, np.eye(matrix.shape[1])))
    zeros = constant(np.zeros(channels, FLOAT32))
    return WINOGRAD_CONV(
        x, zeros, transformed, plain, type=node.output.type, tile=tile, transforms=transforms, pads=pads
    )


def _fastest(target: Target, precision: DType, sizes: tuple[Size, ...], weights: tuple[int, ...]) -> Transforms | None:
    """By a count of cycles for one picture, or None if the direct way is nearly as fast."""
    (*kernel, channels, columns), lanes = weights, target.lanes()
    height, width = (max(dim.guess(size, TYPICAL_SIDE), 1) for size in sizes)
    inputs, outputs = -(-channels // lanes), -(-columns // lanes)  # in vectors

    def multiplying(rows: int, matrices: int) -> float:
        products = matrices * rows * (channels + 6) * outputs / 2
        reading = matrices * channels * columns * FLOAT32.itemsize / _WEIGHT_BYTES_PER_CYCLE
        return max(products, reading) + 0.3 * min(products, reading)

    def cycles(transforms: Transforms) -> float:
        down, across = transforms
        patches, points = -(-height // down.outputs) * -(-width // across.outputs), down.points * across.points
        return multiplying(patches, points) + patches * points * (7 * inputs + 3 * outputs)

    direct = multiplying(height * width, kernel[0] * kernel[1]) * channels / (channels + 6)
    direct /= 2 if precision != FLOAT32 and dot.has_bfloat16_dot(target) else 1
    best = min(itertools.product(*map(Transform.choices, kernel)), key=cycles, default=None)  # type: ignore[arg-type]
    return (best[0], best[1]) if best and cycles((best[0], best[1])) * _LEAST_GAIN < direct else None


def _panels(weights: Array, matrix: Array, width: int) -> Array:
    """`matrix` times the taps, as (panels, its rows, channels, a panel's columns), rounded once."""
    channels, columns = weights.shape[2:]
    panels = np.zeros((-(-columns // width), len(matrix), channels, width), FLOAT32)
    for number, panel in enumerate(panels):
        part = weights[..., number * width : (number + 1) * width].astype(np.float64)
        transformed = matrix @ part.reshape(matrix.shape[1], -1)
        panel[..., : part.shape[-1]] = transformed.reshape(len(matrix), channels, -1)
    return panels
