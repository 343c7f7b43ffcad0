"""Responses, and the sender through which a model gives them in its own time."""

from __future__ import annotations

from collections.abc import Iterable

from netkiln.serve.messages import Parameters, Status
from netkiln.serve.python import wire
from netkiln.serve.python.api.errors import TritonError, TritonModelException
from netkiln.serve.python.api.parameters import as_text, checked
from netkiln.serve.python.api.tensors import Tensor, pack_tensors, unpack_tensors

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: Parameters | str | None = None,
    ) -> None:
        self._tensors = list(output_tensors)
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = checked(parameters) if parameters else {}

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return as_text(self._parameters)

    def pack(self, key: int, final: bool) -> wire.Reply:
        if self._error:
            return key, None, (self._error.message(), self._error.code().value), None, final
        return key, pack_tensors(self._tensors), None, self._parameters, final

    @staticmethod
    def unpack(reply: wire.Reply) -> InferenceResponse:
        _, outputs, error, parameters, _ = reply
        self = object.__new__(InferenceResponse)
        self._tensors = unpack_tensors(outputs) if outputs else []
        self._error = TritonError(error[0], Status(error[1])) if error else None
        self._parameters = parameters or {}
        return self


class Outlet:
    """Where a request's responses go. Outside the server, they are kept for a test to look at."""

    def __init__(self) -> None:
        self.sent: list[InferenceResponse] = []
        self.has_sender = self.is_closed = False

    def is_cancelled(self) -> bool:
        return False

    def send(self, response: InferenceResponse | None, final: bool) -> None:
        if self.is_closed:
            raise TritonModelException("the request has already had its final response")
        self.sent += [response] if response else []
        self.is_closed = final


class InferenceResponseSender:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        outlet.has_sender = True

    @property
    def sent(self) -> list[InferenceResponse]:
        """For unit tests: the server keeps none."""
        return self._outlet.sent

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise TritonModelException(f"the flags must be 0 or TRITONSERVER_RESPONSE_COMPLETE_FINAL, not {flags!r}")
        if not isinstance(response, InferenceResponse) and not (response is None and flags):
            raise TritonModelException("`send` needs an InferenceResponse, the final flag, or both")
        self._outlet.send(response, bool(flags))

    def is_cancelled(self) -> bool:
        return self._outlet.is_cancelled()


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    for tensor in inference_response.output_tensors():
        if tensor.name() == name:
            return tensor
    return None
