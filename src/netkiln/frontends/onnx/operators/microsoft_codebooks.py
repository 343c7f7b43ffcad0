"""Weights of four bits that stand for the entries of a table, as bitsandbytes stores them."""

import numpy as np

from netkiln import ops
from netkiln.base.dtypes import UINT8
from netkiln.frontends.onnx.registry import MICROSOFT, onnx_op
from netkiln.ir import Value
from netkiln.ops.nn import widening

_FP4_SIZES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# The normal distribution's quantiles, from QLoRA (Dettmers et al., 2023).
_NF4 = [-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0]
_NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]
_TABLES = {0: [*_FP4_SIZES, *-_FP4_SIZES], 1: _NF4}


@onnx_op(domain=MICROSOFT)
@widening
def MatMulBnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    codes = ops.reshape((ops.reshape(b, [b.size, 1]) >> ops.constant([4, 0], UINT8)) & 15, [2 * b.size])
    levels = ops.take(ops.constant(_TABLES[quant_type], a.dtype), ops.cast(codes[: N * K], "int64"), 0)
    scales = ops.broadcast_to(ops.reshape(absmax, [absmax.size, 1]), [absmax.size, block_size])
    weights = ops.reshape(levels * ops.reshape(scales, [scales.size])[: N * K], [N, K])
    return a @ (ops.transpose(weights, (1, 0)) if transB else weights)
