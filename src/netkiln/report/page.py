"""A profile as one HTML file. It has no script, and its policy lets it load nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from netkiln.base.files import PathLike, writing
from netkiln.ir.types import format_shape
from netkiln.report.flow import Port, Vertex
from netkiln.report.lanes import draw_lanes
from netkiln.report.markup import Content, bar, number, table, tag
from netkiln.report.profile import Profile
from netkiln.report.roofline import Point, draw_roofline

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_SLOWEST, _NODES_SHOWN = 10, 2
_TIME_HEADINGS = (">ms", ">Share", "", ">GFLOP/s")


def write_page(profile: Profile, path: PathLike) -> None:
    text = tostring(_Page(profile).html(), encoding="unicode", method="html")
    with writing(path) as file:
        file.write(f"<!DOCTYPE html>\n{text}\n".encode(errors="backslashreplace"))


class _Page:
    def __init__(self, profile: Profile) -> None:
        self.profile, self.kernels, self.times = profile, profile.manifest.kernels, profile.times
        self.total = sum(each.milliseconds for each in self.times) or 1
        self.longest = max((each.milliseconds for each in self.times), default=0) or 1

    def html(self) -> Element:
        profile = self.profile
        parts = {
            "time": ("Time", self.time()),
            "roofline": ("Roofline", self.roofline()),
            "graph": ("Fused graph" if profile.flow else "Kernels", self.graph()),
            "errors": ("Error per layer", self.errors()),
        }
        sections = {name: (heading, found) for name, (heading, contents) in parts.items() if (found := list(contents))}
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", f"{profile.title} - netkiln"),
            tag("style", Path(__file__).with_name("page.css").read_text(encoding="utf-8")),
        )
        body = tag(
            "body",
            tag("nav", *(tag("a", heading, href=f"#{name}") for name, (heading, _) in sections.items())),
            tag("h1", profile.title),
            tag("dl", *(tag("div", tag("dt", name), tag("dd", fact)) for name, fact in profile.facts.items())),
            *(tag("p", remark, class_="remark") for remark in profile.remarks),
            *(tag("section", tag("h2", heading), *found, id=name) for name, (heading, found) in sections.items()),
        )
        return tag("html", head, body, lang="en")

    def time(self) -> Iterator[Element]:
        if not self.times:
            return
        kinds: dict[str, list[float]] = defaultdict(list)
        for kernel, time in zip(self.kernels, self.times, strict=True):
            kinds[kernel.kind].append(time.milliseconds)
        rows = (
            tag("tr", tag("td", kind), number(str(len(times))), *self.time_cells(sum(times), self.total))
            for kind, times in sorted(kinds.items(), key=lambda item: -sum(item[1]))
        )
        yield table("kinds", ["Kind", ">Kernels", *_TIME_HEADINGS[:-1]], rows)
        slowest = sorted(range(len(self.kernels)), key=lambda position: -self.times[position].milliseconds)[:_SLOWEST]
        yield tag("h3", "The slowest kernels")
        yield table("slowest", self.kernel_headings(), (tag("tr", *self.kernel_cells(each)) for each in slowest))

    def roofline(self) -> Iterator[Element]:
        intensities = self.profile.flow.intensities if self.profile.flow and self.times else {}
        points = []
        for position, intensity in intensities.items():
            kernel, (milliseconds, gflops) = self.kernels[position], self.times[position]
            label = f"{position} {kernel.kind}: {gflops:.1f} GFLOP/s, {milliseconds:.3f} ms\n{', '.join(kernel.nodes)}"
            if gflops:
                points.append(Point(intensity, gflops, milliseconds / self.total, label, f"#{_anchor(position)}"))
        if points:
            yield draw_roofline(points, self.profile.peaks)
            yield tag(
                "p",
                "Each circle is a product, a convolution or an attention, and its area is its share of the time. "
                "Together they take "
                f"{sum(each.share for each in points):.0%}. A kernel can pass the limits if its operands stay in a "
                "cache, if it multiplies int8 or bfloat16, or if it saves operations as Winograd's convolution does.",
            )

    def graph(self) -> Iterator[Element]:
        flow = self.profile.flow
        if flow is None:
            rows = (tag("tr", *self.kernel_cells(each), id=_anchor(each)) for each in range(len(self.kernels)))
            yield table("graph", self.kernel_headings(), rows)
            return
        yield tag("p", "Kernels run from the top down. A line leads from each to those that read its result.")
        lanes = zip(flow.sources.items(), draw_lanes(flow.sources), strict=True)
        rows = (self.graph_row(vertex, sources, cell) for (vertex, sources), cell in lanes)
        yield table("graph", ["", *self.kernel_headings(), "Reads"], rows)

    def graph_row(self, vertex: Vertex, sources: Sequence[Vertex], lanes: Element) -> Element:
        links = (
            tag("a", str(each), href=f"#{_anchor(each)}") if isinstance(each, int) else each.name for each in sources
        )
        reads = tag("td", *(part for link in links for part in (link, " ")), class_="reads")
        if isinstance(vertex, int):
            return tag("tr", lanes, *self.kernel_cells(vertex), reads, id=_anchor(vertex))
        return tag("tr", lanes, *self.port_cells(vertex), reads, class_="port")

    def port_cells(self, port: Port) -> list[Element]:
        manifest = self.profile.manifest
        side = manifest.inputs if port.side == "input" else manifest.outputs
        tensor = next(each for each in side if each.name == port.name)
        type = f"{tensor.dtype.name}[{format_shape(tensor.shape)[1:-1]}]"
        cells = [
            tag("td"),
            tag("td", port.side.title()),
            tag("td", port.name, class_="name"),
            tag("td", type, class_="type"),
        ]
        return [*cells, tag("td", colspan=len(_TIME_HEADINGS))] if self.times else cells

    def kernel_headings(self) -> list[str]:
        return [">#", "Kernel", "Fused nodes", "Result", *(_TIME_HEADINGS if self.times else ())]

    def kernel_cells(self, position: int) -> list[Element]:
        kernel = self.kernels[position]
        cells = [
            tag("td", tag("a", str(position), href=f"#{_anchor(position)}"), class_="number"),
            tag("td", kernel.kind),
            tag("td", _node_list(kernel.nodes), class_="name"),
            tag("td", kernel.result_type, class_="type"),
        ]
        if self.times:
            milliseconds, gflops = self.times[position]
            cells += [*self.time_cells(milliseconds, self.longest), number(f"{gflops:.1f}" if gflops else "")]
        return cells

    def time_cells(self, milliseconds: float, whole_bar: float) -> list[Element]:
        return [
            number(f"{milliseconds:.4f}"),
            number(f"{milliseconds / self.total:.1%}"),
            bar(milliseconds / whole_bar),
        ]

    def errors(self) -> Iterator[Element]:
        if not (layers := self.profile.layers):
            return
        largest = max(layer.error or 0 for layer in layers) or 1
        rows = (
            tag(
                "tr",
                tag("td", layer.name, class_="name"),
                number("" if layer.error is None else f"{layer.error:.2%}"),
                bar((layer.error or 0) / largest),
                tag("td", ": ".join(filter(None, (layer.precision, layer.reason)))),
            )
            for layer in layers
        )
        yield tag("p", "The noise that int8 adds, or would add, to each layer's own result, as a share of that result.")
        yield table("errors", ["Layer", ">Error", "", "Precision"], rows)


def _anchor(position: int) -> str:
    return f"kernel-{position}"


def _node_list(nodes: Sequence[str]) -> Content:
    """The browser's search also finds what is folded away."""
    if len(nodes) <= _NODES_SHOWN:
        return ", ".join(nodes)
    summary = tag("summary", nodes[0], tag("span", f" and {len(nodes) - 1} more"))
    return tag("details", summary, *(tag("div", node) for node in nodes[1:]))
