"""Requests: those that a model is given, and those that it makes of other models."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from netkiln.serve.messages import Parameters
from netkiln.serve.python import wire
from netkiln.serve.python.api.arguments import as_int, as_str
from netkiln.serve.python.api.control import server
from netkiln.serve.python.api.errors import TritonModelException
from netkiln.serve.python.api.parameters import as_text, checked
from netkiln.serve.python.api.responses import InferenceResponse, InferenceResponseSender, Outlet
from netkiln.serve.python.api.tensors import Tensor, pack_tensors, unpack_tensors
from netkiln.serve.python.caller import Caller

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = wire.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = wire.SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 1, 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1


@dataclass
class PreferredMemory:
    """Accepted and ignored: every tensor is in the CPU's memory."""

    preferred_memory_type: int
    preferred_device_id: int = 0


@dataclass
class InferenceTrace:
    """A call that is given a request's trace becomes part of it."""

    traceparent: str = ""

    def get_context(self) -> str | None:
        """For OpenTelemetry's propagator, as JSON. None if the request is not traced."""
        return f'{{"traceparent":"{self.traceparent}"}}' if self.traceparent else None


class ResponseIterator:
    """A decoupled model's responses, as they come. The last may have no tensors. A second loop gives them again."""

    def __init__(self, caller: Caller, key: int) -> None:
        self._caller, self._key = caller, key
        self._responses: list[InferenceResponse] = []
        self._position, self._is_finished = 0, False

    def __iter__(self) -> ResponseIterator:
        if self._is_finished and self._position == len(self._responses):
            self._position = 0
        return self

    def __next__(self) -> InferenceResponse:
        if not self._is_finished:
            reply = self._caller.wait(self._key)
            self._is_finished = reply[-1]
            self._responses.append(InferenceResponse.unpack(reply))
        if self._position == len(self._responses):
            raise StopIteration
        self._position += 1
        return self._responses[self._position - 1]

    def wait_for_first(self) -> ResponseIterator:
        self._caller.wait_until_answered(self._key)
        return self

    def cancel(self) -> None:
        self._caller.cancel(self._key)

    def __del__(self) -> None:
        self._caller.abandon(self._key)


class InferenceRequest:
    _outlet: Outlet | None = None

    def __init__(
        self,
        request_id: str | bytes = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str | bytes] = (),
        model_name: str | bytes = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Parameters | str | None = None,
    ) -> None:
        self._id, self._flags, self._timeout = as_str(request_id), as_int(flags), as_int(timeout)
        is_named = isinstance(correlation_id, str | bytes)
        self._correlation_id: int | str = as_str(correlation_id) if is_named else as_int(correlation_id)
        self._inputs, self._outputs = list(inputs), tuple(map(as_str, requested_output_names))
        self._model = as_str(model_name)
        self._version = as_str(model_version) if isinstance(model_version, str | bytes) else as_int(model_version)
        self._parameters = checked(parameters) if parameters else {}
        self._trace = trace.traceparent if trace else ""

    @staticmethod
    def unpack(packed: wire.Message, model: str, outlet: Outlet) -> InferenceRequest:
        """A request from the server."""
        self = object.__new__(InferenceRequest)
        self._id, inputs, self._outputs, self._parameters = packed[2:6]
        self._correlation_id, self._flags, self._timeout, self._trace = packed[6:]
        self._inputs, self._model, self._version, self._outlet = unpack_tensors(inputs), model, -1, outlet
        return self

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = as_int(flags)

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return as_text(self._parameters)

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._trace)

    def is_cancelled(self) -> bool:
        return self._outlet is not None and self._outlet.is_cancelled()

    def get_response_sender(self) -> InferenceResponseSender:
        self._outlet = self._outlet or Outlet()
        return InferenceResponseSender(self._outlet)

    def set_release_flags(self, flags: int) -> None:
        if flags != TRITONSERVER_REQUEST_RELEASE_ALL:
            raise TritonModelException("rescheduling a request is not supported")

    def exec(self, decoupled: bool = False) -> Any:
        """An InferenceResponse or, if `decoupled`, an iterator of them."""
        caller = server()
        target, content = self._pack(caller, is_awaited=False)
        if decoupled:
            return ResponseIterator(caller, self._start(caller, target, content, is_stream=True))
        is_plain = not (self._correlation_id or self._flags or self._timeout or self._trace)
        reply = caller.shortcuts.call(target, content) if is_plain else None
        return InferenceResponse.unpack(reply or caller.wait(self._start(caller, target, content, is_stream=False)))

    def async_exec(self, decoupled: bool = False) -> Awaitable[Any]:
        """Like `exec`. The request leaves at once, not when it is awaited."""
        import asyncio

        loop, caller = asyncio.get_running_loop(), server()
        target, content = self._pack(caller, is_awaited=True)
        responses = ResponseIterator(caller, self._start(caller, target, content, is_stream=bool(decoupled)))
        wait: Callable[[], Any] = responses.wait_for_first if decoupled else partial(next, responses)
        return loop.run_in_executor(None, wait)

    def _pack(self, caller: Caller, is_awaited: bool) -> tuple[tuple[str, str], wire.Message]:
        target = self._model, "" if self._version == -1 else str(self._version)
        callers = caller.callers_now(is_awaited)
        return target, (callers, self._id, pack_tensors(self._inputs), self._outputs, self._parameters)

    def _start(self, caller: Caller, target: tuple[str, str], content: wire.Message, is_stream: bool) -> int:
        details = self._correlation_id, self._flags, self._timeout, self._trace
        return caller.start(wire.INFER, (*target, is_stream, *content, *details))


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None
