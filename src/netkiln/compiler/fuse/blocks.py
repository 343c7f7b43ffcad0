"""Finds fused blocks: a sliding window with the GEMMs beside it, where the picture between would leave the cache."""

from collections.abc import Iterator

from netkiln.compiler.fuse.fused import Block, Fused
from netkiln.compiler.fuse.groups import widens
from netkiln.compiler.fuse.views import VIEWS, behind_view, broadcast_position, flatten, indices_for, position_of
from netkiln.compiler.lower.operators import DEPTHWISE_CONV, PACKED_CONV, PACKED_MATMUL
from netkiln.ir import Node, Shape, Value, dim
from netkiln.kernels.conv.depthwise import Depthwise
from netkiln.kernels.core.formula import Formula, Load
from netkiln.lang import Target
from netkiln.ops.linear import POOL
from netkiln.ops.movement import CONCAT, RESHAPE


def find_blocks(fused: Fused, target: Target) -> Iterator[Block]:
    anchors = {node: anchor for node in fused.graph.nodes if (anchor := _plain_anchor(fused, node))}
    gemms = {node: anchor for node, anchor in anchors.items() if _is_small_gemm(anchor, target)}
    readers = {_sole_source(fused, anchor): node for node, anchor in gemms.items() if _is_pointwise(anchor)}
    for node, window in anchors.items():
        is_picture = window.op in (DEPTHWISE_CONV, POOL) and window.output.rank == 4
        if not is_picture or not slides_along_channels(fused, window, target):
            continue
        channels, source = window.output.shape[-1], _sole_source(fused, window)
        first = last = None
        # A row of either GEMM must be one pixel.
        if source is not None and source.node in gemms and _can_pass(fused, source, window.inputs[0].shape, target):
            first = source.node if gemms[source.node].output.shape[-1] == channels else None
        if (reader := readers.get(node.output)) and _can_pass(fused, node.output, window.output.shape, target):
            last = reader if gemms[reader].inputs[0].shape[-1] == channels else None
        if last:
            del gemms[last]  # it cannot also start the next block
        if first or last:
            yield Block(first, node, last)


def slides_along_channels(fused: Fused, window: Node, target: Target) -> bool:
    """Whether the depthwise kernel takes this pool or convolution. Its vectors need the channels side by side."""
    x = window.inputs[0]
    if x.shape[-1] != window.output.shape[-1] or not Depthwise.suits(x.shape, window.attrs["window"], target):
        return False
    indices = indices_for(x.shape, "under")
    position = position_of(indices)
    while x not in fused.stored and x.node.inputs:
        if x.op in VIEWS:
            position = behind_view(x.node, position)
        else:  # it widens
            position = broadcast_position(position, x.shape, x.node.inputs[0].shape)
        x = x.node.inputs[0]
    return not Formula((Load(0, flatten(position, x.shape), x.dtype),)).scattered_accesses(indices[-1])


def _plain_anchor(fused: Fused, result: Node) -> Node | None:
    """The anchor of a group that stores a whole value, and looks up no index."""
    if result not in fused.groups or result.op is CONCAT or result.outputs[0].size == 0:
        return None
    (group,) = fused.groups[result]
    return None if group.has_gather else group.anchor


def _is_small_gemm(node: Node, target: Target) -> bool:
    """With one matrix of weights, which can stay in the cache beside the lines."""
    if node.op not in (PACKED_MATMUL, PACKED_CONV):
        return False
    panels = node.inputs[1]
    fits = dim.bounds(panels.type.nbytes)[1] <= target.l2_bytes // target.tuning.l2_per_block
    return fits and dim.product(panels.shape[:-3]) == 1


def _is_pointwise(gemm: Node) -> bool:
    """Whether each row of its result comes from the same row of its left operand."""
    if gemm.op is PACKED_MATMUL:
        return dim.product(gemm.inputs[0].shape[:-1]) == dim.product(gemm.output.shape[:-1])
    window = gemm.attrs["window"]
    return {*window.kernel, *window.strides} == {1} and all(pads == (0, 0) for pads in window.pads)


def _sole_source(fused: Fused, reader: Node) -> Value | None:
    """The stored value whose elements, in their order, are the first input of `reader` and of nothing else."""
    x = reader.inputs[0]
    while fused.graph.uses[x] == 1 and x.size == reader.inputs[0].size:
        if x in fused.stored:
            return x
        if x.op is not RESHAPE and not widens(x.node):
            break
        x = x.node.inputs[0]
    return None


def _can_pass(fused: Fused, stored: Value, picture: Shape, target: Target) -> bool:
    """Whether a kernel makes `stored` as that picture, line by line, and it is too large for the cache."""
    (group,) = fused.groups[stored.node]
    is_in_order = stored.size == dim.product(picture) and all(move.op is RESHAPE for move in group.moves)
    elements = dim.guess(dim.product(picture[1:]), target.tuning.typical_side)
    return is_in_order and elements * stored.dtype.itemsize > target.l2_bytes
