"""Gives back the memory that a load, or a model that has gone, leaves behind."""

import asyncio

from netkiln.base.pages import release_free_memory

_TIDY_SECONDS = 0.25
_tidying: asyncio.TimerHandle | None = None


def tidy_soon(loop: asyncio.AbstractEventLoop) -> None:
    """Many at once share one tidying."""
    global _tidying
    if _tidying:
        _tidying.cancel()
    _tidying = loop.call_later(_TIDY_SECONDS, release_free_memory)
