"""Rotary position embedding (Su et al., "RoFormer", 2021): each pair of the last axis turns by an angle.

A pair is two neighbours if `interleaved`, and otherwise one element of each half.
"""

from netkiln.ir import Value
from netkiln.ops.elementwise import equal, where
from netkiln.ops.indexing import iota
from netkiln.ops.movement import pad_axis
from netkiln.ops.nn import widening


def rotate_half(x: Value, *, interleaved: bool) -> Value:
    """Each pair (a, b) becomes (-b, a). Shifts keep the loads contiguous, and fuse."""
    position = iota(x.shape[-1])
    apart = 1 if interleaved else x.shape[-1] // 2
    is_first = equal(position & 1, 0) if interleaved else position < apart
    return where(is_first, -pad_axis(x, -1, -apart, apart), pad_axis(x, -1, apart, -apart))


@widening
def rotate(x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """`cos` and `sin` have an entry for each element of a pair."""
    return x * cos + rotate_half(x, interleaved=interleaved) * sin
