"""A fused block: a depthwise convolution or a pool with the GEMMs before and after it, a few lines at a time.

MobileNetV2's inverted residual is one. The method is that of Alwani et al., "Fused-Layer CNN Accelerators" (2016).

The wide pictures between them never exist whole. Each thread keeps the lines that it needs in its own cache, and
the parts address them as if they were the whole picture.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

from netkiln.base.dtypes import UINT8
from netkiln.base.lazy import cached_property
from netkiln.formats.abi import ALIGNMENT
from netkiln.ir import Size, dim
from netkiln.kernels.conv.depthwise import Depthwise
from netkiln.kernels.core.launch import THREADS, Launch
from netkiln.kernels.core.loops import share, split_index
from netkiln.kernels.gemm.driver import MatMul
from netkiln.lang import Expr, Kernel, Pointer, Target, greater_of, lesser_of

BEFORE, AFTER = -1, -2  # as operands: the pictures that go into the window and come out of it

_MOST_LINES = 8
_LINES_PER_SEGMENT = 12

KernelType = TypeVar("KernelType", MatMul, Depthwise)


@dataclass(frozen=True)
class Part(Generic[KernelType]):
    kernel: KernelType
    operands: tuple[int, ...]  # for each of its own, one of the block's


@dataclass(frozen=True)
class FusedBlock:
    """A unit of work is a segment of a picture's lines."""

    first: Part[MatMul] | None
    window: Part[Depthwise]
    last: Part[MatMul] | None
    line_bytes: tuple[Size, Size]  # before the window and after it, or 0 where that picture is stored
    target: Target

    @property
    def _kernels(self) -> list[MatMul | Depthwise]:
        return [part.kernel for part in (self.first, self.window, self.last) if part]

    @cached_property
    def segments(self) -> Size:
        """Neighbours both compute the lines between them, so there are only as many as keep the threads busy."""
        (pictures, height), threads = (each.extent for each in self.window.kernel.lines), THREADS.dim
        wanted = dim.clamp(height // _LINES_PER_SEGMENT // threads, 1, 4 * threads - 3) * threads
        return dim.clamp(dim.ceil_div(wanted, pictures), 1, dim.maximum(height, 1))

    @cached_property
    def band(self) -> Size:
        """How many lines of results are made at a time."""
        (before, after), window = self.line_bytes, self.window.kernel.window
        shared_lines = window.spans[0] - window.strides[0]
        room = self.target.l2_bytes // self.target.tuning.l2_per_rows - before * shared_lines
        return dim.clamp(room // (before * window.strides[0] + after), 1, _MOST_LINES)

    @property
    def units(self) -> Size:
        return self.window.kernel.lines[0].extent * self.segments

    @property
    def work(self) -> Size:
        return sum(kernel.work for kernel in self._kernels)

    @property
    def _scratch_sizes(self) -> list[Size]:
        (before, after), window = self.line_bytes, self.window.kernel.window
        own = dim.maximum(*(kernel.scratch_bytes for kernel in self._kernels))
        sizes = own, before * ((self.band - 1) * window.strides[0] + window.spans[0]), after * self.band
        return [dim.ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes]

    @property
    def scratch_bytes(self) -> Size:
        return sum(self._scratch_sizes)

    def emit(self, k: Kernel, launch: Launch) -> None:
        depthwise, (own, wide, _) = self.window.kernel, map(k.size, self._scratch_sizes)
        (pictures, height), band = (each.extent for each in depthwise.lines), k.size(self.band)
        kept, results = launch.scratch(UINT8) + own, launch.scratch(UINT8) + (own + wide)
        before, after = map(k.size, self.line_bytes)
        with launch.units() as unit:
            picture, segment = split_index(k, unit, [pictures, self.segments])
            start, count = share(k.size(height), k.size(self.segments), segment)
            low, high = k.variable(0), k.variable(0)  # the input's lines from low up to high are kept
            y = k.variable(start)
            with k.loop_while(lambda: y.value < start + count):
                lines = lesser_of(start + count - y.value, band)
                top = picture * k.size(height) + y.value
                needed, end = self._lines_under(k, picture, y.value, lines)
                pointers = {BEFORE: kept + -needed * before, AFTER: results + -top * after}
                if self.first:
                    fresh, width = greater_of(high.value, needed), k.size(depthwise.under[1].extent)
                    with k.when(fresh > needed):
                        kept.copy_from(kept + (needed - low.value) * before, (fresh - needed) * before)
                    self.first.kernel.emit_rows(k, _view(launch, self.first, pointers), fresh * width, end * width)
                    low.value, high.value = needed, end
                depthwise.emit_lines(k, _view(launch, self.window, pointers), top, top + lines)
                if self.last:
                    width = k.size(depthwise.across.extent)
                    rows = top * width, (top + lines) * width
                    self.last.kernel.emit_rows(k, _view(launch, self.last, pointers), *rows)
                y.value += lines

    def _lines_under(self, k: Kernel, picture: Expr, y: Expr, lines: Expr) -> tuple[Expr, Expr]:
        """The input's lines that `lines` lines of results from `y` on need, counted over all pictures."""
        window, height = self.window.kernel.window, k.size(self.window.kernel.under[0].extent)
        top = y * window.strides[0] - k.size(window.pads[0][0])
        ends = top, top + (lines - 1) * window.strides[0] + window.spans[0]
        start, stop = (picture * height + lesser_of(greater_of(end, 0), height) for end in ends)
        return start, stop


def _view(launch: Launch, part: Part[KernelType], pictures: dict[int, Pointer]) -> Launch:
    return launch.for_part([pictures.get(operand, operand) for operand in part.operands])
