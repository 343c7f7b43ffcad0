"""Shows that long work is under way."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_show_stage: ContextVar[Callable[[str], None] | None] = ContextVar("show_stage", default=None)


@contextmanager
def spinner(activity: str) -> Iterator[Callable[[str], None]]:
    """On a terminal, and nothing in a pipe. It gives a function that names the next activity."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda activity: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(file=sys.stderr).status(Text(activity)) as status:

        def name_next(next_activity: str) -> None:
            nonlocal activity
            activity = next_activity
            status.update(Text(activity))

        token = _show_stage.set(lambda stage: status.update(Text(f"{activity}: {stage}" if stage else activity)))
        try:
            yield name_next
        finally:
            _show_stage.reset(token)


def show_stage(stage: str) -> None:
    """Beside this thread's spinner, if it has one. An empty stage takes the last one away."""
    if show := _show_stage.get():
        show(stage)
