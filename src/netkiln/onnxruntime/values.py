"""`OrtValue`, which here is a NumPy array or another of a model's results, and I/O binding."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from netkiln.base.dtypes import Array, DType
from netkiln.onnxruntime.descriptions import element_text
from netkiln.onnxruntime.errors import InvalidArgument, refusal
from netkiln.runtime.loader import address_of


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise refusal(f"device '{device_type}'", "everything runs on the CPU")


def _dtype(element_type: DTypeLike | int) -> DType:
    return helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def _array_at(address: int, element_type: DTypeLike | int, shape: Sequence[int]) -> Array:
    dtype, size = _dtype(element_type), math.prod(shape)
    if dtype.hasobject or min(shape, default=0) < 0 or (size > 0 and not address):
        raise InvalidArgument(f"there can be no {dtype} tensor of shape {tuple(shape)} at address {address}")
    memory = (ctypes.c_byte * (size * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


class OrtValue:
    """One from an array shares its memory."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> "OrtValue":
        return cls(np.asarray(data, order="C").view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        _check_device(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise RuntimeError("this OrtValue is not a tensor")
        return self._value

    def update_inplace(self, data: "Array | OrtValue") -> None:
        own, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (own.dtype, own.size):
            raise RuntimeError(f"{new.size} of {new.dtype} cannot replace this OrtValue's {own.size} of {own.dtype}")
        own[...] = new.reshape(own.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def data_ptr(self) -> int:
        return address_of(self.numpy())

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self.numpy().dtype)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        return f"tensor({element_text(self.element_type())})"

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(each, np.ndarray) for each in self._value)


class IOBinding:
    """Inputs are read where they lie. Results are copied to the memory that is bound for them."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Any] = {}
        self._places: dict[str, OrtValue | None] = {}
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self._places[name] = None
        elif element_type is None or shape is None:
            raise ValueError("`element_type` and `shape` are to be provided if pre-allocated memory is provided")
        else:
            self._places[name] = OrtValue(_array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._places[name] = ortvalue

    def _deliver(self, results: Sequence[Any]) -> None:
        pairs = list(zip(self._places.items(), results, strict=True))
        for (name, place), result in pairs:
            if place and ((own := place.numpy()).dtype, own.shape) != (result.dtype, result.shape):
                bound = f"its bound memory is {own.dtype} {own.shape}"
                raise RuntimeError(f"output '{name}' is {result.dtype} {result.shape}, but {bound}")
        for (name, place), result in pairs:
            if place:
                place.update_inplace(result)
            self._outputs[name] = place or OrtValue(result)

    def get_outputs(self) -> list[OrtValue]:
        return [self._outputs.get(name) or place or OrtValue(None) for name, place in self._places.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [each.numpy().copy() if each.is_tensor() else each._value for each in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs
