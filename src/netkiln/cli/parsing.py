"""Shapes, sizes and numbers, as people type them."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from netkiln.base.errors import InputError
from netkiln.quant.pictures import Preprocessing

Shapes = dict[str, tuple[int | str, ...]]


def parse_shapes(texts: Sequence[str]) -> Shapes:
    shapes: Shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        sizes = sizes.strip().strip("()[]").strip().removesuffix(",")
        # An x separates sizes only next to a number, so that "batchx128" and "max_lengthx64" both work.
        parts = (
            re.split(r"," if "," in sizes else r"(?<=\d)[xX\u00d7]|[xX\u00d7](?=[-\d])|\u00d7", sizes) if sizes else []
        )
        parts = [part.strip() for part in parts]
        if not name or not all(part.isdecimal() or part.isidentifier() for part in parts):
            raise InputError(f"--shape takes NAME=1x3x224x224 or NAME=batch,length, not '{text}'")
        shapes[name] = tuple(int(part) if part.isdecimal() else part for part in parts)
    return shapes


def parse_preprocessing(
    resize: str | None, crop: str | None, mean: str | None, std: str | None, bgr: bool, range: str | None
) -> Preprocessing:
    resized, cropped = _parse_size("--resize", resize), _parse_size("--crop", crop)
    cropped = (cropped, cropped) if isinstance(cropped, int) else cropped
    means, deviations = _parse_numbers("--mean", mean), _parse_numbers("--std", std)
    return Preprocessing(resized, cropped, means, deviations, bgr, _parse_range(range))


def _parse_range(text: str | None) -> tuple[float, float] | None:
    """Black is 0 if only white is given."""
    if text is None:
        return None
    with suppress(InputError, ValueError):
        numbers = _parse_numbers("--range", text) or []
        black, white = [0, *numbers] if len(numbers) == 1 else numbers
        if -math.inf < black < white < math.inf:
            return black, white
    raise InputError(f"--range takes the values of black and of white, such as 0,4095 or -1,1, not '{text}'")


def _parse_size(flag: str, text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([1-9]\d{0,8})(?:\s*[xX\u00d7,]\s*([1-9]\d{0,8}))?", text.strip())
    if not match:
        raise InputError(f"{flag} takes a size such as 224, or a height and a width such as 480x640, not '{text}'")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _parse_numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    fractions = (part.partition("/") for part in re.split(r"\s*,\s*|\s+", text.strip("()[] ")))
    try:
        return [float(top) / float(bottom if slash else 1) for top, slash, bottom in fractions]
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{flag} takes numbers such as 0.5, 0.485,0.456,0.406 or 1/255, not '{text}'") from None


def parse_state(texts: list[str]) -> str | dict[str, str]:
    if texts == ["auto"]:
        return "auto"
    if wrong := [text for text in texts if "=" not in text]:
        raise InputError(f"--state takes 'auto' alone, or INPUT=OUTPUT for each pair, not '{wrong[0]}'")
    return dict(text.partition("=")[::2] for text in texts)
