"""Attention as serving and training libraries ask for it: with lengths, pages, sinks, dropout and statistics.

Queries, keys and values are (batch, heads, length, size). Narrow floats compute in float32, and round once.
"""

import math
from functools import partial
from typing import Any, NamedTuple

from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, FLOAT32, INT64, UINT8, UINT64
from netkiln.base.errors import ModelError
from netkiln.ir import Operand, Size, Value, dim
from netkiln.ops import attention
from netkiln.ops.attention import Band
from netkiln.ops.control import loop
from netkiln.ops.core import same_dtype
from netkiln.ops.dynamic import checked, flat_nonzero, mixed_bits, provided, with_shape
from netkiln.ops.elementwise import cast, equal, exp, minimum, remainder, where
from netkiln.ops.gradients import pull_back, sum_to
from netkiln.ops.indexing import gather, iota, scatter, take
from netkiln.ops.movement import broadcast_to, expand_dims, full, move_axis, narrow, pad_axis, reshape
from netkiln.ops.nn import sigmoid
from netkiln.ops.numerics import log_sum_exp
from netkiln.ops.quantizers import group_of_rows
from netkiln.ops.reduction import reduce_max, reduce_sum
from netkiln.ops.weights import unpack_bits


class Attention(NamedTuple):
    query: Value
    key: Value
    value: Value
    mask: Value | None = None  # true for the keys that take part
    bias: Value | None = None  # added to the scaled scores
    scale: float | None = None
    behind: int | None = None
    ahead: int | None = None
    from_end: bool = False  # whether the last query, and not the first, stands at the same key
    query_lengths: Value | None = None
    key_lengths: Value | None = None
    block_table: Value | None = None  # with it, keys and values are (blocks, heads, block size, size)
    sink: Value | None = None  # for each head, the logit of one more key, whose value is 0
    kept_bits: Value | None = None  # from `dropout_bits`, for each weight
    keep_probability: float = 1.0


class _Prepared(NamedTuple):
    """In the arithmetic type, without pages, and with every mask but the band in the bias."""

    query: Value
    key: Value
    value: Value
    bias: Value | None
    band: Band
    offset: Operand
    scale: float | None
    is_query: Value | None

    def stages(self) -> attention.Stages:
        return attention.attention(*self[:4], band=self.band, offset=self.offset, scale=self.scale)

    def unpadded(self, x: Value, fill: float = 0) -> Value:
        return x if self.is_query is None else where(self.is_query, x, fill)


def _lengths(given: Value | None, batch: Size, most: Size, role: str) -> Value | None:
    if given is None:
        return None
    lengths = reshape(cast(with_shape(given, [batch], role), INT64), [batch, 1, 1, 1])
    return provided(lengths, (lengths >= 0) & (lengths <= most), f"{role} must be from 0 to the number of positions")


def _from_pages(cache: Value, table: Value, lengths: Value | None) -> Value:
    """Beyond a sequence's end, the table may hold anything."""
    (batch, pages), (_, heads, block, size) = table.shape, cache.shape
    if lengths is not None:
        table = where(iota(pages) * block < lengths[:, 0, 0], table, 0)
    return reshape(move_axis(gather(cache, [table]), 1, 2), [batch, heads, pages * block, size])


def _prepare(given: Attention) -> _Prepared:
    query, key, value, table = given.query, given.key, given.value, given.block_table
    if {query.rank, key.rank, value.rank} != {4} or not dtypes.is_float(same_dtype(query.type, key.type, value.type)):
        raise ModelError(f"query, key and value must be floats of (batch, heads, length, size), not {query.type}")
    batch, heads, queries, _ = query.shape
    if table is not None:
        table = with_shape(table, [batch, table.shape[-1]], "block_table")
    keys = key.shape[2] * (1 if table is None else table.shape[1])
    query_lengths = _lengths(given.query_lengths, batch, queries, "query_lengths")
    key_lengths = _lengths(given.key_lengths, batch, keys, "key_lengths")
    if table is not None:
        key, value = (_from_pages(each, table, key_lengths) for each in (key, value))
    dtype = dtypes.arithmetic_dtype(query.dtype)
    query, key, value = (cast(each, dtype) for each in (query, key, value))
    biases = [attention.mask_as_bias(each, dtype) for each in (given.mask, given.bias) if each is not None]
    for each in biases:
        broadcast_to(each, [batch, heads, queries, keys])  # for its error
    if key_lengths is not None:  # what lies beyond may be NaN, which a weight of 0 would not hide
        key, value = (where(iota(keys)[:, None] < key_lengths, each, 0) for each in (key, value))
        biases.append(attention.mask_as_bias(iota(keys) < key_lengths, dtype))
    offset: Operand = 0
    if given.from_end:
        offset = (keys if key_lengths is None else key_lengths) - (queries if query_lengths is None else query_lengths)
    is_query = None if query_lengths is None else iota(queries)[:, None] < query_lengths
    query = query if is_query is None else where(is_query, query, 0)
    bias = sum(biases[1:], biases[0]) if biases else None
    return _Prepared(query, key, value, bias, Band(given.behind, given.ahead), offset, given.scale, is_query)


def _weights(given: Attention, prepared: _Prepared) -> Value:
    """Before dropout."""
    stages = prepared.stages()
    if given.sink is None:
        return stages.weights
    sink = reshape(cast(with_shape(given.sink, given.query.shape[1:2], "sink"), stages.logits.dtype), [-1, 1, 1])
    return stages.weights * sigmoid(log_sum_exp(stages.logits, (3,)) - sink)


def _dropped(given: Attention, weights: Value) -> Value:
    if given.kept_bits is None:
        return weights
    flags = unpack_bits(reshape(given.kept_bits, [-1]), 1)
    flags = checked(flags, lambda needs: needs.at_least(flags.size, weights.size, "{0} bits cannot mask {1} weights"))
    kept = cast(reshape(narrow(flags, 0, 0, weights.size), weights.shape), BOOL)
    return where(kept, weights / given.keep_probability, 0)


def attend(given: Attention) -> Value:
    """A query that sees no key, or is beyond its sequence's end, gives zeros."""
    prepared = _prepare(given)
    if given.sink is None and given.kept_bits is None:
        result = prepared.stages().result
    else:
        result = attention.weighted_values(_dropped(given, _weights(given, prepared)), prepared.value)
    return cast(prepared.unpadded(result), given.query.dtype)


def statistics(given: Attention) -> tuple[Value, Value]:
    """Each row's largest logit, and the sum of its exponentials after that is taken away. A head is stored at once."""
    prepared = _prepare(given)
    heads = prepared.query.shape[1]

    def of_head(head: Value) -> tuple[bool, list[Value], list[Value]]:
        def own(x: Value) -> Value:
            is_shared = x.rank < 3 or x.shape[-3] == 1
            return x if is_shared else take(x, reshape(head * x.shape[-3] / heads, [1]), -3)

        query, key, value = map(own, prepared[:3])
        bias = None if prepared.bias is None else own(prepared.bias)
        logits = prepared._replace(query=query, key=key, value=value, bias=bias).stages().logits
        largest = reduce_max(logits, -1)
        total = where(equal(largest, -math.inf), 0, reduce_sum(exp(logits - largest), -1))
        return True, [], [prepared.unpadded(largest, -math.inf)[:, 0, :, 0], prepared.unpadded(total)[:, 0, :, 0]]

    shape = heads, prepared.query.shape[0], prepared.query.shape[2]
    largest, total = (move_axis(reshape(each, shape), 0, 1) for each in loop(heads, [], of_head)[1])
    if given.sink is None:
        return largest, total
    sink = cast(with_shape(given.sink, [heads], "sink"), total.dtype)[:, None]
    raised = where(sink > largest, sink, largest)
    return raised, total * exp(largest - raised) + exp(sink - raised)


def gradients(gradient: Value, given: Attention, y: Value | None, log_sums: Value | None) -> dict[str, Value]:
    """By the names of the arguments.

    If these keys are a part of those that were attended to, `y` and `log_sums` are the result and the logarithms of
    the softmax's sums for them all.
    """
    if given.block_table is not None:
        raise NotImplementedError("attention to pages has no derivative")
    prepared, shape = _prepare(given), (*given.query.shape[:3], given.value.shape[3])
    wide = partial(cast, dtype=prepared.query.dtype)
    gradient = prepared.unpadded(wide(with_shape(gradient, shape, "the gradient")))
    if log_sums is None:
        weights = _weights(given, prepared)
    else:
        logits, log_sums = prepared.stages().logits, wide(with_shape(log_sums, shape[:3], "log_sums"))[..., None]
        weights = prepared.unpadded(where(equal(logits, -math.inf), 0, exp(logits - log_sums)))
    of_weights, of_value = pull_back(attention.weighted_values, [_dropped(given, weights), prepared.value], gradient)
    of_weights = _dropped(given, of_weights)
    expected = reduce_sum(of_weights * weights if y is None else gradient * wide(with_shape(y, shape, "y")), 3)
    of_logits = weights * (of_weights - expected)
    of_query, of_key = pull_back(partial(attention.scaled_scores, scale=given.scale), prepared[:2], of_logits)
    found = {"query": of_query, "key": of_key, "value": of_value}
    found |= {name: sum_to(of_logits, x.shape) for name in ("mask", "bias") if (x := getattr(given, name)) is not None}
    if given.sink is not None:
        share = 1 - reduce_sum(weights, 3) if log_sums is None else exp(wide(given.sink)[:, None, None] - log_sums)
        found["sink"] = -reduce_sum(prepared.unpadded(share * expected), (0, 2, 3), keepdims=False)
    return found


def attention_backward(gradient: Value, *arguments: Any) -> tuple[Value, ...]:
    """Takes those of `Attention`, then `y` and `log_sums`. Gives the gradients of query, key, value, bias and sink."""
    given = Attention(*arguments[:-2])
    found, nothing = gradients(gradient, given, *arguments[-2:]), full([0], 0, gradient.dtype)
    names = "query", "key", "value", "bias", "sink"
    return tuple(cast(found[name], getattr(given, name).dtype) if name in found else nothing for name in names)


def merge_attention(
    first: Value, first_max: Value, first_sum: Value, second: Value, second_max: Value, second_sum: Value
) -> tuple[Value, Value, Value]:
    """Attention to two sets of keys as one, and its statistics. They lack the results' last axis."""
    largest = where(first_max > second_max, first_max, second_max)
    parts = ((first_max, first_sum), (second_max, second_sum))
    a, b = (where(equal(own, -math.inf), 0, total * exp(own - largest)) for own, total in parts)
    mixed = cast(first, a.dtype) * a[..., None] + cast(second, a.dtype) * b[..., None]
    result = cast(mixed / where(equal(a + b, 0), 1, a + b)[..., None], first.dtype)
    return with_shape(result, first.shape, "the result"), largest, a + b


def _starts(ends: Value) -> Value:
    return pad_axis(ends, 0, 1, -1)


def _checked_ends(ends: Value, rows: Size, longest: Size) -> Value:
    ends = cast(with_shape(ends, [ends.size], "ends"), INT64)
    lengths = ends - _starts(ends)
    fits = (lengths >= 0) & (lengths <= longest) & (ends <= rows)
    return provided(ends, fits, "the sequences' ends must not fall, nor pass the rows or the longest length")


def pad_sequences(x: Value, ends: Value, longest: Size) -> Value:
    """Sequences that lie end to end in (rows, ...), as (sequences, longest, ...) with zeros after each."""
    ends = _checked_ends(ends, x.shape[0], longest)
    rows = _starts(ends)[:, None] + iota(longest)
    is_own = rows < ends[:, None]
    return where(expand_dims(is_own, range(2, x.rank + 1)), gather(x, [where(is_own, rows, 0)]), 0)


def join_sequences(x: Value, ends: Value, rows: Size) -> Value:
    """The inverse of `pad_sequences`. Rows after the last end are zeros."""
    ends = _checked_ends(with_shape(ends, x.shape[:1], "ends"), rows, x.shape[1])
    sequence = group_of_rows(ends, rows)
    position = minimum(iota(rows) - gather(_starts(ends), [sequence]), x.shape[1] - 1)
    return where(expand_dims(iota(rows) < ends[-1], range(1, x.rank - 1)), gather(x, [sequence, position]), 0)


def write_slots(cache: Value, x: Value, slots: Value) -> Value:
    """`cache` is (blocks, block size, ...). Each row of `x` goes to its slot, counted flat, unless that is negative."""
    slots = cast(with_shape(slots, x.shape[:1], "slots"), INT64)
    x = with_shape(x, [x.shape[0], *cache.shape[2:]], "x")
    written = flat_nonzero(slots >= 0)
    slots, block = gather(slots, [written]), cache.shape[1]
    return scatter(cache, [slots / block, remainder(slots, block)], gather(x, [written]))


def dropout_bits(state: Value, count: Size, probability: float) -> Value:
    """Bytes with a bit for each of `count` elements, lowest first, which is 0 with `probability`.

    `state` is a seed and an offset, and the same two give the same bits.
    """
    if not 0 <= probability <= 1:
        raise ModelError(f"a probability is from 0 to 1, not {probability}")
    length = dim.ceil_div(count, 8)
    draws = mixed_bits(cast(with_shape(state, [2], "state"), UINT64), [length, 8])
    is_kept = cast(cast(draws >> 40, INT64), FLOAT32) >= probability * 2**24
    return cast(reduce_sum(cast(is_kept, INT64) << iota(8), 1, keepdims=False), UINT8)
