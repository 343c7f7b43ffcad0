"""The operators that only a lowered graph has. Each stands for a kernel, and states its own type."""

from netkiln.ir import Needs, Op, TensorType
from netkiln.ops.core import Primitive


def _declared(needs: Needs, *inputs: TensorType, type: TensorType, **attrs: object) -> TensorType:
    return type


# Their second input is what the microkernel's `pack` gives. A convolution's batch of matrices is its groups, and if
# it has padding, its third input is a run of that. A product's third input picks the matrix for each of its batch.
PACKED_MATMUL = Primitive("packed_matmul", _declared, None)
PACKED_CONV = Primitive("packed_conv", _declared, None)

# A constant whose `panels` are packed as they are written.
PACKED_WEIGHTS = Primitive("packed_weights", _declared, None)

# Rows as its `microkernel` takes them for weights in blocks.
ROUND_ROWS = Primitive("round_rows", _declared, None)

# It takes the picture, a pixel of zeros, and the panels of the transformed weights and of the plain ones.
WINOGRAD_CONV = Primitive("winograd_conv", _declared, None)

DEPTHWISE_CONV = Primitive("depthwise_conv", _declared, None)

# It takes queries, transposed keys and values, then the band's offset if it has a `band`, a bias if it `has_bias`,
# and the other operands of its chains `logits` and `weights`.
ATTENTION = Primitive("attention", _declared, None)

# The three steps of cached attention. The first two end with the spans, the sessions and their offset in a page.
APPEND_KV = Primitive("append_kv", _declared, None)
PAGED_ATTENTION = Primitive("paged_attention", _declared, None)
MERGE_PARTS = Primitive("merge_parts", _declared, None)

# How many of their first inputs are formulas. The others are in memory.
FORMULA_INPUTS: dict[Op, int] = {APPEND_KV: 2, PAGED_ATTENTION: 1, MERGE_PARTS: 0}

# Memory that one kernel leaves to the next. It is in no graph.
WORKSPACE = Primitive("workspace", _declared, None)

# These read their operands from memory, where the others evaluate formulas.
GEMMS = (PACKED_MATMUL, PACKED_CONV, WINOGRAD_CONV)
