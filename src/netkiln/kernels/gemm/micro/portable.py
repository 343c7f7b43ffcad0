"""For every CPU. LLVM makes the multiply-add an FMA where there is one, as with AVX2 and AVX-512."""

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, INT16, UINT8
from netkiln.kernels.gemm.blocks import BlockMicrokernel, IntegerBlocks
from netkiln.kernels.gemm.microkernel import Microkernel
from netkiln.lang.casts import BFLOAT16

_INTEGERS = [dtypes.as_dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


class ShortPairs(Microkernel):
    """Quantized operands stay short in memory, even where no instruction multiplies them so."""

    cost = 2.0
    step_depth = 2
    spare_registers = 2


VARIANTS = [
    *(Microkernel(dtype, dtype) for dtype in (FLOAT32, FLOAT64, *_INTEGERS)),
    Microkernel(FLOAT32, BFLOAT16),
    Microkernel(FLOAT32, FLOAT16),
    BlockMicrokernel(FLOAT32, UINT8),
    IntegerBlocks(INT8, UINT8),
    ShortPairs(INT16, INT8),
    ShortPairs(INT16, INT16),
]
