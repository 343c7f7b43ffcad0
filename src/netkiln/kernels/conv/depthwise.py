"""Depthwise convolution and pooling: a window that slides over each channel apart.

Vectors run along the channels. A strip of neighbouring results stays in registers, so that each value under the
windows of a line is loaded once for all of them.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass

from netkiln.base.dtypes import DType
from netkiln.ir import Shape, Size, dim
from netkiln.kernels.core.accumulator import LONGEST_FLOAT32_SUM, Accumulator
from netkiln.kernels.core.evaluate import Lanes, evaluate
from netkiln.kernels.core.formula import Formula, Index
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.core.loops import Indices, count_of, for_each_vector, set_indices, split_index
from netkiln.lang import Expr, Kernel, Target, greater_of, lesser_of, select
from netkiln.ops.linear import Window
from netkiln.ops.reduction import Reducer

_WIDEST_WINDOW = 32  # its taps are unrolled
_MOST_UNROLLED_COST = 12  # of the epilogue


@dataclass(frozen=True)
class Depthwise:
    lines: Indices  # the batch, and each spatial axis but the last
    across: Index
    channel: Index
    under: Indices  # a position in the input, for each spatial axis
    taps: Indices
    member: Index  # of a narrow group of channels, each of which every filter of the group reads
    window: Window
    combine: Reducer
    dtype: DType
    source: Formula  # by batch, `under` and channel
    weight: Formula | None  # by tap, member and channel
    epilogue: Formula  # may run twice for a result, since the last strip of a line overlaps the one before
    target: Target
    scratch_bytes = 0

    @staticmethod
    def suits(shape: Shape, window: Window, target: Target) -> bool:
        """For an input of `shape`. It reads the nearest column in place of padding, so there must be one."""
        has_column = dim.bounds(shape[-2])[0] > 0 or dim.bounds(sum(window.pads[-1]))[1] < window.spans[-1]
        is_small = window.kernel[-1] <= _WIDEST_WINDOW and math.prod(window.kernel) <= LONGEST_FLOAT32_SUM
        return has_column and is_small and dim.bounds(shape[-1])[1] >= target.lanes() // 2

    @property
    def strip(self) -> int:
        """How many neighbouring results are made at once. A line of known width is cut evenly."""
        width, longest = self.across.extent, (self.target.tuning.depthwise_registers - 1) // 2
        if not isinstance(width, int):
            return longest
        strips = -(-width // longest)
        return -(-width // strips)

    @property
    def strips(self) -> Size:
        return dim.ceil_div(self.across.extent, self.strip)

    @property
    def units(self) -> Size:
        return count_of(self.lines) * self.strips

    @property
    def work(self) -> Size:
        return count_of((*self.lines, self.across, self.channel)) * (
            count_of((*self.taps, self.member)) + self.epilogue.cost
        )

    def emit(self, k: Kernel, launch: Launch) -> None:
        with launch.units() as unit:
            line, strip = split_index(k, unit, [count_of(self.lines), self.strips])
            set_indices(k, self.lines, line)
            self._emit_strip(k, launch, strip)

    def emit_lines(self, k: Kernel, launch: Launch, start: Expr, stop: Expr) -> None:
        with k.loop(stop, start) as line:
            set_indices(k, self.lines, line)
            with k.loop(self.strips) as strip:
                self._emit_strip(k, launch, strip)

    def _emit_strip(self, k: Kernel, launch: Launch, strip: Expr) -> None:
        def emit(first: Expr, count: int) -> None:
            for_each_vector(k, self.channel, k.target.lanes(), lambda v: self._emit_vector(k, launch, first, count, v))

        width = k.size(self.across.extent)
        with k.when(width >= self.strip):
            emit(lesser_of(strip * self.strip, width - self.strip), self.strip)
        if dim.bounds(self.across.extent)[0] < self.strip:
            with k.when(width < self.strip), k.loop(width) as x:
                emit(x, 1)

    def _emit_vector(self, k: Kernel, launch: Launch, first: Expr, count: int, lanes: Lanes) -> None:
        taps = count_of(self.taps)
        accumulators = [Accumulator(k, self.combine, self.dtype, lanes.count, taps) for _ in range(count)]
        kernel, strides, dilations, pads = self.window
        with ExitStack() as loops:
            for axis, line in enumerate(self.lines[1:]):
                tap = k.symbols[self.taps[axis]] = loops.enter_context(k.loop(kernel[axis]))
                under = k.symbols[line] * strides[axis] + tap * dilations[axis] - k.size(pads[axis][0])
                k.symbols[self.under[axis]] = under
                loops.enter_context(k.when((under >= 0) & (under < k.size(self.under[axis].extent))))
            for member in range(int(dim.bounds(self.member.extent)[1])):
                k.symbols[self.member] = k.constant(member)
                self._include_line(k, launch, first, accumulators, lanes, member)
        self._apply_epilogue(k, launch, first, [accumulator.per_lane for accumulator in accumulators], lanes)

    def _include_line(
        self, k: Kernel, launch: Launch, first: Expr, accumulators: list[Accumulator], lanes: Lanes, member: int
    ) -> None:
        size, stride, dilation = self.window.kernel[-1], self.window.strides[-1], self.window.dilations[-1]
        before, after = self.window.pads[-1]
        users: dict[int, list[tuple[Accumulator, int]]] = {}
        for number, accumulator in enumerate(accumulators):
            for tap in range(size):
                users.setdefault(number * stride + tap * dilation, []).append((accumulator, tap))
        weights: dict[int, Expr] = {}
        for offset in sorted(users):
            under, last = first * stride + offset - k.size(before), k.size(self.under[-1].extent - 1)
            # Only the ends of a strip can lie in the padding.
            may_pad = offset < dim.bounds(before)[1] or max(users) - offset < dim.bounds(after)[1]
            k.symbols[self.under[-1]] = greater_of(lesser_of(under, last), 0) if may_pad else under
            value = evaluate(k, launch, self.source, lanes)
            if (width := self.member.extent) != 1 and isinstance(width, int):
                value = value.shuffle([lane - lane % width + member for lane in range(lanes.count)])
            if may_pad:
                value = select((under >= 0) & (under <= last), value, accumulators[0].identity)
            for accumulator, tap in users[offset]:
                if self.weight is None:
                    accumulator.include(value)
                    continue
                if tap not in weights:
                    k.symbols[self.taps[-1]] = k.constant(tap)
                    weights[tap] = evaluate(k, launch, self.weight, lanes)
                accumulator.include_product(value, weights[tap])

    def _apply_epilogue(self, k: Kernel, launch: Launch, first: Expr, results: list[Expr], lanes: Lanes) -> None:
        def store(number: Expr | int, result: Expr) -> None:
            k.symbols[self.across] = first + number
            evaluate(k, launch, self.epilogue, lanes, result)

        if self.epilogue.cost <= _MOST_UNROLLED_COST and lanes.mask is None:
            for number, result in enumerate(results):
                store(number, result)
            return
        kept = k.stack(self.dtype, len(results) * lanes.count)
        for number, result in enumerate(results):
            (kept + number * lanes.count).store(result)
        with k.loop(len(results)) as position:
            store(position, (kept + position * lanes.count).load(lanes.count))


class Pool(Depthwise):
    """The same kernel without weights, under the name that a profile should show."""
