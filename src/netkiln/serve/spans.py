"""A traced request's spans, with Triton's names, sent to an OpenTelemetry collector over OTLP/HTTP."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from netkiln.base.errors import InputError
from netkiln.serve.messages import Request, Response, ServeError

_PROPAGATOR = TraceContextTextMapPropagator()
_BATCHING = {
    "bsp_max_queue_size": "max_queue_size",
    "bsp_schedule_delay": "schedule_delay_millis",
    "bsp_max_export_batch_size": "max_export_batch_size",
}
_EXPORT_SECONDS = 2  # a collector that is down must not hold up a stop


class Spans:
    def __init__(self, settings: Sequence[tuple[str, str]]) -> None:
        attributes = dict(value.partition("=")[::2] for name, value in settings if name == "resource")
        if "OTEL_SERVICE_NAME" not in os.environ and "service.name" not in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        ):
            attributes.setdefault("service.name", "netkiln")
        url = dict(settings).get("url")
        exporter = OTLPSpanExporter(f"http://{url}" if url and "://" not in url else url, timeout=_EXPORT_SECONDS)
        try:
            batching: dict[str, Any] = {_BATCHING[name]: int(value) for name, value in settings if name in _BATCHING}
            if "max_queue_size" in batching:
                batching.setdefault("max_export_batch_size", min(batching["max_queue_size"], 512))
            processor = BatchSpanProcessor(exporter, **batching)
        except ValueError as error:
            raise InputError(f"a bsp_ setting of --trace-config is not valid: {error}") from None
        self._provider = TracerProvider(ALWAYS_ON, Resource.create(attributes), shutdown_on_exit=False)
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("netkiln")

    def close(self) -> None:
        """Sends what is left."""
        self._provider.shutdown()

    @contextmanager
    def following(self, request: Request, respond: Callable[[Response], None]) -> Iterator[Callable[[Response], None]]:
        """To submit it within. The spans end with the final response, and `request.trace` is the model's meanwhile."""
        parent, root = _PROPAGATOR.extract({"traceparent": request.trace}), None
        if not request.callers:
            root = self._tracer.start_span("InferRequest", parent, trace.SpanKind.SERVER)
            parent = trace.set_span_in_context(root)
        model = self._tracer.start_span(request.model, parent)
        model.add_event("REQUEST_START")
        model.add_event("QUEUE_START")
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, trace.set_span_in_context(model))
        request.trace = carrier["traceparent"]

        def answer(response: Response) -> None:
            if response.final:
                self._end(request, response.error, model, root)
            respond(response)

        try:
            yield answer
        except ServeError as error:
            self._end(request, error, model, root)
            raise

    def _end(self, request: Request, error: ServeError | None, model: trace.Span, root: trace.Span | None) -> None:
        self._add_compute(request, trace.set_span_in_context(model))
        model.set_attribute("triton.model_name", request.model)
        if request.version.isdecimal():
            model.set_attribute("triton.model_version", int(request.version))
        if request.id:
            model.set_attribute("triton.request_id", request.id)
        model.add_event("REQUEST_END")
        for span in filter(None, (model, root)):
            if error:
                span.set_status(trace.StatusCode.ERROR, error.message)
            span.end()

    def _add_compute(self, request: Request, parent: Any) -> None:
        if request.started_ns:
            began = time.time_ns() - (time.monotonic_ns() - request.started_ns)
            span = self._tracer.start_span("compute", parent, start_time=began)
            span.add_event("COMPUTE_START", timestamp=began)
            span.add_event("COMPUTE_END")
            span.end()
