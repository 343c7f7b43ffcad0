"""What passes between the transports, the core and the back ends. It stays light, for models' processes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import TypeAlias

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import Array, DType
from netkiln.base.errors import Error

Parameters: TypeAlias = dict[str, bool | int | float | str]
ASIDE = "/aside"  # ends a caller's label if the call leaves its instance free. See `waits`


class Status(IntEnum):
    """Named and numbered as Triton's error codes are."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class ServeError(Error):
    def __init__(self, message: str, status: Status = Status.INVALID_ARG) -> None:
        super().__init__(message, status)
        self.message, self.status = message, status

    def __str__(self) -> str:
        return self.message


class OverloadError(ServeError):
    """A model has as many requests as it takes, so the client should try again soon."""

    def __init__(self, message: str, status: Status = Status.UNAVAILABLE) -> None:
        super().__init__(message, status)


class TextError(ServeError):
    """With what OpenAI's form of errors adds: the parameter at fault, and a word for programs to match."""

    def __init__(
        self, message: str, status: Status = Status.INVALID_ARG, *, parameter: str = "", reason: str = ""
    ) -> None:
        super().__init__(message, status)
        self.parameter, self.reason = parameter, reason


# The protocol's datatypes. BYTES is an array of `bytes` objects.
_NUMPY_NAMES = {
    "BOOL": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)},
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP32": "float32",
    "FP64": "float64",
    "BYTES": "object",
}


@cache
def dtype_of(datatype: str) -> DType:
    if datatype not in _NUMPY_NAMES:
        raise ServeError(f"there is no datatype '{datatype}'; there are {', '.join(_NUMPY_NAMES)}")
    return np.dtype(object) if datatype == "BYTES" else dtypes.as_dtype(_NUMPY_NAMES[datatype])


@cache
def datatype_of(dtype: DType) -> str:
    for datatype, name in _NUMPY_NAMES.items():
        if name == dtype.name:
            return datatype
    raise ServeError(f"the protocol has no datatype for {dtype}", Status.UNSUPPORTED)


@dataclass(slots=True)
class Response:
    """One of a request's responses. Only a decoupled model gives several, and its final one may be empty."""

    outputs: dict[str, Array] = field(default_factory=dict)
    error: ServeError | None = None
    parameters: Parameters = field(default_factory=dict)
    final: bool = True
    is_empty: bool = False  # it only says that no more will come


def _unanswerable(response: Response) -> None:
    raise RuntimeError("the request has not been submitted")


@dataclass(slots=True, eq=False)
class Request:
    model: str
    version: str = ""  # the latest. The core sets it to the one that serves the request
    id: str = ""
    inputs: dict[str, Array] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()  # all. The core spells them out
    parameters: Parameters = field(default_factory=dict)  # the user's own, without those below
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    priority: int = 0
    timeout_microseconds: int = 0
    callers: tuple[str, ...] = ()  # the instances that are waiting for this request, outermost first. See `waits`
    trace: str = ""  # the W3C `traceparent` of the span that it belongs to
    is_unread: Callable[[], bool] = bool  # whether its client is behind with reading. Any thread may ask

    # The core sets these. A back end calls `respond`, on the event loop, until it has given a final response.
    respond: Callable[[Response], None] = _unanswerable
    batch_size: int = 1
    is_stream: bool = False  # whether its caller takes more than one response
    is_native: bool = False  # whether it fits only the signature's `native`
    is_cancelled: bool = False
    on_cancel: Callable[[], None] | None = None  # set by whatever holds the request at the moment
    started_ns: int = 0  # when it left the queue

    def cancel(self) -> None:
        """The client has gone. The request still gets a final response."""
        if not self.is_cancelled:
            self.is_cancelled = True
            if self.on_cancel:
                self.on_cancel()
