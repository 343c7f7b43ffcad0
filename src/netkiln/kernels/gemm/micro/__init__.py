"""The microkernels: a module for each family of instructions, which lists its `VARIANTS`."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module

from netkiln.base.dtypes import DType
from netkiln.kernels.gemm.blocks import BlockFormat, BlockMicrokernel
from netkiln.kernels.gemm.microkernel import Microkernel
from netkiln.lang import Target

# The cheapest that suits is chosen, and of equals the first.
_FAMILIES = [
    "neon_fma",
    "neon_dot",
    "neon_matrix",
    "x86_bfloat16",
    "x86_vnni",
    "x86_byte_pairs",
    "x86_short_pairs",
    "portable",
]

_ALL: list[Microkernel] = [each for name in _FAMILIES for each in import_module(f"{__name__}.{name}").VARIANTS]
MICROKERNELS = [each for each in _ALL if not isinstance(each, BlockMicrokernel)]
BLOCK_MICROKERNELS = [each for each in _ALL if isinstance(each, BlockMicrokernel)]


def cheapest(target: Target, suits: Callable[[Microkernel], bool]) -> Microkernel | None:
    by_cost = sorted(MICROKERNELS, key=lambda each: each.cost)
    return next((each for each in by_cost if each.runs_on(target) and suits(each)), None)


def plain(target: Target, dtype: DType) -> Microkernel:
    """The one that multiplies and sums in `dtype` itself."""
    found = cheapest(target, lambda each: each.left == each.right == each.accumulator == dtype)
    assert found, dtype
    return found


def for_blocks(target: Target, format: BlockFormat, left: DType) -> BlockMicrokernel:
    suited = [each for each in BLOCK_MICROKERNELS if each.left == left and format.bits in each.bits]
    return replace(min((each for each in suited if each.runs_on(target)), key=lambda each: each.cost), format=format)
