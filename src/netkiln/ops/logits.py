"""What narrows a language model's choice of the next token."""

import math

from netkiln.base import dtypes
from netkiln.base.dtypes import INT64
from netkiln.ir import Value
from netkiln.ops.dynamic import with_shape
from netkiln.ops.elementwise import cast, equal, where
from netkiln.ops.indexing import along_axis, gather, iota, scatter
from netkiln.ops.nn import softmax
from netkiln.ops.reduction import cumulative, top_indices


def top_k_top_p(logits: Value, k: Value | None, p: Value | None) -> Value:
    """-inf for all but each row's `k` largest and their equals, and then all but the fewest whose share reaches `p`.

    A `k` that is below 1 or beyond the vocabulary keeps all. The largest always stays.
    """
    rows, count = logits.shape[:-1], logits.shape[-1]
    order = along_axis(top_indices(logits, count, -1, largest=False), -1)
    rising = cast(gather(logits, order), dtypes.arithmetic_dtype(logits.dtype))
    if k is not None:
        kept = cast(with_shape(k, rows, "k"), INT64)[..., None]
        least = gather(rising, along_axis(where((kept < 1) | (kept > count), 0, count - kept), -1))
        rising = where(rising < least, -math.inf, rising)
    if p is not None:
        rest = 1 - cast(with_shape(p, rows, "p"), rising.dtype)[..., None]
        is_cut = (cumulative(softmax(rising), "add", -1) <= rest) & ~equal(iota(count), count - 1)
        rising = where(is_cut, -math.inf, rising)
    return scatter(logits, order, cast(rising, logits.dtype))
