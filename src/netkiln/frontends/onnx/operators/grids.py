"""Sampling at a grid of positions, and making such grids."""

from netkiln.base.errors import ModelError
from netkiln.frontends.deferred import sizes_in
from netkiln.frontends.onnx.operators.choices import choose, one_of
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value
from netkiln.ops.resize import Mode
from netkiln.ops.sampling import affine_grid, grid_sample

# Opset 20 dropped the "bi", and files have both spellings on both sides of it.
_MODES: dict[str, Mode] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}


@onnx_op(since=16)
def GridSample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    padding = one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    return grid_sample(x, grid, mode=choose("mode", mode, _MODES), padding=padding, align_corners=bool(align_corners))


@onnx_op(since=20)
def AffineGrid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    shape = sizes_in(size, "the size")
    if len(shape) not in (4, 5):
        raise ModelError(f"size must have 4 or 5 elements, not {len(shape)}")
    return affine_grid(theta, shape[2:], align_corners=bool(align_corners))
