"""Finds the files in a folder, through links, and accounts for all that it passes over."""

import os
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from netkiln.base.errors import FileError


class Listing(NamedTuple):
    wanted: list[Path]
    others: list[Path]
    passed_over: dict[str, list[Path]]  # by what they are


def list_files(top: Path, is_wanted: Callable[[Path], bool]) -> Listing:
    """Each file once, in order of name."""
    if top.is_file():
        return Listing([top], [], {})
    wanted, others, passed_over = list[Path](), list[Path](), defaultdict[str, list[Path]](list)
    seen, plain, links = {os.path.realpath(top)}, deque[Path](), deque[Path]()

    def enter(folder: Path) -> None:
        for path in sorted(folder.iterdir()):
            (links if path.is_symlink() else plain).append(path)

    try:
        enter(top)
        while plain or links:
            path = (plain or links).popleft()  # links come last, so that a file keeps its own name
            real = os.path.realpath(path)
            if what := _obstacle(path, real, top) or (real in seen and "what is reached twice"):
                passed_over[what].append(path)
            elif path.is_dir():
                seen.add(real)
                enter(path)
            elif is_wanted(path):
                seen.add(real)
                wanted.append(path)
            else:
                others.append(path)
    except OSError as error:
        raise FileError(f"cannot read '{error.filename}': {error.strerror}") from None
    return Listing(sorted(wanted), sorted(others), dict(passed_over))


def _obstacle(path: Path, real: str, top: Path) -> str:
    if path.name.startswith("."):
        return "what is hidden"
    if not path.exists():
        return "links that lead nowhere"
    if not path.is_dir():
        return "" if path.is_file() else "pipes, sockets and devices"
    is_loop = path.is_symlink() and any(each.resolve().is_relative_to(real) for each in (path.parent, top))
    return "links that lead back to a folder above them" if is_loop else ""
