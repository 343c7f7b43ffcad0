"""Reads a large model without its weights, which then count as external data within the model's own file.

Protobuf's parser takes a whole message, and copies it. So the fields that lead to the weights are walked here, as
https://protobuf.dev/programming-guides/encoding lays them out, and the parser gets all the others.
"""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

_LEAST_LEFT = 2**16  # bytes of a tensor
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int


def read_without_weights(file: BinaryIO, size: int, location: str) -> ModelProto:
    model = ModelProto()
    for graph in _merge_except(file, model, _Field(0, 0, 0, size), ModelProto.GRAPH_FIELD_NUMBER):
        for initializer in _merge_except(file, model.graph, graph, GraphProto.INITIALIZER_FIELD_NUMBER):
            tensor = model.graph.initializer.add()
            for data in list(_merge_except(file, tensor, initializer, TensorProto.RAW_DATA_FIELD_NUMBER)):
                if tensor.data_location != TensorProto.EXTERNAL:
                    tensor.data_location = TensorProto.EXTERNAL
                    place = {"location": location, "offset": data.payload, "length": data.end - data.payload}
                    for key, value in place.items():
                        tensor.external_data.add(key=key, value=str(value))
    return model


def _merge_except(file: BinaryIO, message: Message, source: _Field, number: int) -> Iterator[_Field]:
    """Yields the large fields of that number, in their turn."""
    position = source.payload
    while position < source.end:
        field = _field_at(file, position)
        if (position := field.end) > source.end:
            raise DecodeError
        if field.number == number and field.end - field.payload >= _LEAST_LEFT:
            yield field
        else:
            file.seek(field.start)
            message.MergeFromString(file.read(field.end - field.start))


def _field_at(file: BinaryIO, start: int) -> _Field:
    file.seek(start)
    number, kind = divmod(_varint(file), 8)
    if kind in _FIXED_BYTES:
        length = _FIXED_BYTES[kind]
    elif kind in (_VARINT, _SIZED):
        length = _varint(file) * (kind == _SIZED)
    else:
        raise DecodeError
    return _Field(number, start, file.tell(), file.tell() + length)


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError
