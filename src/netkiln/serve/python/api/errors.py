"""The exception that a model raises, and the error that a response carries."""

from netkiln.serve.messages import Status
from netkiln.serve.python.api.arguments import as_str


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN = Status.UNKNOWN
    INTERNAL = Status.INTERNAL
    NOT_FOUND = Status.NOT_FOUND
    INVALID_ARG = Status.INVALID_ARG
    UNAVAILABLE = Status.UNAVAILABLE
    UNSUPPORTED = Status.UNSUPPORTED
    ALREADY_EXISTS = Status.ALREADY_EXISTS
    CANCELLED = Status.CANCELLED

    def __init__(self, message: str | bytes, code: Status = Status.INTERNAL) -> None:
        self._message, self._code = as_str(message), Status(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Status:
        return self._code

    def __str__(self) -> str:
        return self._message

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, TritonError.{self._code.name})"
