"""The one place that picks a convolution's algorithm. The node that it makes says `why`."""

from functools import partial

import numpy as np

from netkiln.base.dtypes import FLOAT32, DType
from netkiln.compiler.lower import winograd
from netkiln.compiler.lower.operators import DEPTHWISE_CONV, PACKED_CONV
from netkiln.compiler.lower.packing import Operands, choose_microkernel, multiply_with
from netkiln.ir import Node, Value, dim
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.kernels.conv.cook_toom import MOST_TAPS
from netkiln.kernels.conv.depthwise import Depthwise
from netkiln.kernels.conv.winograd_range import LARGEST_WEIGHT
from netkiln.kernels.gemm.microkernel import Microkernel
from netkiln.kernels.gemm.tile import choose_tile
from netkiln.lang import Target
from netkiln.ops.core import as_array, constant
from netkiln.ops.linear import CONV, has_exact_filter
from netkiln.ops.movement import broadcast_to, move_axis, pad, reshape


def lower_conv(target: Target, precision: DType, node: Node, rewriter: Rewriter) -> Replacement:
    if node.op is not CONV:
        return None
    x, weights = node.inputs
    if node.attrs["groups"] > 1 and weights.shape[-2] == 1:
        why = "each filter reads one channel, which is too shallow for a GEMM"
        return DEPTHWISE_CONV(x, weights, type=node.output.type, why=why, **node.attrs)
    if _has_narrow_groups(target, node):
        why = "a group is narrower than a GEMM's tile, and its channels are shuffled within a vector"
        return DEPTHWISE_CONV(x, weights, type=node.output.type, why=why, **node.attrs)

    microkernel = choose_microkernel(target, precision, node)
    why = _against_winograd(node)
    if not why:
        transforms, gain = winograd.best_transforms(target, node, microkernel)
        why = f"Winograd {transforms[0]} by {transforms[1]} is reckoned {gain:.2f} times as fast as a GEMM"
        if gain > target.tuning.winograd_least_gain:
            return winograd.convolve(target, node, transforms, why)
        why += ", which is too little"

    channels = x.shape[-1]
    copies_padding = not isinstance(channels, int) or channels < target.tuning.few_channels
    if copies_padding:
        why += "; with few channels, padding in memory makes a whole row of the window one run"
    gemm = partial(_indirect_gemm, target, node, microkernel, copies_padding=copies_padding, why=why)
    return multiply_with(microkernel, node, rewriter, gemm)


def _has_narrow_groups(target: Target, node: Node) -> bool:
    (x, weights), window = node.inputs, node.attrs["window"]
    width = weights.shape[-2]
    is_square = x.dtype == FLOAT32 and node.attrs["groups"] > 1 and x.shape[-1] == node.output.shape[-1]
    fits = isinstance(width, int) and 0 < width <= target.tuning.widest_shuffled_group and target.lanes() % width == 0
    return is_square and fits and Depthwise.suits(x.shape, window, target)


def _against_winograd(node: Node) -> str:
    """The reason why the method cannot be used, if there is one."""
    x, weights, window = node.inputs[0], as_array(node.inputs[1]), node.attrs["window"]
    if x.dtype != FLOAT32:
        return "Winograd needs float32"
    if x.rank != 4:
        return "Winograd is for pictures: along a signal it gains little, and vocoders magnify its rounding"
    if node.attrs["groups"] != 1 or {*window.strides, *window.dilations} != {1}:
        return "Winograd takes no groups, strides or dilations"
    if max(window.kernel) == 1 or max(window.kernel) > MOST_TAPS:
        return f"Winograd takes windows of 2 to {MOST_TAPS} taps a side"
    if weights is None or not weights.size or not isinstance(x.shape[-1], int):
        return "Winograd needs constant weights"
    if not np.abs(weights).max() < LARGEST_WEIGHT:
        return "Winograd could overflow with these weights"
    if has_exact_filter(weights):
        return "Winograd would round sums that are exact"
    if not weights.any((2, 3)).all():
        return "Winograd would let a value through a masked tap"
    return ""


def _indirect_gemm(
    target: Target, node: Node, microkernel: Microkernel, operands: Operands, *, copies_padding: bool, why: str
) -> Value:
    """Each pixel of the result is a row, which lists the pixels under its window. Each group is a matrix."""
    (x, weights, zero), window, groups = operands, node.attrs["window"], node.attrs["groups"]
    no_pads = ((0, 0),) * len(window.pads)
    padding: list[Value] = []
    if copies_padding:
        x = pad(x, [(0, 0), *window.pads, (0, 0)], zero)
        window = window._replace(pads=no_pads)
    elif window.pads != no_pads:
        length, known = x.shape[-1] * dim.product(window.kernel[1:]), as_array(zero)
        padding = [broadcast_to(zero, [length]) if known is None else constant(np.full(length, known))]
    pixels = dim.product(node.output.shape[:-1])
    depth, columns = dim.product(weights.shape[:-1]), weights.shape[-1] // groups
    tile = choose_tile(target, microkernel, rows=pixels, depth=depth, columns=columns)
    panels = microkernel.pack(move_axis(reshape(weights, [depth, groups, columns]), 1, 0), tile.columns)
    return PACKED_CONV(x, panels, *padding, type=node.output.type, tile=tile, window=window, why=why)
