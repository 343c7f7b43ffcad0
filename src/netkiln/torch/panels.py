"""Keeps a matrix packed for as long as its tensor is unchanged, once for all the kernels and graphs that read it.

The panels hang on the tensor's storage. A write on the device drops them, and one on the CPU clears their mark.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from netkiln import ops
from netkiln.compiler.lower.panels import tile_for
from netkiln.frontends.aten.arguments import fixed
from netkiln.frontends.aten.dtypes import from_torch
from netkiln.ir import Graph
from netkiln.ops.movement import pad_axis
from netkiln.ops.weights import pack_panels
from netkiln.torch.cache import artifact_for, host_target
from netkiln.torch.launch import Kernel, Launch, Result, load
from netkiln.torch.layouts import Ints
from netkiln.torch.marks import mark, read_address
from netkiln.torch.memory import CPU, checked_address

LEAST_PACKED = 128 * 128  # elements. Packing fewer at each call costs less than looking them up
PACKED_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOST_SHAPES = 256


def _packing(matrix: ops.Value, is_transposed: bool, dtype: torch.dtype) -> ops.Value:
    matrix = ops.cast(ops.transpose(matrix, [1, 0]) if is_transposed else matrix, from_torch(dtype))
    depth, columns = (fixed(size, "a weight's shape") for size in matrix.shape)
    tile = tile_for(host_target(), matrix.dtype, depth, columns)
    step_depth = tile.microkernel.step_depth
    return pack_panels(pad_axis(matrix, 0, 0, -depth % step_depth), tile.columns, step_depth)


def packed_shape(shape: Ints, is_transposed: bool, dtype: torch.dtype) -> tuple[Any, ...]:
    return _packing(ops.placeholder("matrix", shape), is_transposed, dtype).shape


@lru_cache(_MOST_SHAPES)
def _packer(shape: Ints, own: torch.dtype, is_transposed: bool, dtype: torch.dtype) -> Launch:
    matrix = ops.placeholder("matrix", shape, from_torch(own))
    panels = _packing(matrix, is_transposed, dtype)
    result = Result(dtype, panels.shape, tuple(range(panels.rank)), dtype)
    return Launch(
        Kernel(load(artifact_for(Graph([matrix], {"panels": panels}))), 0, (shape,), (result,), False), {}, CPU
    )


def _pack(weight: Tensor, is_transposed: bool, dtype: torch.dtype) -> Tensor:
    if not weight.is_cpu:  # where that would clear its mark
        checked_address(weight)
    if not weight.is_contiguous():
        weight, is_transposed = weight.detach().t().contiguous(), not is_transposed
    launch = _packer(tuple(weight.shape), weight.dtype, is_transposed, dtype)
    (result, shape), address = launch.outputs[0], read_address(weight)
    return launch.compute([address], [launch.blank_for(result, shape or (), weight.device)], None)[0]


def panels_of(weight: Tensor, is_transposed: bool, dtype: torch.dtype, at_once: bool = True) -> Any:
    """`weight`, or its transpose, is (depth, columns). It is rounded to `dtype`.

    Unless `at_once`, this gives None the first time, since an activation, or a weight in training, does not come again.
    """
    if weight.is_cpu and not mark(weight):
        return _pack(weight, is_transposed, dtype)
    kept = vars(weight.untyped_storage()).setdefault("netkiln_panels", {})
    (rows, columns), (down, across) = weight.shape, weight.stride()
    layout = (columns, rows, across, down) if is_transposed else (rows, columns, down, across)
    key = read_address(weight), layout, weight.dtype, dtype
    if (panels := kept.get(key)) is None:
        panels = kept[key] = _pack(weight, is_transposed, dtype) if at_once or key in kept else None
    return panels


def was_seen(weight: Tensor) -> bool:
    """Whether a product on the device has read its storage since that was last written to."""
    return hasattr(weight.untyped_storage(), "netkiln_panels")
