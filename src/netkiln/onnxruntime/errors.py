"""ONNX Runtime's exceptions. Each is also a `netkiln.Error`."""

from netkiln.base.errors import CancelledError, Error, FileError, InputError, UnsupportedError
from netkiln.runtime.inputs import FailedCheck


class Fail(Error): ...


class InvalidArgument(Error): ...


class NoSuchFile(Error): ...


class NoModel(Error): ...


class EngineError(Error): ...


class RuntimeException(Error): ...


class InvalidProtobuf(Error): ...


class ModelLoaded(Error): ...


class NotImplemented(Error): ...


class InvalidGraph(Error): ...


class EPFail(Error): ...


# Which of these ONNX Runtime raises varies with the operator, so a caller may be catching any of them.


class BadModel(InvalidGraph, Fail): ...


class Unsupported(NotImplemented, InvalidGraph, Fail): ...


class FailedOperator(Fail, InvalidArgument, RuntimeException): ...


_KINDS: dict[type[Error], type[Error]] = {
    FailedCheck: FailedOperator,
    InputError: InvalidArgument,
    UnsupportedError: Unsupported,
    CancelledError: Fail,
    FileError: Fail,
}


def translated(error: Error) -> Error:
    return next((theirs for ours, theirs in _KINDS.items() if isinstance(error, ours)), BadModel)(str(error))


def refusal(name: str, reason: str) -> Error:
    return Unsupported(f"netkiln does not provide ONNX Runtime's {name}: {reason}")
