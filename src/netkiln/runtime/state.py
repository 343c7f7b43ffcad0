"""The tensors that a session carries from call to call, and the inputs that follow from its length."""

from collections.abc import Mapping

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.base.state import StateInfo
from netkiln.formats.kiln import Manifest, TensorInfo, symbol_of


def first_value(manifest: Manifest, state: StateInfo, given: Mapping[str, Array]) -> Array:
    """Zeros, with nothing along the axis that grows, and the other sizes as the `given` inputs have them."""
    past, present = manifest.by_name[state.input], next(each for each in manifest.outputs if each.name == state.output)
    known: dict[int | str, int] = {}
    for spelling in (str, symbol_of):  # a size's name stands in where no input has its very symbol
        for name, array in given.items():
            known |= zip(map(spelling, manifest.by_name[name].shape), array.shape, strict=False)

    def size_of(axis: int, size: int | str, after: int | str) -> int:
        if axis == state.axis:
            return 0
        found = next((each for each in (size, after) if isinstance(each, int)), None)
        if found is None and (found := known.get(symbol_of(size), known.get(size, known.get(after)))) is None:
            if state.update == "keeps":
                raise InputError(f"input '{state.input}' is missing. A session needs it at its first run.")
            return 1
        return found

    return np.zeros(list(map(size_of, state.order, past.shape, present.shape)), past.dtype)


def implied_input(declared: TensorInfo, length: int, tokens: Array) -> Array:
    """One of the manifest's `implied`, for `tokens` of (batch, count) that come after `length` others."""
    batch, count = tokens.shape
    if declared.name == "attention_mask":
        return np.ones((batch, length + count), declared.dtype)
    if declared.name == "use_cache_branch":
        return np.full([1] * len(declared.shape), length > 0, declared.dtype)
    positions = np.arange(length, length + count, dtype=declared.dtype)
    return positions if len(declared.shape) == 1 else np.tile(positions, (batch, 1))
