"""A named array."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.serve.memory import ALWAYS_FITS, require_memory
from netkiln.serve.messages import dtype_of
from netkiln.serve.python import wire
from netkiln.serve.python.api import dlpack
from netkiln.serve.python.api.arguments import as_str
from netkiln.serve.python.api.datatypes import NUMBERS, numpy_to_triton_type
from netkiln.serve.python.api.errors import TritonModelException

# A call wakes a process with cold caches, so packing and unpacking take the usual case in as few steps as they can.
_DTYPES = {datatype: dtype_of(datatype) for datatype in NUMBERS if datatype not in ("BF16", "BYTES")}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}
_new, _ndarray = object.__new__, np.ndarray  # CPython cannot cache NumPy's attributes, as it has a `__getattr__`


def _sendable(name: str, array: Array) -> Array:
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    if numpy_to_triton_type(array.dtype) is None:
        raise TritonModelException(f"tensor '{name}' has dtype {array.dtype}, for which the protocol has no datatype")
    if array.dtype.kind in "OSU" or not array.flags.c_contiguous:
        # Triton copies these at once, so a model may reuse its buffer. One that is too large fails when it is sent.
        with suppress(MemoryError):
            require_memory(array.nbytes)
            array = array.copy()
    return array


class Tensor:
    def __init__(self, name: str | bytes, array: Array) -> None:
        self._name = name if type(name) is str else as_str(name)
        if type(array) is not _ndarray:
            if not isinstance(array, np.ndarray | np.generic):
                raise TritonModelException(f"tensor '{self._name}' needs a NumPy array, not {type(array).__name__}")
            array = np.asarray(array)
        if not name:
            raise TritonModelException("a tensor needs a name")
        self._array = array if array.dtype in _DATATYPES and array.flags.c_contiguous else _sendable(self._name, array)

    @staticmethod
    def from_dlpack(name: str | bytes, source: Any) -> Tensor:
        name = as_str(name)
        try:
            return Tensor(name, dlpack.to_array(source))
        except (BufferError, RuntimeError, ValueError) as error:
            raise TritonModelException(f"tensor '{name}' cannot be taken from DLPack: {error}") from error

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> object:
        if self._array.dtype.kind in "OSU":
            raise TritonModelException(f"tensor '{self._name}' holds BYTES, which DLPack cannot")
        return dlpack.to_capsule(self._array)

    def __dlpack__(self, stream: object = None, **options: object) -> object:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._array!r})"


def pack_tensors(tensors: list[Tensor]) -> wire.PackedArrays:
    packed = {}
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"there is {type(tensor).__name__} in place of a Tensor")
        if tensor._name in packed:
            continue  # Triton sends both, and its clients read the first
        array = tensor._array
        datatype = array.nbytes < ALWAYS_FITS and _DATATYPES.get(array.dtype)
        packed[tensor._name] = (datatype, array.shape, array.tobytes()) if datatype else wire.pack_array(array)
    return packed


def unpack_tensors(packed: wire.PackedArrays) -> list[Tensor]:
    tensors = []
    for name, (datatype, shape, data) in packed.items():
        tensor = _new(Tensor)
        tensor._name = name
        if datatype in _DTYPES:
            tensor._array = _ndarray(shape, _DTYPES[datatype], bytearray(data))  # type: ignore[arg-type]
        else:
            tensor._array = wire.unpack_array(packed[name])
        tensors.append(tensor)
    return tensors
