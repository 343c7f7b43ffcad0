"""Calibration samples from files, read one at a time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import Array
from netkiln.base.errors import FileError, InputError
from netkiln.base.files import PathLike
from netkiln.formats.arrays import UNNAMED, read_arrays, with_type
from netkiln.formats.kiln import TensorInfo
from netkiln.quant.folders import list_files
from netkiln.quant.pictures import PictureReader, Preprocessing, is_picture
from netkiln.runtime.inputs import check_inputs

Sample = dict[str, Array]

_ARRAY_SUFFIXES = (".npy", ".npz")


def read_texts(top: Path) -> list[str]:
    """Of the .txt files in a folder and its subfolders, or of one."""
    texts = []
    for path in list_files(top, lambda path: True).wanted:
        try:
            texts += [path.read_text("utf-8-sig")] if path.suffix.lower() == ".txt" else []
        except OSError as error:
            raise FileError(f"cannot read '{path}': {error.strerror}") from None
        except UnicodeDecodeError:
            raise FileError(f"'{path}' is not UTF-8 text. Save it with that encoding.") from None
    return texts


class SampleFiles:
    """The samples in a folder and its subfolders, or in one file. Iterating gives each file's path and its inputs."""

    def __init__(
        self,
        path: PathLike,
        declared: Sequence[TensorInfo],
        preprocessing: Preprocessing | None = None,
        on_note: Callable[[str], None] = warnings.warn,
    ) -> None:
        self.declared = declared
        self.files, self.strays, unusable = list_files(Path(path), _is_sample)
        self.passed_over = ({"what is neither an array nor a picture": self.strays} if self.strays else {}) | unusable
        self.unused_names: set[str] = set()  # of the arrays read so far
        if not self.files:
            examples = " and ".join(f"{what}, such as '{paths[0]}'" for what, paths in self.passed_over.items())
            others = f", only {examples}" if examples else ""
            raise InputError(f"'{path}' holds no samples (.npz files, .npy files or pictures){others}")
        self.pictures = None
        if picture := next(filter(is_picture, self.files), None):
            self.pictures = PictureReader(self._only_input(picture), preprocessing or Preprocessing(), on_note)

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[tuple[str, Sample]]:
        for file in self.files:
            arrays = self._read(file)
            try:
                sample = self._checked(arrays)
            except InputError as error:
                raise InputError(f"sample '{file}': {error}") from None
            yield str(file), sample

    def _read(self, file: Path) -> Sample:
        if self.pictures and is_picture(file):
            return {self.pictures.declared.name: self.pictures.read(file)}
        arrays = read_arrays(file)
        if arrays.keys() == {UNNAMED} and all(each.name != UNNAMED for each in self.declared):
            return {self._only_input(file).name: arrays[UNNAMED]}
        return arrays

    def _checked(self, arrays: Sample) -> Sample:
        conformed = {each.name: _conformed(arrays[each.name], each) for each in self.declared if each.name in arrays}
        self.unused_names |= arrays.keys() - conformed.keys()
        is_complete = all(each.optional or each.name in conformed for each in self.declared)
        # Labels may lie beside the inputs. If an input is missing, the other names may show a misspelling.
        sample = check_inputs(self.declared, conformed if is_complete else arrays)
        for name, array in sample.items():
            if dtypes.is_float(array.dtype) and np.isnan(array).any():
                raise InputError(f"input '{name}' holds NaN")
        return sample

    def _only_input(self, file: Path) -> TensorInfo:
        required = [each for each in self.declared if not each.optional] or self.declared
        if len(required) != 1:
            names = ", ".join(each.name for each in required) or "none"
            raise InputError(
                f"'{file}' gives one input, but the model takes {names}. "
                "Save each sample as an .npz file, with its arrays named as the inputs."
            )
        return required[0]


def _is_sample(file: Path) -> bool:
    return is_picture(file) or file.suffix.lower() in _ARRAY_SUFFIXES


def _conformed(array: Array, declared: TensorInfo) -> Array:
    """Forgives what has only one reading: a missing batch axis, and numbers of another width."""
    array = with_type(array, declared.dtype)
    if array.ndim + 1 == len(declared.shape) and (declared.shape[0] == 1 or isinstance(declared.shape[0], str)):
        array = array[None]
    if array.dtype.kind == "f" and dtypes.is_float(declared.dtype):
        with np.errstate(over="ignore"):
            return array.astype(declared.dtype, copy=False)
    if array.dtype.kind in "biu" and declared.dtype.kind in "biu":
        converted = array.astype(declared.dtype, copy=False)
        return converted if np.array_equal(converted, array) else array
    return array
