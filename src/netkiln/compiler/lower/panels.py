"""Products whose weights a caller has packed, and keeps outside the model so that several models can share them."""

from netkiln.base.dtypes import FLOAT32, DType
from netkiln.compiler.lower.operators import PACKED_MATMUL
from netkiln.compiler.lower.packing import is_bfloat16
from netkiln.ir import Node, TensorType, dim
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.kernels.gemm import micro
from netkiln.kernels.gemm.tile import Tile, choose_tile
from netkiln.lang import Target
from netkiln.ops.elementwise import CAST, cast
from netkiln.ops.linear import MATMUL
from netkiln.ops.movement import pad_axis, reshape
from netkiln.ops.weights import unpack_panels

_ANY_ROWS = dim.symbol("rows")


def tile_for(target: Target, dtype: DType, depth: int, columns: int) -> Tile:
    """For operands of `dtype`. Its panels suit any number of rows."""
    microkernel = micro.cheapest(target, lambda each: each.right == dtype and each.accumulator == FLOAT32)
    assert microkernel, dtype
    return choose_tile(target, microkernel, rows=_ANY_ROWS, depth=depth, columns=columns)


def multiply_panels(target: Target, node: Node, rewriter: Rewriter) -> Replacement:
    if node.op is not MATMUL:
        return None
    left, right = node.inputs
    right = right.node.inputs[0] if right.op is CAST and right.dtype == FLOAT32 else right
    if right.op is not unpack_panels:
        return None
    (panels,), depth = right.node.inputs, right.node.attrs["depth"]
    tile = tile_for(target, panels.dtype, depth, right.node.attrs["columns"])
    microkernel, left = tile.microkernel, cast(left, FLOAT32)
    if panels.shape[2:] != (tile.columns, microkernel.step_depth) or not (
        microkernel.left == FLOAT32 or is_bfloat16(left)
    ):
        return None
    rows = dim.product(left.shape[:-1])
    tile = Tile(microkernel, int(min(tile.rows, max(dim.bounds(rows)[1], 1))), tile.vectors, tile.lanes)
    left = pad_axis(cast(left, microkernel.left), -1, 0, -depth % microkernel.step_depth)
    type = TensorType(FLOAT32, node.output.shape)
    product = PACKED_MATMUL(left, reshape(panels, [*panels.shape[:2], tile.step_size]), type=type, tile=tile)
    return cast(product, node.output.dtype)
