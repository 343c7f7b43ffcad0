"""Caches that take no lock, and so are safe across a fork."""

import functools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

_K = TypeVar("_K")
_T = TypeVar("_T")


class cached_property(functools.cached_property[_T]):
    """Python 3.11 holds one lock for all instances while it computes, which a forked child may inherit locked."""

    def __init__(self, func: Callable[[Any], _T]) -> None:
        super().__init__(func)
        self.lock = nullcontext()


def remember(table: dict[_K, _T], key: _K, value: _T, limit: int) -> _T:
    """Adds an entry, and drops the oldest beyond `limit`. Another thread may be doing the same."""
    table[key] = value
    with suppress(KeyError, RuntimeError, StopIteration):
        while len(table) > limit:
            del table[next(iter(table))]
    return value
