"""Caches that take no lock, and so are safe across a fork."""

import functools
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

_K = TypeVar("_K")
_T = TypeVar("_T")


class cached_property(functools.cached_property[_T]):
    """Python 3.11 holds one lock for all instances while it computes, which a forked child may inherit locked."""

    if not TYPE_CHECKING:

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value


def remember(table: dict[_K, _T], key: _K, value: _T, limit: int) -> _T:
    """Adds an entry, and drops the oldest beyond `limit`. Another thread may be doing the same."""
    table[key] = value
    with suppress(KeyError, RuntimeError, StopIteration):
        while len(table) > limit:
            del table[next(iter(table))]
    return value
