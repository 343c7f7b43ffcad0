"""The service's methods, and what each does with the core."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import grpc
from tritonclient.grpc import service_pb2

from netkiln.serve.core import Core
from netkiln.serve.grpc.call import Answering, Call
from netkiln.serve.grpc.errors import GrpcError
from netkiln.serve.grpc.intake import Intake
from netkiln.serve.grpc.stream import Stream
from netkiln.serve.grpc.translation import parse, read_request, values_of, write_response
from netkiln.serve.messages import Response, ServeError, Status
from netkiln.serve.protocol import access, descriptions
from netkiln.serve.protocol.granting import Granting
from netkiln.serve.protocol.headers import take_headers
from netkiln.serve.protocol.parameters import as_flag, load_arguments, no_cuda_memory
from netkiln.serve.protocol.tensors import brief
from netkiln.serve.settings import Settings

Fields: TypeAlias = dict[str, Any]
_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_PREFIX = f"/{_SERVICE.full_name}/"
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
PROBES = (_PREFIX + "ServerLive", _PREFIX + "ServerReady", _HEALTH_CHECK)
# The standard health service's two answers, whole: field 1 is SERVING or NOT_SERVING.
_HEALTH = {True: b"\x08\x01", False: b"\x08\x02"}
_LOG_CHOICES = {bool: "bool_param", int: "uint32_param", str: "string_param"}


class Service:
    def __init__(self, core: Core, settings: Settings) -> None:
        self._core, self._settings = core, settings
        self._streams: set[Stream] = set()
        self._reads_headers = bool(core.options.grpc_forwarded or core.tracing.is_exporting)
        self._handlers = self._make_handlers()

    def handle(self, method: str, call: Call) -> None:
        """Raises `ServeError` if the call is refused before its message is read."""
        if self._settings.token is not None and method not in PROBES:  # which seldom have a token
            given = dict(call.metadata).get("authorization", "")
            if not access.is_authorised(given.encode(errors="replace"), self._settings.token):
                raise GrpcError(grpc.StatusCode.UNAUTHENTICATED, access.REFUSAL)
        if method not in self._handlers:
            raise ServeError(f"this server has no method {brief(method)}", Status.UNSUPPORTED)
        self._handlers[method](call)

    def _make_handlers(self) -> dict[str, Callable[[Call], None]]:
        core = self._core
        methods: dict[str, Callable[[Any], Fields | Awaitable[Fields]]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: _readiness(core.probe()),
            "ModelReady": lambda asked: _readiness(core.catalog.probe_model(asked.name, asked.version)),
            "ServerMetadata": lambda _: descriptions.server_metadata(core.regions.is_allowed),
            "ModelMetadata": lambda asked: descriptions.model_metadata(core.catalog, asked.name, asked.version),
            "ModelConfig": lambda asked: {"config": core.catalog.find(asked.name, asked.version).config},
            "ModelStatistics": lambda asked: descriptions.model_statistics(core.catalog, asked.name, asked.version),
            "RepositoryIndex": lambda asked: {"models": core.catalog.index(asked.ready)},
            "RepositoryModelLoad": self._load,
            "RepositoryModelUnload": self._unload,
            "LogSettings": self._log_settings,
            "TraceSetting": self._trace_setting,
            "SystemSharedMemoryStatus": self._regions,
            "SystemSharedMemoryRegister": self._register,
            "SystemSharedMemoryUnregister": self._unregister,
            # Clients tidy up CUDA's shared memory even when they use none.
            "CudaSharedMemoryStatus": lambda _: {},
            "CudaSharedMemoryUnregister": lambda _: {},
            "CudaSharedMemoryRegister": no_cuda_memory,
        }
        tasks: dict[str, Answering] = {_PREFIX + name: _unary(name, method) for name, method in methods.items()}
        tasks |= {_PREFIX + "ModelStreamInfer": self._stream, _HEALTH_CHECK: self._check_health}
        return {
            **{path: partial(Call.answer_with, answering=task) for path, task in tasks.items()},
            _PREFIX + "ModelInfer": Intake(self._infer).add,
        }

    def end_streams(self) -> None:
        """Each sends what it still owes first."""
        for stream in self._streams:
            stream.stop_reading()

    def _infer(self, call: Call, data: bytes | None) -> None:
        def respond(response: Response) -> None:
            if response.error:
                call.fail(response.error)
                return
            try:
                if granting:
                    response.outputs = granting.finish(response.outputs)
                message = service_pb2.ModelInferResponse()
                write_response(request, response, wishes, message)
                call.finish(message.SerializeToString())
            except Exception as error:
                call.fail(error)

        try:
            request, wishes = read_request(parse(service_pb2.ModelInferRequest, data))
            granting = Granting.if_needed(self._core, request, wishes)
            if self._reads_headers:
                take_headers(self._core, request, call.metadata, self._core.options.grpc_forwarded)
            call.on_cancel = request.cancel
            self._core.submit(request, respond, is_stream=False)
        except Exception as error:
            call.fail(error)

    async def _stream(self, call: Call) -> None:
        stream = Stream(self._core, call)
        self._streams.add(stream)
        try:
            await stream.run()
        finally:
            self._streams.discard(stream)

    async def _check_health(self, call: Call) -> bytes | None:
        await call.read()
        return _HEALTH[await self._core.probe()]

    async def _load(self, asked: Any) -> Fields:
        await self._core.control.load(asked.model_name, *load_arguments(values_of(asked.parameters)))
        return {}

    async def _unload(self, asked: Any) -> Fields:
        dependents = values_of(asked.parameters).get("unload_dependents", False)
        await self._core.control.unload(asked.model_name, as_flag("unload_dependents", dependents))
        return {}

    def _log_settings(self, asked: Any) -> Fields:
        changes = {name: value for name, value in values_of(asked.settings).items() if value is not None}
        settings = self._core.log_settings.update(changes)
        return {"settings": {name: {_LOG_CHOICES[type(value)]: value} for name, value in settings.items()}}

    def _trace_setting(self, asked: Any) -> Fields:
        if asked.model_name:
            self._core.catalog.find(asked.model_name)
        changes = {name: list(each.value) for name, each in asked.settings.items()}
        settings = self._core.tracing.update(asked.model_name, changes).items()
        return {"settings": {name: {"value": each if isinstance(each, list) else [each]} for name, each in settings}}

    def _regions(self, asked: Any) -> Fields:
        return {"regions": {each["name"]: each for each in self._core.regions.status(asked.name)}}

    def _register(self, asked: Any) -> Fields:
        self._core.regions.register(asked.name, asked.key, asked.offset, asked.byte_size)
        return {}

    def _unregister(self, asked: Any) -> Fields:
        self._core.regions.unregister(asked.name)
        return {}


def _unary(name: str, method: Callable[[Any], Fields | Awaitable[Fields]]) -> Answering:
    described = _SERVICE.methods_by_name[name]
    request_type = getattr(service_pb2, described.input_type.name)
    response_type = getattr(service_pb2, described.output_type.name)

    async def answer(call: Call) -> bytes:
        fields = method(parse(request_type, await call.read()))
        data: bytes = response_type(**(fields if isinstance(fields, dict) else await fields)).SerializeToString()
        return data

    return answer


async def _readiness(probing: Awaitable[bool]) -> Fields:
    return {"ready": await probing}
