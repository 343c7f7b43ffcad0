"""The service's methods, and what each does with the core."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from tritonclient.grpc import service_pb2

from netkiln.base.errors import Error
from netkiln.serve.core import Core
from netkiln.serve.grpc.stream import Stream
from netkiln.serve.grpc.translation import parse, read_request, status_of, values_of, write_response
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.protocol import access, descriptions
from netkiln.serve.protocol.classification import Classifier
from netkiln.serve.protocol.parameters import NO_SHARED_MEMORY, as_flag, load_arguments
from netkiln.serve.settings import Settings

Fields: TypeAlias = dict[str, Any]
_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_OPEN_METHODS = ("ServerLive", "ServerReady")  # probes seldom have a token
# The standard health service's two answers, whole: field 1 is SERVING or NOT_SERVING.
_HEALTH = {True: b"\x08\x01", False: b"\x08\x02"}


class Service:
    """Its handlers take and give bytes, so that a malformed message is the client's error and not a fault."""

    def __init__(self, core: Core, settings: Settings) -> None:
        self._core, self._settings = core, settings
        self._streams: set[Stream] = set()

    def handlers(self) -> list[Any]:
        core = self._core
        methods: dict[str, Callable[[Any], Fields | Awaitable[Fields]]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": core.is_ready},
            "ModelReady": lambda asked: {"ready": core.catalog.is_model_ready(asked.name, asked.version)},
            "ServerMetadata": lambda _: descriptions.server_metadata(),
            "ModelMetadata": lambda asked: descriptions.model_metadata(core, asked.name, asked.version),
            "ModelConfig": lambda asked: {"config": core.catalog.find(asked.name, asked.version).config},
            "ModelStatistics": lambda asked: descriptions.model_statistics(core, asked.name, asked.version),
            "RepositoryIndex": lambda asked: {"models": core.catalog.index(asked.ready)},
            "RepositoryModelLoad": self._load,
            "RepositoryModelUnload": self._unload,
        }
        for kind in ("System", "Cuda"):  # clients tidy up shared memory even when they use none
            methods[f"{kind}SharedMemoryStatus"] = methods[f"{kind}SharedMemoryUnregister"] = lambda _: {}
            methods[f"{kind}SharedMemoryRegister"] = _no_shared_memory
        handlers = {name: self._unary(name, method) for name, method in methods.items()}
        handlers["ModelInfer"] = grpc.unary_unary_rpc_method_handler(self._infer)
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        health = {"Check": grpc.unary_unary_rpc_method_handler(self._check_health)}
        return [
            grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers),
            grpc.method_handlers_generic_handler("grpc.health.v1.Health", health),
        ]

    def end_streams(self) -> None:
        """Each sends what it still owes first."""
        for stream in self._streams:
            stream.stop_reading()

    def _unary(self, name: str, method: Callable[[Any], Fields | Awaitable[Fields]]) -> Any:
        described = _SERVICE.methods_by_name[name]
        request_type = getattr(service_pb2, described.input_type.name)
        response_type = getattr(service_pb2, described.output_type.name)

        async def handle(data: bytes, context: Any) -> Any:
            if name not in _OPEN_METHODS:
                await self._authorise(context)
            try:
                fields = method(parse(request_type, data))
                if not isinstance(fields, dict):
                    fields = await fields
            except Error as error:
                return await context.abort(*status_of(error))
            return response_type(**fields).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _authorise(self, context: Any) -> None:
        if self._settings.token is not None:
            given = dict(context.invocation_metadata() or ()).get("authorization", "")
            if not access.is_authorised(given.encode(errors="replace"), self._settings.token):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, access.REFUSAL)

    async def _infer(self, data: bytes, context: Any) -> Any:
        await self._authorise(context)
        try:
            request, classes = read_request(parse(service_pb2.ModelInferRequest, data))
            classify = Classifier(self._core, request, classes) if classes else None
            response = await self._core.infer(request)
            if classify:
                response.outputs = classify(response.outputs)
            message = service_pb2.ModelInferResponse()
            write_response(request, response, message)
        except Error as error:
            return await context.abort(*status_of(error))
        return message.SerializeToString()

    async def _stream(self, _: object, context: Any) -> None:
        await self._authorise(context)
        stream = Stream(self._core, context, self._settings.max_held_bytes)
        self._streams.add(stream)
        try:
            await stream.run()
        finally:
            self._streams.discard(stream)

    async def _check_health(self, data: bytes, context: Any) -> bytes:
        return _HEALTH[self._core.is_ready]

    async def _load(self, asked: Any) -> Fields:
        await self._core.control.load(asked.model_name, *load_arguments(values_of(asked.parameters)))
        return {}

    async def _unload(self, asked: Any) -> Fields:
        dependents = values_of(asked.parameters).get("unload_dependents", False)
        await self._core.control.unload(asked.model_name, as_flag("unload_dependents", dependents))
        return {}


def _no_shared_memory(asked: Any) -> Fields:
    raise ServeError(NO_SHARED_MEMORY, Status.UNSUPPORTED)
