"""Draws a graph as a history of commits is drawn: a row for each vertex, and a lane for each result that is alive.

That takes the same room for each kernel however many there are, and leaves the rest of the row for text.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from netkiln.report.flow import Vertex
from netkiln.report.markup import tag

_DOT_Y, _MARGIN, _SPACING, _MOST_WIDTH = 13, 8, 14, 220
_BOTTOM = 9999  # beyond any row's height
_COLOURS = 6


class _Row(NamedTuple):
    lane: int
    incoming: list[int]
    passing: list[int]
    is_read: bool


def draw_lanes(sources: Mapping[Vertex, Sequence[Vertex]]) -> Iterator[Element]:
    """A table cell for each vertex."""
    rows = list(_assign(sources))
    last = max((row.lane for row in rows), default=0)
    spacing = min(_SPACING, _MOST_WIDTH / max(last, 1))

    def x(lane: int) -> str:
        return f"{_MARGIN + lane * spacing:.4g}"

    for row in rows:
        strokes: dict[int, str] = defaultdict(str)
        for lane in row.passing:
            strokes[lane % _COLOURS] += f"M{x(lane)} 0V{_BOTTOM}"
        for lane in row.incoming:
            strokes[lane % _COLOURS] += f"M{x(lane)} 0Q{x(lane)} {_DOT_Y} {x(row.lane)} {_DOT_Y}"
        if row.is_read:
            strokes[row.lane % _COLOURS] += f"M{x(row.lane)} {_DOT_Y}V{_BOTTOM}"
        paths = (tag("path", d=path, class_=f"c{colour}") for colour, path in strokes.items())
        dot = tag("circle", cx=x(row.lane), cy=_DOT_Y, r=3.5, class_=f"c{row.lane % _COLOURS}")
        width = 2 * _MARGIN + last * spacing
        yield tag("td", tag("svg", *paths, dot), class_="lanes", style=f"min-width:{width:.0f}px;width:{width:.0f}px")


def _assign(sources: Mapping[Vertex, Sequence[Vertex]]) -> Iterator[_Row]:
    last_reader = {source: vertex for vertex, feeders in sources.items() for source in feeders}
    lanes: dict[Vertex, int] = {}
    for vertex, feeders in sources.items():
        incoming = [lanes[source] for source in feeders]
        freed = [lanes.pop(source) for source in feeders if last_reader[source] == vertex]
        passing = sorted(lanes.values())
        lane = min(freed or set(range(len(passing) + 1)).difference(passing))
        if vertex in last_reader:
            lanes[vertex] = lane
        yield _Row(lane, incoming, passing, vertex in last_reader)
