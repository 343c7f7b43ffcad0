"""Describes Winograd's convolution to its two kernels."""

from netkiln.base.dtypes import FLOAT32
from netkiln.compiler.fuse.fused import Group
from netkiln.compiler.fuse.views import indices_for, position_of
from netkiln.compiler.lower.operators import WORKSPACE
from netkiln.compiler.select.builder import StepBuilder
from netkiln.compiler.select.steps import Bands
from netkiln.ir import Node, TensorType, dim
from netkiln.ir.node import originating_from
from netkiln.kernels.conv.winograd import Patches, WinogradInput, WinogradProduct, Workspace, patch_counts


def winograd(step: StepBuilder, node: Node) -> Bands:
    """The input's transform and the product take turns, so that only one band is ever held transformed."""
    transforms, channels, target = node.attrs["transforms"], node.inputs[0].shape[-1], step.target
    assert isinstance(channels, int)
    points = transforms[0].points * transforms[1].points
    patch_stride = -(-channels // target.lanes()) * target.lanes()
    total = dim.product(patch_counts(node.output.shape[:3], transforms))
    fitting = target.tuning.winograd_band_bytes // (points * patch_stride * FLOAT32.itemsize)
    bands = dim.maximum(dim.ceil_div(total, max(fitting, target.tuning.winograd_least_band)), 1)
    per_band = dim.ceil_div(total, bands)
    # Points an odd number of lines apart do not compete for the same few places in the cache.
    line = target.tuning.cache_line_bytes // FLOAT32.itemsize
    point_stride = dim.ceil_div(per_band * patch_stride, 2 * line) * 2 * line + line
    with originating_from(node.origin):
        memory = WORKSPACE(type=TensorType(FLOAT32, (points * point_stride + per_band,)))

    def inputs_of(user: StepBuilder) -> tuple[Patches, Workspace]:
        picture, y, x, channel = indices_for(node.inputs[0].shape, "under")
        patches = Patches(
            transforms=transforms,
            results=(node.output.shape[0], node.output.shape[1], node.output.shape[2]),
            pads=node.attrs["pads"],
            bands=bands,
            pixel=(picture, y, x),
            channel=channel,
            channels=user.address(node, 0, (picture.at, y.at, x.at, 0)),
            zeros=user.address(node, 1, (0,)).operand,
        )
        return patches, Workspace(user.operands.place(memory, 0)[0], points, point_stride, patch_stride)

    first = StepBuilder(memory, memory, Group(), step.fused, target)
    picture, y, x, column = indices = indices_for(node.output.shape, "i")
    product = WinogradProduct(
        *inputs_of(step),
        weights=step.address(node, 2, (0, 0, 0, 0)).operand,
        direct_weights=step.address(node, 3, (0, 0, 0, 0)).operand,
        pixel=(picture, y, x),
        column=column,
        epilogue=step.epilogue(position_of(indices)),
        tile=node.attrs["tile"],
        target=target,
    )
    step.flops = 2 * node.output.size * channels * node.inputs[3].shape[1] // bands  # as the direct way counts
    return Bands(bands, (first.build(WinogradInput(*inputs_of(first))), step.build(product)))
