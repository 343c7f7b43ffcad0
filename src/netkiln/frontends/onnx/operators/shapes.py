"""Operators that read a shape, or give the same elements another one."""

from collections.abc import Sequence

from netkiln import ops
from netkiln.base.dtypes import INT64
from netkiln.base.errors import ModelError
from netkiln.frontends.deferred import known_ints, known_size, sizes_in
from netkiln.frontends.onnx.operators.choices import choose
from netkiln.frontends.onnx.registry import Item, onnx_op
from netkiln.ir import Needs, Size, Value, dim
from netkiln.ops.core import as_sizes, normalize_axes, sizes
from netkiln.ops.dynamic import checked, known_entries
from netkiln.ops.movement import tile


@onnx_op()
def Identity(x: Item) -> Item:
    return x


@onnx_op()
def Shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return sizes(x.shape[start:end])


@onnx_op(name="Size")
def element_count(x: Value) -> Value:
    return sizes(x.size)


@onnx_op(since=5)
def Reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    if known_size(shape.size, "the rank of the result") and as_sizes(shape) is None:
        return ops.reshape(x, _shape_from_data(x, shape, bool(allowzero)))
    # A symbolic size stands for itself even when it is 0, so that an empty batch keeps its other sizes.
    target = list(sizes_in(shape, "the shape"))
    for axis, size in enumerate(target):
        if size == 0 and not allowzero:
            if axis >= x.rank:
                raise ModelError(f"the shape's 0 at position {axis} copies an axis that {x.type} lacks")
            target[axis] = x.shape[axis]
    return ops.reshape(x, target)


def _shape_from_data(x: Value, shape: Value, allowzero: bool) -> list[Size]:
    """Resolves 0 and -1 at run time, but keeps the sizes that are plain already."""
    rank = known_size(shape.size, "the rank of the result")
    wanted = ops.reshape(ops.cast(shape, INT64), [rank])
    if not allowzero:
        wanted = ops.where(ops.equal(wanted, 0), sizes((x.shape + (0,) * rank)[:rank]), wanted)
    is_rest = ops.equal(wanted, -1)
    rest = sizes(x.size) / ops.reduce(ops.where(is_rest, 1, wanted), "multiply")
    resolved = sizes_in(ops.where(is_rest, rest, wanted), "the shape")
    return [b if a is None or a in (0, -1) else a for a, b in zip(known_entries(shape), resolved, strict=True)]


@onnx_op()
def Flatten(x: Value, *, axis: int = 1) -> Value:
    if not -x.rank <= axis <= x.rank:
        raise ModelError(f"axis {axis} is out of range for rank {x.rank}")
    return ops.reshape(x, [dim.product(x.shape[:axis]), dim.product(x.shape[axis:])])


@onnx_op()
def Squeeze_1(x: Value, *, axes: Sequence[int] | None = None) -> Value:
    if axes is None:
        may_be_one = [axis for axis, size in enumerate(x.shape) if dim.bounds(size)[0] <= 1 <= dim.bounds(size)[1]]
        axes = [axis for axis in may_be_one if known_size(x.shape[axis], "which axes have size 1") == 1]

    def need_ones(needs: Needs) -> None:
        for axis in normalize_axes(axes, x.rank):
            needs.equal(x.shape[axis], 1, f"cannot squeeze axis {axis}, whose size is {{0}}")

    return ops.squeeze(checked(x, need_ones), axes)


@onnx_op(since=13)
def Squeeze(x: Value, axes: Value | None = None) -> Value:
    return Squeeze_1(x, axes=None if axes is None else known_ints(axes, "the axes"))


@onnx_op()
def Unsqueeze_1(x: Value, *, axes: Sequence[int]) -> Value:
    return ops.expand_dims(x, axes)


@onnx_op(since=13)
def Unsqueeze(x: Value, axes: Value) -> Value:
    return ops.expand_dims(x, known_ints(axes, "the axes"))


@onnx_op()
def Transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return ops.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@onnx_op(since=8)
def Expand(x: Value, shape: Value) -> Value:
    target = sizes_in(shape, "the shape")

    def common_shape(needs: Needs) -> tuple[Size, ...]:
        return needs.broadcast(x.shape, target)

    return ops.broadcast_to(checked(x, common_shape), common_shape(Needs()))


@onnx_op(since=6)
def Tile(x: Value, repeats: Value) -> Value:
    counts = sizes_in(repeats, "the repeats")
    if len(counts) != x.rank:
        raise ModelError(f"{x.type} needs {x.rank} repeats, not {len(counts)}")
    return tile(x, counts)


def _check_blocks(x: Value, blocksize: int) -> None:
    if x.rank != 4 or blocksize < 1:
        raise ModelError(f"it takes a tensor of rank 4 and a positive block size, not {x.type} and {blocksize}")


@onnx_op()
def DepthToSpace(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize)
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    layouts = {"DCR": ((*block, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, *block), (0, 1, 4, 2, 5, 3))}
    split, order = choose("mode", mode, layouts)
    blocks = ops.transpose(ops.reshape(x, [batch, *split, height, width]), order)
    return ops.reshape(blocks, [batch, depth, height * blocksize, width * blocksize])


@onnx_op()
def SpaceToDepth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize)
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = ops.transpose(ops.reshape(x, [batch, channels, rows, blocksize, columns, blocksize]), order)
    return ops.reshape(blocks, [batch, channels * blocksize**2, rows, columns])
