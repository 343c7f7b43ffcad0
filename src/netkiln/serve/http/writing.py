"""The body of an inference response."""

import json
from typing import Any

import numpy as np
import orjson

from netkiln.base.dtypes import Array
from netkiln.serve.http.reading import Wishes
from netkiln.serve.messages import Request, Response, ServeError, datatype_of
from netkiln.serve.protocol.tensors import to_bytes

_FEW_VALUES = 64  # up to here, a list is quicker to make than an array for orjson


def write_response(request: Request, response: Response, wishes: Wishes) -> tuple[bytes, int | None]:
    """Returns the body and, if binary outputs follow the JSON, the JSON's length."""
    outputs: list[dict[str, Any]] = []
    tails = []
    for name, array in response.outputs.items():
        datatype = datatype_of(array.dtype)
        if wishes.binary_by_output.get(name, wishes.binary):
            tails.append(to_bytes(array))
            parameters = {"binary_data_size": len(tails[-1])}
            outputs.append({"name": name, "datatype": datatype, "shape": array.shape, "parameters": parameters})
        else:
            outputs.append({"name": name, "datatype": datatype, "shape": array.shape, "data": _values(name, array)})
    document: dict[str, Any] = {"model_name": request.model, "model_version": request.version}
    if request.id:
        document["id"] = request.id
    if response.parameters:
        document["parameters"] = response.parameters
    document["outputs"] = outputs
    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # how orjson writes NaN and the infinities
        text = json.dumps(document, separators=(",", ":"), default=np.ndarray.tolist).encode()
    return (b"".join([text, *tails]), len(text)) if tails else (text, None)


def _values(name: str, array: Array) -> object:
    flat = array if array.ndim == 1 else array.ravel()
    if flat.dtype.hasobject:
        try:
            return [element.decode() for element in flat]
        except UnicodeDecodeError:
            raise ServeError(f"output '{name}' is not UTF-8, so JSON cannot hold it; ask for binary_data") from None
    if flat.size <= _FEW_VALUES:
        return flat.tolist()
    return np.ascontiguousarray(flat, None if flat.dtype.kind in "biu" else np.float64)
