"""Pictures as a model's input."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import Array
from netkiln.base.errors import FileError, InputError
from netkiln.base.files import PathLike, reading
from netkiln.formats.kiln import TensorInfo
from netkiln.ir.types import format_shape
from netkiln.quant.brightness import Range, grey_brightness, is_deep, scaled

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_USUAL_SIZE, _USUAL_RESIZE = 224, 256
_LONGEST_SIDE = 16384
_LUMA = (0.299, 0.587, 0.114)  # as Pillow makes grey


def is_picture(path: PathLike) -> bool:
    return Path(path).suffix.lower() in _SUFFIXES


@dataclass(frozen=True)
class Preprocessing:
    """How pixels become numbers. What is None follows from the model's input, or is as usual for ImageNet."""

    resize: int | tuple[int, int] | None = None  # the shorter side, or the height and the width
    crop: tuple[int, int] | None = None  # the height and the width, from the centre
    mean: Sequence[float] | None = None  # of values from 0 to 1, for all channels or for each, in the model's order
    std: Sequence[float] | None = None
    bgr: bool = False
    range: Range | None = None


class PictureReader:
    """Reads pictures for one input, whose shape gives their size, their channels and the order of the axes."""

    def __init__(
        self, declared: TensorInfo, settings: Preprocessing, on_note: Callable[[str], None] = warnings.warn
    ) -> None:
        """`on_note` is told of each kind of assumption once, with the first picture that needed it."""
        self.declared, self.settings = declared, settings
        self._on_note, self._noted = on_note, set[str]()
        self.channel_axis = _channel_axis(declared)
        self.channels = int(declared.shape[self.channel_axis])
        self.crop = _crop_size(declared, self.channel_axis, settings)
        resize = settings.resize or [round(side * _USUAL_RESIZE / _USUAL_SIZE) for side in self.crop]
        self.resize = (resize, resize) if isinstance(resize, int) else tuple(resize)
        self.keeps_proportions = not isinstance(settings.resize, tuple)
        self.is_normalised = dtypes.is_float(declared.dtype)
        if not self.is_normalised and (settings.mean or settings.std):
            raise InputError(f"input '{declared.name}' takes pixels as {declared.dtype}, so no mean or std applies")
        self.mean = self._per_channel("mean", settings.mean, _IMAGENET_MEAN)
        self.std = self._per_channel("std", settings.std, _IMAGENET_STD)
        if max(map(abs, self.mean)) > 1:
            raise InputError(f"the mean is of values from 0 to 1, so divide {_listed(self.mean)} and the std by 255")
        if min(self.std) <= 0:
            raise InputError(f"the std must be above 0, not {_listed(self.std)}")

    def read(self, path: PathLike) -> Array:
        pixels = self._pixels(path)
        if self.settings.bgr:
            pixels = pixels[..., ::-1]
        pixels = (pixels / 255 - self.mean) / self.std if self.is_normalised else np.rint(pixels)
        pixels = np.moveaxis(pixels, -1, self.channel_axis)
        if len(self.declared.shape) == 4:
            batch = self.declared.shape[0]
            pixels = np.broadcast_to(pixels, (batch if isinstance(batch, int) else 1, *pixels.shape))
        return pixels.astype(self.declared.dtype, order="C")

    def __str__(self) -> str:
        colours = "grey" if self.channels == 1 else "BGR" if self.settings.bgr else "RGB"
        size = f"{'cover ' if self.keeps_proportions else ''}{_size_text(self.resize)}"
        exception = "" if self.settings.resize else f" (unless {_size_text(self.crop)} already)"
        values = f"(brightness from 0 to 1 - mean) / std with mean {_listed(self.mean)} and std {_listed(self.std)}"
        return (
            f"Pictures for '{self.declared.name}': {colours}, channels {'last' if self.channel_axis == -1 else 'first'}"
            f", resized to {size}{exception}, centre crop of {_size_text(self.crop)}, "
            f"{values if self.is_normalised else 'values from 0 to 255'}."
        )

    def _pixels(self, path: PathLike) -> Array:
        """From 0 to 255, channels last. What has more than 8 bits keeps them."""
        from PIL.Image import fromarray

        note, given = partial(self._note, path), self.settings.range
        picture, white = _decode(path, note)
        if is_deep(picture):
            planes = grey_brightness(picture, given, path, note)[..., None]
        elif given or white != 255:
            planes = scaled(
                np.asarray(_opaque(picture).convert("RGB"), np.int32) * (white // 255), given, white, path, note
            )
            planes = planes if self.channels == 3 else planes @ np.array(_LUMA, np.float32)[:, None]
        else:
            return np.atleast_3d(self._fitted(_opaque(picture).convert("RGB" if self.channels == 3 else "L"), path))
        fitted = np.dstack([self._fitted(fromarray(plane), path) for plane in np.moveaxis(planes, -1, 0)])
        return np.broadcast_to(fitted * 255, (*self.crop, self.channels))

    def _note(self, path: PathLike, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._on_note(f"In '{path}' and any like it, {text}")

    def _fitted(self, picture: Image, path: PathLike) -> Array:
        from PIL.Image import Resampling

        height, width = self.crop
        if self.settings.resize is None and picture.size == (width, height):
            return np.asarray(picture)
        full_height, full_width = self.resize
        if self.keeps_proportions:
            zoom = max(Fraction(full_height, picture.height), Fraction(full_width, picture.width))
            full_width, full_height = (int(side * zoom) for side in picture.size)
        if full_height < height or full_width < width:
            sizes = f"{_size_text((full_height, full_width))}, less than the crop of {_size_text(self.crop)}"
            raise InputError(f"'{path}' is resized to {sizes}")
        # Only the crop is resampled, since all of a long, thin picture might not fit in memory once enlarged.
        left, top = (full_width - width) // 2, (full_height - height) // 2
        x0, x1 = (x * picture.width / full_width for x in (left, left + width))
        y0, y1 = (y * picture.height / full_height for y in (top, top + height))
        return np.asarray(picture.resize((width, height), Resampling.BILINEAR, (x0, y0, x1, y1)))

    def _per_channel(self, what: str, given: Sequence[float] | None, usual: Sequence[float]) -> tuple[float, ...]:
        if given is None:
            ordered = tuple(usual[::-1] if self.settings.bgr else usual)
            return ordered if self.channels == 3 else (round(sum(usual) / 3, 3),)
        if len(given) not in (1, self.channels) or not all(map(math.isfinite, given)):
            raise InputError(f"the {what} is one number, or one for each of {self.channels} channels: {_listed(given)}")
        return tuple(given)


def _channel_axis(declared: TensorInfo) -> int:
    name, dtype, shape, _ = declared
    if len(shape) in (3, 4) and (dtypes.is_float(dtype) or dtype == dtypes.UINT8):
        # With three axes, a size of 1 is more likely a batch than a grey channel.
        for channels in (3, 1) if len(shape) == 4 else (3,):
            for axis in (-3, -1):
                if shape[axis] == channels:
                    return axis
    raise InputError(
        f"input '{name}' is {dtype} {format_shape(shape)}, but a picture needs floats or uint8 with 1 or 3 channels, "
        "first or last. If the model leaves that size free, give it with --shape."
    )


def _crop_size(declared: TensorInfo, channel_axis: int, settings: Preprocessing) -> tuple[int, int]:
    stated = declared.shape[-2:] if channel_axis == -3 else declared.shape[-3:-1]
    resize = (settings.resize,) * 2 if isinstance(settings.resize, int) else settings.resize
    wanted = settings.crop or resize or (_USUAL_SIZE, _USUAL_SIZE)
    height, width = (size if isinstance(size, int) else free for size, free in zip(stated, wanted, strict=True))
    if settings.crop not in (None, (height, width)):
        shape = format_shape(declared.shape)
        raise InputError(f"a crop of {_size_text(wanted)} does not suit input '{declared.name}', of shape {shape}")
    for side in (height, width, *(resize or ())):
        if not 1 <= side <= _LONGEST_SIDE:
            raise InputError(f"a picture's side must be from 1 to {_LONGEST_SIDE} pixels, not {side}")
    return height, width


def _decode(path: PathLike, on_note: Callable[[str], None]) -> tuple[Image, int]:
    """The picture, upright as a viewer would show it, and the file's white: Pillow cuts 16-bit colour to 8 bits."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with reading(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about odd metadata, which does not change the pixels
        try:
            picture = Image.open(file, formats=_FORMATS)
            white = 65535 if picture.format in ("PNG", "TIFF") and ";16" in str(picture.tile) else 255
            has_more = picture.format != "MPO" and getattr(picture, "is_animated", False)  # a JPEG's are previews
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
        except UnidentifiedImageError:
            raise FileError(f"'{path}' is not a picture in any of the formats {', '.join(_FORMATS)}") from None
        except Exception as error:  # the decoders raise many kinds
            raise FileError(f"'{path}' cannot be read as a picture: {error}") from None
    if has_more:
        on_note("only the first page or frame is read.")
    return picture, white


def _opaque(picture: Image) -> Image:
    """The picture on white where it is transparent."""
    from PIL import Image

    if picture.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture


def _size_text(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def _listed(numbers: Sequence[float]) -> str:
    return ",".join(f"{number:g}" for number in numbers)
