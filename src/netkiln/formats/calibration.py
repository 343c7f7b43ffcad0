"""Calibration files: JSON that says how each layer of one model is quantized, for any target.

A real activation is `(stored - zero_point) * scale * channel_scales[channel]`, with `stored` a uint8. The weights are
not in the file: they are quantized again from the model, which each layer's fingerprint identifies.
"""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from netkiln.base.errors import FileError
from netkiln.base.files import PathLike, reading, writing
from netkiln.formats.fields import field

FORMAT = "netkiln calibration"
VERSION = 2  # version 1 has no headroom

# The dynamic modes find a scale for each row as the model runs; "dynamic-offset" finds a zero point too.
Mode: TypeAlias = Literal["static", "dynamic", "dynamic-offset"]

_SMALLEST_SCALE, _LARGEST = 1e-30, float(np.finfo(np.float32).max)
_LIST_OF_NUMBERS = re.compile(r"\[\n[-+.,\deE\s]+\]")


@dataclass(frozen=True)
class Activation:
    """How a layer's input becomes uint8."""

    mode: Mode
    scale: float = 1.0
    zero_point: int = 128
    channel_scales: tuple[float, ...] = ()  # none means that all are 1
    replaces_float: bool = False  # whether the tensor's other readers take the uint8 one too


@dataclass(frozen=True)
class Layer:
    fingerprint: str
    error: float = 0.0  # the noise that int8 adds to the layer's result, as a share of that result
    kept_in_float: str = ""  # the reason, if it is
    activation: Activation | None = None  # a table has none
    bias_correction: tuple[float, ...] = ()
    headroom: bool = False  # whether any four weights that x86 sums in 16 bits are kept from overflowing, not just two


@dataclass(frozen=True)
class Calibration:
    method: str
    samples: int
    layers: Mapping[str, Layer]


def rounded(numbers: Any) -> tuple[float, ...]:
    """To five digits, which keep the file short. Calibration rounds first, so the file holds exactly what it chose."""
    return tuple(float(f"{number:.5g}") for number in np.ravel(numbers).tolist())


def write(calibration: Calibration, path: PathLike) -> None:
    """If that fails, a file that was there stays whole."""
    layers = {name: asdict(layer) for name, layer in calibration.layers.items()}
    header = {"format": FORMAT, "version": VERSION, "method": calibration.method, "samples": calibration.samples}
    text = json.dumps({**header, "layers": layers}, indent=2, allow_nan=False)
    with writing(path) as file:
        file.write(_LIST_OF_NUMBERS.sub(lambda found: "".join(found[0].split()), text).encode() + b"\n")


def read(path: PathLike) -> Calibration:
    with reading(path) as file:
        contents = file.read()
    try:
        document = json.loads(contents)  # from bytes, it finds the encoding and skips a byte order mark
    except (ValueError, RecursionError) as error:
        where = f" (line {error.lineno}: {error.msg})" if isinstance(error, json.JSONDecodeError) else ""
        raise FileError(f"'{path}' is not a calibration file: it is not valid JSON{where}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FileError(f"'{path}' is not a calibration file. 'netkiln quantize' writes one.")
    try:
        if (version := field(document, "version", int)) not in range(1, VERSION + 1):
            raise FileError(
                f"'{path}' is a calibration file of version {version}, but this netkiln reads up to {VERSION}. "
                "Upgrade netkiln, or quantize again."
            )
        layers = {name: _layer(name, entry, version) for name, entry in field(document, "layers", dict).items()}
        return Calibration(field(document, "method", str), field(document, "samples", int), layers)
    except ValueError as error:
        raise FileError(f"the calibration file '{path}' is damaged: {error}") from None


def _layer(name: str, entry: Any, version: int) -> Layer:
    try:
        return Layer(
            field(entry, "fingerprint", str),
            _number(entry.get("error"), "error", 0),
            field(entry, "kept_in_float", str),
            None if entry.get("activation") is None else _activation(entry["activation"]),
            _numbers(entry, "bias_correction", -_LARGEST),
            version >= 2 and field(entry, "headroom", bool),
        )
    except ValueError as error:
        raise ValueError(f"in layer '{name}', {error}") from None


def _activation(entry: Any) -> Activation:
    mode: Any = field(entry, "mode", str)
    if mode not in get_args(Mode):
        raise ValueError(f"'mode' must be one of {', '.join(get_args(Mode))}, not {mode!r}")
    if not 0 <= (zero_point := field(entry, "zero_point", int)) <= 255:
        raise ValueError(f"'zero_point' must be from 0 to 255, not {zero_point}")
    return Activation(
        mode,
        _number(entry.get("scale"), "scale", _SMALLEST_SCALE),
        zero_point,
        _numbers(entry, "channel_scales", _SMALLEST_SCALE),
        field(entry, "replaces_float", bool),
    )


def _numbers(entry: Any, key: str, least: float) -> tuple[float, ...]:
    return tuple(_number(each, key, least) for each in field(entry, key, list))


def _number(found: Any, key: str, least: float) -> float:
    if type(found) not in (int, float) or not least <= found <= _LARGEST:
        raise ValueError(f"'{key}' takes numbers from {least:.2g} to {_LARGEST:.2g}, not {reprlib.repr(found)}")
    return float(found)
