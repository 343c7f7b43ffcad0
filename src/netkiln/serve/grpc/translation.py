"""Between the protocol's protobuf messages and the core's requests and responses."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError

from netkiln.base.dtypes import Array
from netkiln.serve.memory import require_memory, size_of
from netkiln.serve.messages import Request, Response, ServeError, Status, datatype_of, dtype_of
from netkiln.serve.protocol.parameters import set_parameters
from netkiln.serve.protocol.tensors import brief, from_bytes, from_values, to_bytes
from netkiln.serve.protocol.wishes import NO_WISHES, SharedInput, Wishes, place_in

MAX_TENSORS = 2**16  # an empty one takes two bytes of a message, and hundreds as a Python object
MAX_REPLY_BYTES = 2**31 - 2**20  # protobuf's limit on a message, less room for the names and shapes
_REPLY_COPIES = 5  # the message, protobuf's buffer as it doubles, the bytes that it gives, and gRPC's own
_ALL_RAW_OR_NONE = "raw_input_contents must hold either every input's data or none"

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def parse(message_type: Any, data: bytes | None) -> Any:
    if data is None:
        raise ServeError(f"the call has no {message_type.DESCRIPTOR.name}")
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise ServeError(f"the message is not a valid {message_type.DESCRIPTOR.name}") from None


def values_of(parameters: Mapping[str, Any]) -> dict[str, Any]:
    choices = {name: parameters[name].WhichOneof("parameter_choice") for name in parameters}
    return {name: choice and getattr(parameters[name], choice) for name, choice in choices.items()}


def read_request(message: Any) -> tuple[Request, Wishes]:
    request = Request(message.model_name, message.model_version, message.id)
    if parameters := message.parameters:
        set_parameters(request, values_of(parameters))
    tensors, raw, outputs = message.inputs, message.raw_input_contents, message.outputs
    if len(tensors) > MAX_TENSORS or len(raw) > MAX_TENSORS or len(outputs) > MAX_TENSORS:
        raise ServeError(f"a request may have at most {MAX_TENSORS} inputs, and as many outputs")
    shared = _read_inputs(tensors[:], raw[:], request.inputs)
    names, wishes = {}, Wishes(shared_inputs=shared) if shared else NO_WISHES
    for output in outputs[:]:
        names[output.name] = True
        if parameters := output.parameters:
            wishes = Wishes() if wishes is NO_WISHES else wishes
            wishes.note_output(output.name, values_of(parameters))
    request.outputs = tuple(names)
    return request, wishes


def _read_inputs(tensors: list[Any], raw: list[bytes], inputs: dict[str, Array]) -> dict[str, SharedInput]:
    """Gives those that are in shared memory, which have no entry in `raw`."""
    shared: dict[str, SharedInput] = {}
    for tensor in tensors:
        name = tensor.name
        try:
            if name in inputs or name in shared:
                raise ServeError("it is given twice")
            has_contents = tensor.HasField("contents") and tensor.contents.ByteSize()
            if (parameters := tensor.parameters) and (place := place_in(values_of(parameters))):
                if has_contents:
                    raise ServeError("it has both contents and shared memory")
                shared[name] = SharedInput(place, dtype_of(tensor.datatype), tensor.shape[:])
            elif not raw:
                inputs[name] = _typed_contents(tensor)
            elif has_contents or len(inputs) >= len(raw):
                raise ServeError(_ALL_RAW_OR_NONE)
            else:
                inputs[name] = from_bytes(raw[len(inputs)], dtype_of(tensor.datatype), tensor.shape[:])
        except ServeError as error:
            raise ServeError(f"input {brief(name)}: {error}", error.status) from None
    if len(raw) > len(inputs):
        raise ServeError(_ALL_RAW_OR_NONE)
    return shared


def write_response(request: Request, response: Response, wishes: Wishes, message: Any) -> None:
    message.model_name, message.model_version, message.id = request.model, request.version, request.id
    shared = wishes.shared_outputs
    nbytes = sum([size_of(array) for name, array in response.outputs.items() if name not in shared])
    if nbytes > MAX_REPLY_BYTES:
        raise ServeError(f"the outputs take {nbytes} bytes, and gRPC carries under 2 GiB; use HTTP", Status.INTERNAL)
    require_memory(_REPLY_COPIES * nbytes)
    for name, array in response.outputs.items():
        message.outputs.add(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        message.raw_output_contents.append(b"" if name in shared else to_bytes(array))
    for name, value in response.parameters.items():
        setattr(message.parameters[name], _choice_for(value), value)


def _typed_contents(tensor: Any) -> Array:
    dtype, field = dtype_of(tensor.datatype), _CONTENTS.get(tensor.datatype)
    if field is None:
        raise ServeError(f"{tensor.datatype} data must be in raw_input_contents")
    if any(used.name != field for used, _ in tensor.contents.ListFields()):
        raise ServeError(f"{tensor.datatype} data must be in {field}")
    return from_values(getattr(tensor.contents, field)[:], dtype, tensor.shape[:])


def _choice_for(value: bool | int | float | str) -> str:
    if isinstance(value, bool):
        return "bool_param"
    if isinstance(value, int):
        return "int64_param" if value < 2**63 else "uint64_param"
    return "double_param" if isinstance(value, float) else "string_param"
