"""The loss of connectionist temporal classification (CTC), and its gradient.

A target's states are its labels, with a blank before, between and after them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from netkiln import ops
from netkiln.base.dtypes import FLOAT64, INT64
from netkiln.frontends.aten.arguments import flat, floats_only, require
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value
from netkiln.ops.core import sizes
from netkiln.ops.dynamic import provided, read_sizes, with_shape
from netkiln.ops.indexing import along_axis
from netkiln.ops.numerics import log_sum_exp

Lengths: TypeAlias = Value | Sequence[Size]


class _Lattice(NamedTuple):
    frames: Value  # (batch, 1): how many are valid
    last: Value  # (batch, 1): the last state
    labels: Value  # (batch, states)
    scores: Value  # (time, batch, states): the log probability of each state's label, in float64


def _lattice(log_probs: Value, targets: Value, input_lengths: Lengths, target_lengths: Lengths, blank: int) -> _Lattice:
    floats_only(log_probs)
    require(log_probs.rank == 3 and targets.rank in (1, 2), "log_probs must be 3-D, and targets 1-D or 2-D")
    time, batch, classes = log_probs.shape
    frames, counts = (
        with_shape(ops.cast(flat(each), INT64) if isinstance(each, Value) else sizes(list(each)), [batch], "a length")
        for each in (input_lengths, target_lengths)
    )
    frames = provided(frames, (frames >= 0) & (frames <= time), "input_lengths must be from 0 to the input's length")
    if targets.rank == 2:
        targets = with_shape(targets, [batch, targets.shape[1]], "targets")
        starts, fits = ops.iota(batch) * targets.shape[1], counts <= targets.shape[1]
    else:
        starts, fits = ops.cumulative(counts, "add", 0) - counts, ops.equal(ops.reduce_sum(counts), targets.size)
    counts = provided(counts, fits & (counts >= 0), "target_lengths do not fit the targets")
    (longest,) = read_sizes(ops.maximum(ops.reduce_max(counts), 0))
    states, last = ops.iota(2 * longest + 1), counts[:, None] * 2
    is_label = ops.equal(states & 1, 1) & (states < last)
    pool = ops.pad(ops.cast(flat(targets), INT64), [(0, 1)], blank)
    labels = ops.take(pool, ops.where(is_label, starts[:, None] + (states >> 1), targets.size), 0)
    labels = provided(labels, (labels >= 0) & (labels < classes), "the blank and the targets must be in label range")
    scores = ops.gather(log_probs, along_axis(ops.broadcast_to(labels, [time, *labels.shape]), 2))
    return _Lattice(frames[:, None], last, labels, ops.where(states <= last, ops.cast(scores, FLOAT64), -math.inf))


def _walk(lattice: _Lattice, direction: int) -> tuple[Value, Value]:
    """The log probability of reaching each state at each time, from the start (1) or the end (-1), and the last."""
    time, states = lattice.scores.shape[0], ops.iota(lattice.labels.shape[1])

    def shifted(x: Value, steps: int, fill: float) -> Value:
        return ops.pad(x, [(0, 0), (steps * direction, -steps * direction)], fill)

    may_skip = ~ops.equal(lattice.labels, shifted(lattice.labels, 2, -1))

    def advance(trip: Value, before: Value) -> tuple[bool, list[Value], list[Value]]:
        frame = trip if direction > 0 else time - 1 - trip
        ways = [before, shifted(before, 1, -math.inf), ops.where(may_skip, shifted(before, 2, -math.inf), -math.inf)]
        after = log_sum_exp(ops.stack(ways, 0), (0,))[0] + ops.gather(lattice.scores, [frame])
        is_valid = frame < lattice.frames
        return True, [ops.where(is_valid, after, before)], [ops.where(is_valid, after, -math.inf)]

    origin = ops.equal(states, lattice.last * (direction < 0))
    (final,), (steps,) = ops.loop(time, [ops.log(ops.cast(origin, lattice.scores.dtype))], advance)
    return steps if direction > 0 else ops.flip(steps, 0), final


def _losses_and_alphas(lattice: _Lattice) -> tuple[Value, Value]:
    alphas, final = _walk(lattice, 1)
    endings = ops.where(ops.iota(final.shape[1]) >= lattice.last - 1, final, -math.inf)
    return -log_sum_exp(endings, (1,))[:, 0], alphas


@aten_op("_ctc_loss")
def ctc_loss(
    log_probs: Value,
    targets: Value,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Value, Value]:
    losses, alphas = _losses_and_alphas(_lattice(log_probs, targets, input_lengths, target_lengths, blank))
    return ops.cast(losses, log_probs.dtype), ops.cast(ops.move_axis(alphas, 0, 1), log_probs.dtype)


@aten_op("_ctc_loss_backward")
def ctc_loss_backward(
    gradient: Value,
    log_probs: Value,
    targets: Value,
    input_lengths: Lengths,
    target_lengths: Lengths,
    losses: Value,
    alphas: Value,
    blank: int,
    zero_infinity: bool = False,
) -> Value:
    """As PyTorch's, it is the gradient of the logits that a log softmax made `log_probs` from."""
    lattice = _lattice(log_probs, targets, input_lengths, target_lengths, blank)
    losses, alphas = _losses_and_alphas(lattice)  # the saved ones are rounded, and large logarithms cancel here
    through = alphas + _walk(lattice, -1)[0]
    is_used = ops.iota(lattice.labels.shape[1]) <= lattice.last
    shares = ops.where(is_used, ops.exp(through - lattice.scores + losses[:, None]), 0)
    places = along_axis(ops.broadcast_to(lattice.labels, shares.shape), 2)
    occupancy = ops.cast(ops.scatter(ops.full(log_probs.shape, 0, FLOAT64), places, shares, "add"), log_probs.dtype)
    is_impossible = ops.equal(losses, math.inf)[:, None]
    slopes = ops.where(is_impossible, math.nan, ops.exp(log_probs) - occupancy) * gradient[:, None]
    is_valid = ops.iota(log_probs.shape[0])[:, None, None] < lattice.frames
    return ops.where(is_valid & ~(is_impossible & zero_infinity), slopes, 0)
