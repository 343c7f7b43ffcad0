"""HTML and SVG as trees. The serialiser escapes every text and attribute, so names from a model stay text."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element

Content: TypeAlias = Element | str


def tag(name: str, /, *contents: Content, **attributes: object) -> Element:
    """In an attribute's name, `_` stands for `-`, and is dropped at the end, as in `class_`."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): _text(value) for key, value in attributes.items()})
    for content in contents:
        if isinstance(content, Element):
            element.append(content)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + content
        else:
            element.text = (element.text or "") + content
    return element


def _text(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def number(text: str) -> Element:
    return tag("td", text, class_="number")


def bar(share: float) -> Element:
    return tag("td", tag("div", style=f"width:{100 * share:.1f}%"), class_="bar")


def table(name: str, headings: Sequence[str], rows: Iterable[Element]) -> Element:
    """A heading that starts with `>` stands over numbers."""
    cells = (tag("th", text[1:], class_="number") if text.startswith(">") else tag("th", text) for text in headings)
    return tag("table", tag("thead", tag("tr", *cells)), tag("tbody", *rows), class_=name)
