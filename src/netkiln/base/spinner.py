"""Shows that long work is under way."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def spinner(activity: str) -> Iterator[Callable[[str], None]]:
    """On a terminal, and nothing in a pipe. It gives a function that names the next activity."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda activity: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(file=sys.stderr).status(Text(activity)) as status:
        yield lambda activity: status.update(Text(activity))
