"""The parameters that the protocol reserves, of requests, inputs and outputs."""

from collections.abc import Mapping
from typing import Any, NoReturn

from netkiln.serve.messages import Request, ServeError, Status
from netkiln.serve.protocol.tensors import brief

_FOR_TRANSPORTS = {"binary_data_output", "triton_enable_empty_final_response"}
RESERVED = {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout", *_FOR_TRANSPORTS}


def set_parameters(request: Request, parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        if value is None:  # as some languages write a field that is not set
            continue
        if name == "sequence_id":
            request.sequence_id = value if type(value) is str else as_count(name, value)
        elif name == "sequence_start":
            request.sequence_start = as_flag(name, value)
        elif name == "sequence_end":
            request.sequence_end = as_flag(name, value)
        elif name == "priority":
            request.priority = as_count(name, value)
        elif name == "timeout":
            request.timeout_microseconds = as_count(name, value)
        elif type(value) not in (bool, int, float, str):
            raise ServeError(f"parameter {brief(name)} must be a string, a number or a boolean, not {brief(value)}")
        elif name not in _FOR_TRANSPORTS:
            request.parameters[name] = value


def as_flag(name: str, value: object) -> bool:
    if type(value) is not bool:
        raise ServeError(f"parameter '{name}' must be true or false, not {brief(value)}")
    return value


def as_count(name: str, value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**64:
        raise ServeError(f"parameter '{name}' must be a whole number from 0 to 2^64 - 1, not {brief(value)}")
    return value


def no_cuda_memory(asked: object) -> NoReturn:
    raise ServeError(
        "this server has no GPU, and so no CUDA shared memory; use system shared memory", Status.UNSUPPORTED
    )


def load_arguments(parameters: Mapping[str, Any]) -> tuple[str | None, dict[str, bytes] | None]:
    """The configuration and the files that a request to load a model may bring."""
    config, files = None, {}
    for name, value in parameters.items():
        if name == "config" and isinstance(value, str):
            config = value
        elif name.startswith("file:") and isinstance(value, bytes):
            files[name.removeprefix("file:")] = value
        else:
            raise ServeError(f"loading takes a string 'config' and the bytes of each 'file:PATH', not {brief(name)}")
    return config, files or None
