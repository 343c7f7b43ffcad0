"""Which of a picture's values are black and white, where that is not simply 0 and 255."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.base.files import PathLike

if TYPE_CHECKING:
    from PIL.Image import Image

Range: TypeAlias = tuple[float, float]  # black and white

_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_WHITE_IS_ZERO, _UNSIGNED = 0, 1
_OVERSHOOT = 0.25  # of the range, which sharp resampling may leave beyond either end
_DARK = 1 / 16  # of white: values that all lie below it may well have another range
_ADVICE = "Say which values are black and white, as in --range 0,4095."


def is_deep(picture: Image) -> bool:
    return picture.mode.startswith(("I", "F"))


def grey_brightness(picture: Image, given: Range | None, path: PathLike, on_note: Callable[[str], None]) -> Array:
    """From 0 to 1, of a picture that `is_deep`."""
    tags, values = getattr(picture, "tag_v2", {}), np.asarray(picture)
    if picture.mode == "I" and picture.format == "TIFF" and tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0] == _UNSIGNED:
        values = values.view(np.uint32)  # Pillow has only signed ones
    if not np.isfinite(values).all():
        raise InputError(f"'{path}' has pixels that are NaN or infinite")
    # Pillow stretches a PGM's values to 16 bits.
    has_own_range = picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format != "TIFF")
    white = 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1 if has_own_range else None
    brightness = scaled(values, given, white, path, on_note)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        brightness = 1 - brightness
    if "transparency" in picture.info:
        brightness[values == picture.info["transparency"]] = 1
    return brightness


def scaled(
    values: Array, given: Range | None, own_white: int | None, path: PathLike, on_note: Callable[[str], None]
) -> Array:
    """`own_white` is that of the file's type, if it has one."""
    low, high = float(values.min()), float(values.max())
    if given:
        black, white = given
        if low < black or high > white:
            on_note(f"values beyond {black:g} to {white:g} are clipped.")
    elif own_white:
        black, white = 0, own_white
        doubt = f", though all are dark. {_ADVICE}" if 0 < high <= _DARK * white else "."
        on_note(f"values are read from 0 to {white}{doubt}")
    else:
        black, white = 0, _usual_white(values.dtype.kind == "f", low, high, path)
        on_note(f"the file states no range, so values are taken to be from 0 to {white}. If not, give --range.")
    brightness: Array = ((values.astype(np.float64) - black) / (white - black)).clip(0, 1).astype(np.float32)
    return brightness


def _usual_white(is_float: bool, low: float, high: float, path: PathLike) -> int:
    """Of the usual range that the values fill."""
    candidates = {1: 0, 255: 255 * _DARK} if is_float else {255: 1, 65535: 255}  # and what the brightest must exceed
    for white, least in candidates.items():
        margin = _OVERSHOOT * white if is_float else 0
        if low == high == 0 or (least < high <= white + margin and low >= -min(margin, _OVERSHOOT * high)):
            return white
    raise InputError(f"'{path}' has values from {low:g} to {high:g}, and does not state their range. {_ADVICE}")
