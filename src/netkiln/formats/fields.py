"""Members of a JSON document, checked for their types. A wrong one raises `ValueError`, for the format to explain."""

import reprlib
from typing import Any, TypeVar

_T = TypeVar("_T")


def field(entry: Any, key: str, kind: type[_T]) -> _T:
    found = entry.get(key) if isinstance(entry, dict) else None
    if type(found) is not kind:
        raise ValueError(f"'{key}' is missing or is not of type {kind.__name__}")
    return found


def items(entry: Any, key: str, *kinds: type) -> tuple[Any, ...]:
    found = field(entry, key, list)
    for each in found:
        if type(each) not in kinds:
            raise ValueError(f"'{key}' cannot hold {reprlib.repr(each)}")
    return tuple(found)
