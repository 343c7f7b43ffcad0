"""Counts of n-grams of integers."""

from collections.abc import Sequence

import numpy as np

from netkiln import ops
from netkiln.base.dtypes import FLOAT32, INT64
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value, dim


@onnx_op(since=9)
def TfIdfVectorizer(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    if pool_strings:
        raise UnsupportedError("n-grams of strings are not supported")
    if mode not in ("TF", "IDF", "TFIDF") or x.rank not in (1, 2):
        raise ModelError(f"it cannot take the {mode} of {x.type}")
    rows, counts = ops.cast(x if x.rank == 2 else ops.expand_dims(x, 0), INT64), []
    for length, pool in enumerate(np.split(np.array(pool_int64s, INT64), ngram_counts[1:]), 1):
        grams = pool.reshape(-1, length)
        total = ops.full([rows.shape[0], len(grams)], 0, FLOAT32)
        most_skip = max_skip_count if length > 1 else 0
        for step in range(1, most_skip + 2) if min_gram_length <= length <= max_gram_length else ():
            starts = ops.iota(dim.maximum(rows.shape[1] - step * (length - 1), 0))
            windows = ops.take(rows, ops.expand_dims(starts, 1) + np.arange(length) * step, 1)
            is_same = ops.cast(ops.equal(ops.expand_dims(windows, 2), ops.constant(grams)), FLOAT32)
            total += ops.reduce_sum(ops.reduce_min(is_same, 3, False), 1, False)
        counts.append(total)
    empty = ops.full([max(ngram_indexes) + 1, rows.shape[0]], 0, FLOAT32)
    by_gram = ops.transpose(ops.concat(counts, 1), (1, 0))
    y = ops.transpose(ops.scatter(empty, [ops.constant(ngram_indexes, INT64)], by_gram, "add"), (1, 0))
    y = ops.minimum(y, 1) if mode == "IDF" else y
    y = y * np.array(weights, FLOAT32) if weights and mode != "TF" else y
    return y if x.rank == 2 else ops.squeeze(y, 0)
