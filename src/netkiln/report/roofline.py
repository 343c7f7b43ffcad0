"""The roofline plot: each kernel's speed against its operations for each byte, under the machine's limits."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from netkiln.report.markup import tag
from netkiln.report.peaks import Peaks

_WIDTH, _HEIGHT = 760, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, _WIDTH - 20, 12, _HEIGHT - 44


class Point(NamedTuple):
    intensity: float
    gflops: float
    share: float  # of the time
    label: str
    link: str


class _Axis:
    """Logarithmic, with some room around the values."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self.low, self.high, self._start, self._end = min(values) / 2, max(values) * 2, start, end

    def at(self, value: float) -> float:
        return self._start + (self._end - self._start) * math.log(value / self.low) / math.log(self.high / self.low)

    def ticks(self) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        marks = (digit * 10.0**power for power in powers for digit in ((1, 2, 5) if len(powers) <= 4 else (1,)))
        return [mark for mark in marks if self.low <= mark <= self.high]


def draw_roofline(points: Sequence[Point], peaks: Peaks | None) -> Element:
    intensities, speeds = [each.intensity for each in points], [each.gflops for each in points]
    if peaks:
        ridge, peak = peaks.flops_per_second / peaks.bytes_per_second, peaks.flops_per_second / 1e9
        intensities += [ridge / 2, ridge * 4]
        speeds += [peak, peak * min(intensities) / ridge]
    x, y = _Axis(intensities, _LEFT, _RIGHT), _Axis(speeds, _BOTTOM, _TOP)
    parts = [*_grid(x, y), *(_roof(x, y, peaks) if peaks else ())]
    for point in sorted(points, key=lambda each: -each.share):  # the small ones on top, where they can be reached
        radius = max(3.0, 24 * math.sqrt(point.share))
        dot = tag("circle", tag("title", point.label), cx=x.at(point.intensity), cy=y.at(point.gflops), r=radius)
        parts.append(tag("a", dot, href=point.link))
    return tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", class_="roofline", aria_label="Roofline plot")


def _grid(x: _Axis, y: _Axis) -> Iterator[Element]:
    for mark in x.ticks():
        yield tag("line", x1=x.at(mark), x2=x.at(mark), y1=_TOP, y2=_BOTTOM)
        yield tag("text", f"{mark:g}", x=x.at(mark), y=_BOTTOM + 16, text_anchor="middle")
    for mark in y.ticks():
        yield tag("line", x1=_LEFT, x2=_RIGHT, y1=y.at(mark), y2=y.at(mark))
        yield tag("text", f"{mark:g}", x=_LEFT - 6, y=y.at(mark) + 4, text_anchor="end")
    yield tag("text", "Operations per byte", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6, text_anchor="middle")
    yield tag("text", "GFLOP/s", x=-(_TOP + _BOTTOM) / 2, y=14, text_anchor="middle", transform="rotate(-90)")


def _roof(x: _Axis, y: _Axis, peaks: Peaks) -> Iterator[Element]:
    peak, bandwidth = peaks.flops_per_second / 1e9, peaks.bytes_per_second / 1e9
    corners = [(x.low, x.low * bandwidth), (peak / bandwidth, peak), (x.high, peak)]
    yield tag("polyline", points=" ".join(f"{x.at(across):.1f},{y.at(up):.1f}" for across, up in corners))
    label = f"Limits: memory {bandwidth:.0f} GB/s, float32 {peak:.0f} GFLOP/s"
    yield tag("text", label, x=_LEFT + 8, y=_TOP + 14, class_="limit")
