"""The tensors that a session carries from call to call, and the inputs that follow from its length."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.base.state import StateInfo
from netkiln.formats.kiln import Manifest, TensorInfo, symbol_of

Size = TypeVar("Size", int, str)  # a number, or C that stands for one


def first_shape(manifest: Manifest, state: StateInfo, given: Mapping[str, Sequence[Size]]) -> list[int | Size]:
    """With nothing along the axis that grows, and the other sizes as the `given` inputs' shapes have them."""
    past, present = manifest.by_name[state.input], next(each for each in manifest.outputs if each.name == state.output)
    known: dict[int | str, Size] = {}
    for spelling in (str, symbol_of):  # a size's name stands in where no input has its very symbol
        for name, shape in given.items():
            known |= zip(map(spelling, manifest.by_name[name].shape), shape, strict=False)

    def size_of(axis: int, size: int | str, after: int | str) -> int | Size:
        if axis == state.axis:
            return 0
        choices: list[int | Size] = [each for each in (size, after) if isinstance(each, int)]
        choices += [known[each] for each in (symbol_of(size), size, after) if each in known]
        if not choices and state.update == "keeps":
            raise InputError(f"input '{state.input}' is missing. A session needs it at its first run.")
        return choices[0] if choices else 1

    return list(map(size_of, state.order, past.shape, present.shape))


def implied_input(declared: TensorInfo, length: int, tokens: Array) -> Array:
    """One of the manifest's `implied`, for `tokens` of (batch, count) that come after `length` others."""
    batch, count = tokens.shape
    if declared.name == "attention_mask":
        return np.ones((batch, length + count), declared.dtype)
    if declared.name == "use_cache_branch":
        return np.full([1] * len(declared.shape), length > 0, declared.dtype)
    positions = np.arange(length, length + count, dtype=declared.dtype)
    return positions if len(declared.shape) == 1 else np.tile(positions, (batch, 1))
