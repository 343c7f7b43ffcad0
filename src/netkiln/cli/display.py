"""Output for people and for programs. Names from a model are only ever text."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from netkiln.base.spinner import spinner


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a stream in memory has none
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def note(text: str) -> None:
    """A remark beside the result, which a pipe does not get."""
    print(printable(text), file=sys.stderr)


def say_json(report: object) -> None:
    print(json.dumps(_strict(report), indent=2))


def _strict(item: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(item, dict):
        return {key: _strict(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_strict, item))
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Columns whose headings are in `right` are aligned to the right. Nothing is wrapped, so a pipe gets whole rows."""
    cells = [list(headings), *([printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, widths, headings, strict=True)
        say("  ".join(c.rjust(w) if heading in right else c.ljust(w) for c, w, heading in columns).rstrip())


def byte_text(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"


def node_list(nodes: Sequence[str], most: int = 4) -> str:
    return ", ".join(nodes if len(nodes) <= most else [*nodes[: most - 1], f"and {len(nodes) - most + 1} more"])


def progress(activity: str) -> AbstractContextManager[object]:
    return spinner(printable(activity))
