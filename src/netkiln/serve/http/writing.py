"""The body of an inference response."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from netkiln.base.dtypes import Array
from netkiln.serve.memory import require_memory, size_of
from netkiln.serve.messages import Request, Response, ServeError, datatype_of
from netkiln.serve.protocol.tensors import to_bytes
from netkiln.serve.protocol.wishes import Wishes

_FEW_VALUES = 64  # up to here, a list is quicker to make than an array for orjson
AT_ONCE_BYTES = 2**18  # of outputs. More are written in pieces, since orjson crashes if it runs out of memory
_PIECE_VALUES = 2**15
_SAMPLE_VALUES = 2**10
_PIECE_GROWTH = 32  # the most memory that writing a piece takes, for each of its bytes
_COPIES = 2  # the pieces, and the body that joins them


def write_response(request: Request, response: Response, wishes: Wishes) -> tuple[bytes, int | None]:
    """Returns the body and, if binary outputs follow the JSON, the JSON's length."""
    outputs: list[dict[str, Any]] = []
    tails: list[bytes] = []
    json_bytes = 0
    for name, array in response.outputs.items():
        output: dict[str, Any] = {"name": name, "datatype": datatype_of(array.dtype), "shape": array.shape}
        if name in wishes.shared_outputs:
            pass  # its data is there already
        elif wishes.binary_by_output.get(name, wishes.binary):
            require_memory(_COPIES * size_of(array) + sum(map(len, tails)))
            tails.append(to_bytes(array))
            output["parameters"] = {"binary_data_size": len(tails[-1])}
        else:
            json_bytes += size_of(array)
            output["data"] = json_values(name, array) if json_bytes <= AT_ONCE_BYTES else array
        outputs.append(output)
    document: dict[str, Any] = {"model_name": request.model, "model_version": request.version}
    if request.id:
        document["id"] = request.id
    if response.parameters:
        document["parameters"] = response.parameters
    if json_bytes <= AT_ONCE_BYTES:
        document["outputs"] = outputs
        text = dumps(document)
        return (b"".join([text, *tails]), len(text)) if tails else (text, None)
    pieces, length, tail_bytes = [], 0, sum(map(len, tails))
    for piece in _document_in_pieces(document, outputs, response.outputs):
        pieces.append(piece)
        length += len(piece)
        require_memory(length + tail_bytes)
    return b"".join([*pieces, *tails]), length if tails else None


def _document_in_pieces(
    head: dict[str, Any], outputs: list[dict[str, Any]], arrays: dict[str, Array]
) -> Iterator[bytes]:
    yield dumps(head)[:-1] + b',"outputs":['
    for number, output in enumerate(outputs):
        has_data = output.pop("data", None) is not None
        yield (b"," if number else b"") + dumps(output)[:-1]
        if has_data:
            yield b',"data":['
            yield from values_in_pieces(output["name"], arrays[output["name"]])
            yield b"]"
        yield b"}"
    yield b"]}"


def values_in_pieces(name: str, array: Array) -> Iterator[bytes]:
    def text_of(values: Array) -> bytes:
        require_memory(_PIECE_GROWTH * size_of(values))
        return dumps(json_values(name, values))[1:-1]

    flat, step = array.ravel(), array.size // _SAMPLE_VALUES + 1
    if not flat.dtype.hasobject:  # a sample lets what is hopeless fail before it has filled the memory
        require_memory(_COPIES * step * len(text_of(flat[::step])))
    for start in range(0, flat.size, _PIECE_VALUES):
        yield (b"," if start else b"") + text_of(flat[start : start + _PIECE_VALUES])


def dumps(document: object) -> bytes:
    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # how orjson writes NaN and the infinities
        return json.dumps(document, separators=(",", ":"), default=np.ndarray.tolist).encode()
    return text


def json_values(name: str, array: Array) -> Any:
    flat = array if array.ndim == 1 else array.ravel()
    if flat.dtype.hasobject:
        try:
            return [element.decode() for element in flat]
        except UnicodeDecodeError:
            raise ServeError(f"output '{name}' is not UTF-8, so JSON cannot hold it; ask for binary_data") from None
    if flat.size <= _FEW_VALUES:
        return flat.tolist()
    return np.ascontiguousarray(flat, None if flat.dtype.kind in "biu" else np.float64)
