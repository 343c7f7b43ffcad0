"""The server without its transports, and the way of a request to its model."""

import asyncio
from collections.abc import Callable

from netkiln.base import system
from netkiln.serve.catalog import Catalog
from netkiln.serve.control import Control
from netkiln.serve.custom_metrics import CustomMetrics
from netkiln.serve.logs import LogSettings
from netkiln.serve.messages import Request, Response, ServeError, Status
from netkiln.serve.options import Options
from netkiln.serve.response_cache import ResponseCache
from netkiln.serve.served import ServedModel, probe
from netkiln.serve.shared_memory import Regions
from netkiln.serve.tracing import Tracing
from netkiln.serve.waits import Waits


class Core:
    """Its methods are for the event loop's thread."""

    def __init__(self, options: Options, log_settings: LogSettings | None = None) -> None:
        self.options, self.log_settings = options, log_settings or LogSettings()
        self.regions, self.tracing = Regions(options.allows_shared_memory), Tracing(options.trace_config)
        self.response_cache = ResponseCache(options.response_cache_bytes) if options.response_cache_bytes else None
        self.custom_metrics = CustomMetrics()
        self.catalog = Catalog(options.repositories, options.exit_timeout_seconds)
        self.control = Control(self, options)
        self._waits = Waits()
        self._bytes_free = self._byte_budget = min(2**31, system.memory_bytes() // 4)
        self._has_started = False

    async def start(self) -> None:
        await self.control.start()
        self._has_started = True

    async def stop(self) -> None:
        self.control.stop_polling()
        await self.catalog.close(self.options.exit_timeout_seconds)
        if self.tracing.spans:
            await asyncio.to_thread(self.tracing.spans.close)

    @property
    def is_ready(self) -> bool:
        is_whole = not self.catalog.failed_at_start and all(model.is_ready for model in self.catalog.models())
        return self._has_started and not self.catalog.is_closing and (is_whole or not self.options.strict_readiness)

    async def probe(self) -> bool:
        """`is_ready`, and with strict readiness the models' own word too."""
        return self.is_ready and (not self.options.strict_readiness or await probe(self.catalog.models()))

    @property
    def failures(self) -> dict[str, str]:
        """The models that failed to load at the start and have not loaded since, with the reasons."""
        return {name: self.catalog.reasons[name] for name in sorted(self.catalog.failed_at_start)}

    def submit(self, request: Request, respond: Callable[[Response], None], is_stream: bool = True) -> None:
        """Raises `ServeError` if the request is refused. Otherwise `respond` is called until a response is final."""
        if self.catalog.is_closing and not request.callers:
            raise ServeError("the server is stopping", Status.UNAVAILABLE)
        model = self.route(request)
        if model.is_decoupled and not is_stream:
            problem = f"model '{request.model}' is decoupled, so it needs a gRPC stream or generate_stream"
            raise ServeError(problem, Status.UNSUPPORTED)
        request.is_stream = is_stream
        if (spans := self.tracing.spans) is None:
            self._submit(model, request, respond)
        elif request.trace if request.callers else self.tracing.samples(request):
            with spans.following(request, respond) as answer:
                self._submit(model, request, answer)
        else:
            request.trace = ""
            self._submit(model, request, respond)

    def _submit(self, model: ServedModel, request: Request, respond: Callable[[Response], None]) -> None:
        if request.callers:  # it serves a request that was accepted, so no stop or budget of bytes refuses it
            self._waits.submit(model, request, respond)
            return
        nbytes = 0
        for array in request.inputs.values():
            nbytes += array.nbytes + sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes
        if nbytes > self._bytes_free < self._byte_budget:
            raise ServeError("the server has too much data waiting; try again shortly", Status.UNAVAILABLE)

        def answer(response: Response) -> None:
            if response.final:
                self._bytes_free += nbytes
            respond(response)

        model.submit(request, answer)
        self._bytes_free -= nbytes

    def route(self, request: Request) -> ServedModel:
        if request.sequence_id and not request.sequence_start:
            # A sequence's state is in the instance that began it, so it ends there, even after a reload.
            is_loaded = request.model in self.catalog.serving
            for model in self.catalog.retiring:
                is_meant = model.name == request.model and request.version in ("", str(model.version))
                if is_meant and is_loaded and model.scheduler.has_sequence(request.sequence_id):
                    return model
        return self.catalog.find(request.model, request.version)
