"""Attributes that must be one of a few choices."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from netkiln.base.errors import ModelError

_Choice = TypeVar("_Choice")


def one_of(attribute: str, value: object, choices: Collection[object]) -> Any:
    if value not in choices:
        raise ModelError(f"its attribute '{attribute}' is {value!r}, not one of {', '.join(map(repr, choices))}")
    return value


def choose(attribute: str, value: str, options: Mapping[str, _Choice]) -> _Choice:
    """What the `value` of a string attribute stands for."""
    return options[one_of(attribute, value, options)]
