"""What Winograd's method would gain for a convolution, and its transformed weights. `conv.py` decides."""

import itertools

import numpy as np

from netkiln.base.dtypes import FLOAT32, Array
from netkiln.compiler.lower.operators import WINOGRAD_CONV
from netkiln.ir import Node, Value, dim
from netkiln.kernels.conv.cook_toom import Transform
from netkiln.kernels.conv.winograd import patch_counts
from netkiln.kernels.gemm import micro
from netkiln.kernels.gemm.microkernel import Microkernel
from netkiln.kernels.gemm.tile import choose_tile
from netkiln.lang import Target
from netkiln.ops.core import as_array, constant

Transforms = tuple[Transform, Transform]  # down and across


def best_transforms(target: Target, node: Node, direct: Microkernel) -> tuple[Transforms, float]:
    """By a count of cycles for one picture. Also gives how many times as fast they are as a GEMM on `direct`."""
    tuning, lanes = target.tuning, target.lanes()
    kernel_height, kernel_width, channels, columns = _weights(node).shape
    height, width = (max(dim.guess(size, tuning.typical_side), 1) for size in node.output.shape[1:3])
    input_vectors, output_vectors = -(-channels // lanes), -(-columns // lanes)
    steps = channels + tuning.tile_overhead_steps

    def gemm_cycles(rows: int, matrices: int) -> float:
        multiplying = matrices * rows * steps * output_vectors / tuning.multiply_adds_per_cycle
        reading = matrices * channels * columns * FLOAT32.itemsize / tuning.memory_bytes_per_cycle
        return float(max(multiplying, reading) + tuning.unhidden_share * min(multiplying, reading))

    def cycles(transforms: Transforms) -> float:
        down, across = transforms
        patches = -(-height // down.outputs) * -(-width // across.outputs)
        points = down.points * across.points
        per_point = tuning.winograd_input_cycles * input_vectors + tuning.winograd_output_cycles * output_vectors
        return gemm_cycles(patches, points) + float(patches * points * per_point)

    best = min(itertools.product(Transform.choices(kernel_height), Transform.choices(kernel_width)), key=cycles)
    # The direct way runs through all taps in one tile, and so has next to no overhead.
    direct_cycles = gemm_cycles(height * width, kernel_height * kernel_width) * channels / steps * direct.cost
    return best, direct_cycles / cycles(best)


def convolve(target: Target, node: Node, transforms: Transforms, why: str) -> Value:
    weights, window = _weights(node), node.attrs["window"]
    channels, columns = weights.shape[2:]
    patches = dim.product(patch_counts(node.output.shape[:3], transforms))
    tile = choose_tile(target, micro.plain(target, FLOAT32), rows=patches, depth=channels, columns=columns)
    matrix = np.kron(*(each.of_weights for each in transforms))
    return WINOGRAD_CONV(
        node.inputs[0],
        constant(np.zeros(channels, FLOAT32)),
        constant(_panels(weights, matrix, tile.columns)),
        constant(_panels(weights, np.eye(matrix.shape[1]), tile.columns)),
        type=node.output.type,
        tile=tile,
        transforms=transforms,
        pads=tuple(before for before, _ in window.pads),
        why=why,
    )


def _weights(node: Node) -> Array:
    weights = as_array(node.inputs[1])
    assert weights is not None
    return weights


def _panels(weights: Array, matrix: Array, width: int) -> Array:
    """`matrix` times the taps, as (panels, its rows, channels, a panel's columns), rounded once."""
    channels, columns = weights.shape[2:]
    panels = np.zeros((-(-columns // width), len(matrix), channels, width), FLOAT32)
    for number, panel in enumerate(panels):
        part = weights[..., number * width : (number + 1) * width].astype(np.float64)
        transformed = matrix @ part.reshape(matrix.shape[1], -1)
        panel[..., : part.shape[-1]] = transformed.reshape(len(matrix), channels, -1)
    return panels
