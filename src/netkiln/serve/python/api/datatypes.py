"""Between Triton's names and numbers for datatypes and NumPy's types, and the serialised form of BYTES."""

from typing import Any

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.serve.messages import dtype_of
from netkiln.serve.python.wire import as_bytes

# Numbered from 1, as in the configuration's DataType.
_DATATYPES = [
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "BYTES", "BF16"),
]
NUMBERS = {datatype: number for number, datatype in enumerate(_DATATYPES, start=1)}

# Without BF16, which would import ml_dtypes into every model's process.
TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    f"TYPE_{datatype.replace('BYTES', 'STRING')}": dtype_of(datatype).type for datatype in _DATATYPES[:-1]
}


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return dtype_of("BF16").type if triton_type_string == "TYPE_BF16" else TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return dtype_of(_DATATYPES[data_type - 1]).type if 1 <= data_type <= len(_DATATYPES) else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    try:
        dtype = np.dtype(data_type)
    except TypeError:
        return None
    if dtype.kind in "OSU":
        return NUMBERS["BYTES"]
    return next((number for datatype, number in NUMBERS.items() if dtype_of(datatype) == dtype), None)


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    """Each element after its length in four bytes. None if the array does not hold strings."""
    if input_tensor.dtype.kind not in "OSU":
        return None
    elements = map(as_bytes, input_tensor.ravel().tolist())
    return b"".join(len(element).to_bytes(4, "little") + element for element in elements)


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    data, end = bytes(encoded_tensor), 0
    elements: list[bytes] = []
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError(f"element {len(elements)} runs past the end of the {len(data)} bytes")
        elements.append(data[start:end])
    return np.array(elements, dtype=object)
