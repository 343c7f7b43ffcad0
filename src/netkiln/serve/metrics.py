"""The models' statistics for Prometheus, under Triton's names."""

from collections.abc import Callable, Iterator

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from netkiln.serve.core import Core
from netkiln.serve.http.calls import Call, Handler, Reply
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.statistics import Statistics

_FAILURE_REASONS = ["REJECTED", "CANCELED", "BACKEND", "OTHER"]
_FIGURES: list[tuple[str, str, Callable[[Statistics], int]]] = [
    ("request_success", "Requests that succeeded", lambda of: of.success.count),
    ("count", "Inferences, of which a request counts its batch size", lambda of: of.inference_count),
    ("exec_count", "Batches that the model has run", lambda of: of.execution_count),
    ("request_duration_us", "Microseconds from arrival to response, summed", lambda of: of.success.ns // 1000),
    ("queue_duration_us", "Microseconds in the queue, summed", lambda of: of.queue.ns // 1000),
    ("compute_input_duration_us", "Always 0, as no input is copied to a device", lambda of: 0),
    ("compute_infer_duration_us", "Microseconds of computing, summed", lambda of: of.compute.ns // 1000),
    ("compute_output_duration_us", "Always 0, as no output is copied from a device", lambda of: 0),
    ("pending_request_count", "Requests in the queue now", lambda of: of.pending),
]


class Metrics(Collector):
    """Reads the statistics when it is scraped, so a request pays nothing for it."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def collect(self) -> Iterator[Metric]:
        models = [
            ({"model": model.name, "version": str(model.version)}, model.statistics.current())
            for model in self._core.catalog.models()
        ]
        # The library would rename a counter to end in _total, so those are declared without a type.
        for name, meaning, read in _FIGURES:
            metric = Metric(f"nv_inference_{name}", meaning, "gauge" if name.startswith("pending") else "unknown")
            for labels, figures in models:
                metric.add_sample(metric.name, labels, read(figures))
            yield metric
        failures = Metric("nv_inference_request_failure", "Requests that failed", "unknown")
        for labels, figures in models:
            for reason in _FAILURE_REASONS:
                failures.add_sample(failures.name, {**labels, "reason": reason}, figures.failures[reason])
        yield failures
        for family in self._core.custom_metrics.families.values():
            metric = Metric(family.name, family.description, "unknown" if family.kind == "counter" else family.kind)
            for sample in family.samples():
                metric.add_sample(*sample)
            yield metric

    def route(self, method: str, path: str) -> Handler:
        if (method, path.rstrip("/")) != ("GET", "/metrics"):
            raise ServeError("this port has only GET /metrics", Status.NOT_FOUND)
        return self._scrape

    async def _scrape(self, call: Call) -> Reply:
        text = generate_latest(self._registry).replace(b" untyped\n", b" counter\n")
        return Reply(text, [(b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode())])
