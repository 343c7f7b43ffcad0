"""The shapes that a user gives a model's inputs, against those that the model declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from netkiln.base.errors import InputError
from netkiln.ir.types import format_shape

NamedShape: TypeAlias = Sequence[int | str]


def check_input_names(given: Collection[str], names: Collection[str]) -> None:
    if unknown := set(given) - set(names):
        raise InputError(f"the model has no input '{min(unknown)}'; its inputs are {', '.join(map(repr, names))}")


def check_fits(name: str, declared: NamedShape, given: NamedShape) -> None:
    if len(declared) != len(given) or any(isinstance(a, int) and a != b for a, b in zip(declared, given, strict=True)):
        raise InputError(
            f"input '{name}' cannot have shape {format_shape(given)}: the model takes {format_shape(declared)}"
        )


def size_replacements(
    declared: Mapping[str, NamedShape], given: Mapping[str, NamedShape]
) -> dict[int | str, int | str]:
    """What the given shapes make of each of the model's named sizes."""
    replacements: dict[int | str, int | str] = {}
    for name in filter(declared.__contains__, given):
        old, new = declared[name], given[name]
        check_fits(name, old, new)
        for size, wanted in zip(old, new, strict=True):
            if wanted != size and replacements.setdefault(size, wanted) != wanted:
                raise InputError(f"the size '{size}' is given as {replacements[size]}, and as {wanted} in '{name}'")
    return replacements
