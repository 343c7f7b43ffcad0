"""The body of an inference request. These are plain functions of bytes, which raise nothing but `ServeError`."""

import codecs
import json
import math
from itertools import chain
from typing import Any

import orjson

from netkiln.base.dtypes import Array, DType
from netkiln.base.limits import MAX_RANK
from netkiln.serve.messages import Request, ServeError, datatype_of, dtype_of
from netkiln.serve.protocol.parameters import as_count, as_flag, set_parameters
from netkiln.serve.protocol.tensors import brief, from_bytes, from_values
from netkiln.serve.protocol.wishes import NO_WISHES, SharedInput, Wishes, place_in
from netkiln.serve.shared_memory import Place
from netkiln.serve.signature import Signature

_JSON_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}
_NUMBERS = {int, float}
_VALUE_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}  # by NumPy's kind
_TYPES_AS_IS = {**_VALUE_TYPES, "O": set[type]()}  # a string has to be encoded
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_request(model: str, version: str, body: bytes, header_length: int | None = None) -> tuple[Request, Wishes]:
    """The first `header_length` bytes are JSON, and the rest are the binary inputs, in order."""
    if header_length is None:
        header_length = len(body)
    elif header_length > len(body):
        raise ServeError(f"Inference-Header-Content-Length is {header_length}, but the body has {len(body)} bytes")
    document = read_json(body[:header_length])
    request = Request(model, version)
    wishes = Wishes() if "parameters" in document or "outputs" in document else NO_WISHES
    if "id" in document:
        request.id = member(document, "id", str, "")
    if "parameters" in document:
        parameters = member(document, "parameters", dict, {})
        set_parameters(request, parameters)
        wishes.binary = as_flag("binary_data_output", parameters.get("binary_data_output", False))
    if shared := _read_inputs(member(document, "inputs", list), body, header_length, request.inputs):
        wishes = Wishes(binary=wishes.binary, shared_inputs=shared)
    if "outputs" in document:
        request.outputs = _read_outputs(member(document, "outputs", list, []), wishes)
    return request, wishes


def read_raw_request(model: str, version: str, body: bytes, signature: Signature) -> tuple[Request, Wishes]:
    """The whole body is the data of the model's only input."""
    if len(signature.inputs) != 1:
        raise ServeError(f"a raw body suits a model with one input, and model '{model}' has {len(signature.inputs)}")
    if not body:
        raise ServeError("the request's body is empty")
    [(name, port)] = signature.inputs.items()
    shape = [1, *port.shape[1:]] if signature.max_batch_size else list(port.shape)
    if signature.native and signature.is_batch_guessed and -1 not in shape:
        shape = list(signature.native.inputs[name].shape)  # the body's length tells the first size
    try:
        if port.dtype.kind == "O":
            array = from_values([body], port.dtype, [abs(size) for size in shape])
        elif shape.count(-1) > 1:
            raise ServeError("a raw body cannot tell more than one free size")
        else:
            free = len(body) // max(1, -math.prod(shape) * port.dtype.itemsize)
            array = from_bytes(body, port.dtype, [free if size == -1 else size for size in shape])
    except ServeError as error:
        raise ServeError(f"input '{name}': {error}") from None
    return Request(model, version, inputs={name: array}), Wishes(binary=True)


def read_json(text: bytes) -> dict[str, Any]:
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        document = _read_loose_json(text, error)
    if type(document) is not dict:
        raise ServeError(f"the request must be a JSON object, not {brief(document)}")
    return document


def member(holder: dict[str, Any], key: str, kind: type, default: object = None) -> Any:
    """Without a default it is required. Null counts as absent."""
    value = holder.get(key)
    if type(value) is kind:
        return value
    if value is not None:
        raise ServeError(f"'{key}' must be {_JSON_NAMES[kind]}, not {brief(value)}")
    if default is None:
        raise ServeError(f"'{key}' is missing")
    return default


def _read_loose_json(text: bytes, strict_error: Exception) -> Any:
    """The slower parser takes NaN, Infinity and a byte-order mark."""
    if not text.strip():
        raise ServeError("the request's body is empty")
    problem = str(strict_error)
    if b"NaN" in text or b"Infinity" in text or text.startswith(_BYTE_ORDER_MARKS):
        try:
            document = json.loads(text, parse_float=_finite, parse_int=_within_64_bits)
            json.dumps(document, ensure_ascii=False).encode()  # fails on half a surrogate pair, as orjson does
            return document
        except RecursionError:
            problem = "it is nested too deeply"
        except ValueError as error:
            problem = str(error)
    raise ServeError(f"the request is not valid JSON: {problem}")


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {brief(text)} is out of range")
    return number


def _within_64_bits(text: str) -> int | float:
    """A larger integer becomes a float, as it does in orjson, which could not write it."""
    return number if len(text) <= 20 and -(2**63) <= (number := int(text)) < 2**64 else _finite(text)


def _read_inputs(entries: list[Any], body: bytes, position: int, inputs: dict[str, Array]) -> dict[str, SharedInput]:
    """Gives those that are in shared memory."""
    shared: dict[str, SharedInput] = {}
    for entry in entries:
        name = _name_of(entry, "input")
        try:
            if name in inputs or name in shared:
                raise ServeError("it is given twice")
            datatype, shape, data = entry.get("datatype"), entry.get("shape"), entry.get("data")
            if type(datatype) is not str or type(shape) is not list:
                datatype, shape = member(entry, "datatype", str), member(entry, "shape", list)
            dtype = dtype_of(datatype)
            size, place = _whereabouts(entry) if "parameters" in entry else (None, None)
            if place:
                shared[name] = SharedInput(place, dtype, shape)
            elif size is None:
                if type(data) is not list or not _TYPES_AS_IS.get(dtype.kind, _NUMBERS).issuperset(map(type, data)):
                    data = flat_values(member(entry, "data", list), dtype)
                inputs[name] = from_values(data, dtype, shape)
            elif size > len(body) - position:
                raise ServeError(f"its binary_data_size is {size}, but only {len(body) - position} bytes are left")
            else:
                inputs[name] = from_bytes(memoryview(body)[position : position + size], dtype, shape)
                position += size
        except ServeError as error:
            raise ServeError(f"input {brief(name)}: {error}", error.status) from None
    if position != len(body):
        raise ServeError(f"the body ends with {len(body) - position} bytes that belong to no input")
    return shared


def _name_of(entry: object, role: str) -> str:
    if type(entry) is not dict or type(name := entry.get("name")) is not str:
        raise ServeError(f"each {role} must be an object with a string 'name'")
    return name


def _whereabouts(entry: dict[str, Any]) -> tuple[int | None, Place | None]:
    """An input's size among the binary data, or its place in shared memory."""
    parameters = member(entry, "parameters", dict, {})
    size = as_count("binary_data_size", parameters["binary_data_size"]) if "binary_data_size" in parameters else None
    place = place_in(parameters)
    if bool(entry.get("data")) + (size is not None) + (place is not None) > 1:
        raise ServeError("it has more than one of 'data', a binary_data_size and shared memory")
    return size, place


def flat_values(values: list[Any], dtype: DType) -> list[Any]:
    allowed = _VALUE_TYPES.get(dtype.kind, _NUMBERS)
    types, depth = set(map(type, values)), 1
    while list in types and len(types) == 1:
        depth += 1
        if depth > MAX_RANK:
            raise ServeError(f"its data is nested more than {MAX_RANK} deep")
        if len(set(map(len, values))) > 1:
            raise ServeError("its data has rows of different lengths")
        values = list(chain.from_iterable(values))
        types = set(map(type, values))
    if not types <= allowed:
        values = [value if type(value) in allowed else _as_integer(value, dtype) for value in values]
    return [value.encode() for value in values] if dtype.kind == "O" else values


def _as_integer(value: object, dtype: DType) -> int:
    # Past 2^53, a float may not be the number that was written.
    if dtype.kind in "iu" and type(value) is float and value.is_integer():
        if abs(value) < 2**53:
            return int(value)
        raise ServeError(f"{brief(value)} is out of range for {datatype_of(dtype)}, or not written as an integer")
    raise ServeError(f"{brief(value)} is not a value of {datatype_of(dtype)}")


def _read_outputs(entries: list[Any], wishes: Wishes) -> tuple[str, ...]:
    for entry in entries:
        name = _name_of(entry, "output")
        parameters = member(entry, "parameters", dict, {})
        wishes.binary_by_output[name] = as_flag("binary_data", parameters.get("binary_data", wishes.binary))
        wishes.note_output(name, parameters)
    return tuple(wishes.binary_by_output)
