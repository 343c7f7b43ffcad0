"""Checks a caller's arrays against a model's inputs, and says what is wrong in the caller's terms."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.formats.kiln import Manifest, TensorInfo, symbol_of
from netkiln.ir.types import fill_message, format_shape


class FailedCheck(InputError):
    check = -1  # its position in the manifest


def _quoted(names: Sequence[object]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def check_names(declared: Sequence[TensorInfo], given: object) -> None:
    names = [each.name for each in declared]
    if type(given) is dict and list(given) == names:
        return
    listing = f"The model's inputs are {_quoted(names)}." if names else "The model has no inputs."
    if not isinstance(given, Mapping):
        raise InputError(f"the inputs must be a dict of arrays by name, not {type(given).__name__}. {listing}")
    missing = [each.name for each in declared if each.name not in given and not each.optional]
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(str(name), [each for each in names if each not in given], 1)
            hint = f"Did you mean '{close[0]}'?" if close else listing
            raise InputError(f"the model has no input named '{name}'. {hint}")
    if missing:
        raise InputError(f"input {_quoted(missing)} is missing. {listing}")


def as_native(declared: TensorInfo, given: Any) -> Array:
    """A dense, aligned array in this machine's byte order. It is a copy only if it has to be."""
    name, dtype = declared.name, declared.dtype
    if type(given) is np.ndarray and given.dtype == dtype and given.flags.carray:
        return given
    try:
        array = np.asarray(given, object if dtype.hasobject else None)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"input '{name}' is not an array: {error}") from None
    if not hasattr(given, "dtype") and array.dtype.kind in "biuf":
        # Python's numbers have no width, so they take the input's unless that would change them.
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind not in "biu" or np.array_equal(converted, array):
            array = converted
    if array.dtype != dtype and array.dtype.newbyteorder("=") != dtype:
        advice = f" Convert it with x.astype('{dtype}')." if array.dtype.kind in "biufV" else ""
        raise InputError(f"input '{name}' has type {array.dtype.name}, but the model takes {dtype}.{advice}")
    try:
        return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])
    except MemoryError:
        raise InputError(f"a dense copy of input '{name}', {array.nbytes:,} bytes, does not fit in memory") from None


def check_shapes(declared: Sequence[TensorInfo], shapes: Sequence[tuple[int, ...] | None]) -> None:
    seen: dict[int | str, tuple[int, str]] = {}
    for (name, _, expected, _), shape in zip(declared, shapes, strict=True):
        if shape is None:
            continue
        if not _fits(shape, expected):
            problem = f"input '{name}' has shape {format_shape(shape)}, but the model takes {format_shape(expected)}."
            raise InputError(problem + _hint(shape, expected))
        for size, symbol in zip(shape, expected, strict=True):
            if isinstance(symbol, str):
                first, source = seen.setdefault(symbol_of(symbol), (size, name))
                if first != size:
                    raise InputError(f"'{symbol}' is {first} in input '{source}', but {size} in input '{name}'")


def check_inputs(declared: Sequence[TensorInfo], given: Any) -> dict[str, Array]:
    check_names(declared, given)
    arrays = {each.name: as_native(each, given[each.name]) for each in declared if each.name in given}
    check_shapes(declared, [arrays[each.name].shape if each.name in arrays else None for each in declared])
    return arrays


def failed_check(
    manifest: Manifest, check: int, details: Sequence[int], shapes: Sequence[tuple[int, ...] | None]
) -> InputError:
    """What compiled code means by setting `FAILED` to `check`."""
    message = fill_message(manifest.checks[check - 1], *details)
    variable = [
        f"'{each.name}' {format_shape(shape)}"
        for each, shape in zip(manifest.inputs, shapes, strict=True)
        if shape is not None and shape != each.shape and each.name not in manifest.hidden
    ]
    error = FailedCheck(message + (f"\nInput shapes: {', '.join(variable[:8])}." if variable else ""))
    error.check = check - 1
    return error


def _fits(shape: tuple[int, ...], expected: tuple[int | str, ...]) -> bool:
    sizes = zip(shape, expected, strict=False)
    return len(shape) == len(expected) and all(isinstance(want, str) or size == want for size, want in sizes)


def _hint(shape: tuple[int, ...], expected: tuple[int | str, ...]) -> str:
    if _fits((1, *shape), expected):
        return "\nThe batch axis seems to be missing: pass x[None]."
    if len(shape) == 4 and _fits((shape[0], shape[3], *shape[1:3]), expected):
        return "\nThe channels seem to be last: pass x.transpose(0, 3, 1, 2)."
    if len(shape) == 4 and _fits((shape[0], *shape[2:], shape[1]), expected):
        return "\nThe channels seem to be first: pass x.transpose(0, 2, 3, 1)."
    return ""
