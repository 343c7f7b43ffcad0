"""The models' statistics for Prometheus, under Triton's names."""

import itertools
from collections.abc import Callable, Iterator

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from netkiln.serve.core import Core
from netkiln.serve.http.calls import Call, Handler, Reply
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.statistics import FIRST_TOKEN_BOUNDS, GenerationFigures, Statistics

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
_CACHE_FIGURES: list[tuple[str, str, Callable[[Statistics], int]]] = [
    ("num_hits", "Requests that the response cache answered", lambda of: of.cache_hit.count),
    ("num_misses", "Requests that the response cache lacked", lambda of: of.cache_miss.count),
    ("hit_duration", "Microseconds spent on hits, summed", lambda of: of.cache_hit.ns // 1000),
    ("miss_duration", "Microseconds spent on looking for misses and storing them", lambda of: of.cache_miss.ns // 1000),
]
# Each with its name in `GenerationFigures`. A counter's name ends in _total.
_GENERATION_FIGURES = [
    ("generated_tokens_total", "Tokens of replies", "generated_tokens"),
    ("prompt_tokens_total", "Tokens of prompts", "prompt_tokens"),
    ("cached_prompt_tokens_total", "Tokens of prompts that a cached prefix held", "cached_tokens"),
    ("preemptions_total", "Times that a reply gave up its KV cache for want of room", "preemptions"),
    ("tokens_per_second", "Tokens of all replies, over the last few seconds", "tokens_per_second"),
    ("generations_running", "Replies that are being made", "running"),
    ("generations_waiting", "Replies that wait for room, or for their clients to read", "waiting"),
    ("kv_cache_running_bytes", "The KV cache of the running replies", "running_bytes"),
    ("kv_cache_idle_bytes", "The KV cache that is kept for its prefixes", "idle_bytes"),
    ("kv_cache_limit_bytes", "The limit on both together", "cache_limit"),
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
        for name, meaning, read in _CACHE_FIGURES if self._core.response_cache else ():
            metric = Metric(f"nv_cache_{name}_per_model", meaning, "unknown")
            for labels, figures in models:
                metric.add_sample(metric.name, labels, read(figures))
            yield metric
        if generators := [(list(labels.values()), each.generation) for labels, each in models if each.generation]:
            yield from _generation_metrics(generators)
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


def _generation_metrics(models: list[tuple[list[str], GenerationFigures]]) -> Iterator[Metric]:
    names = ["model", "version"]
    for name, meaning, attribute in _GENERATION_FIGURES:
        family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        metric = family(f"netkiln_{name}", meaning, labels=names)
        for labels, figures in models:
            metric.add_metric(labels, getattr(figures, attribute))
        yield metric
    waits = HistogramMetricFamily("netkiln_time_to_first_token_seconds", "From a request's arrival", labels=names)
    bounds = [*map(str, FIRST_TOKEN_BOUNDS), "+Inf"]
    for labels, figures in models:
        buckets = zip(bounds, itertools.accumulate(figures.first_token_counts), strict=True)
        waits.add_metric(labels, list(buckets), figures.first_token_seconds)
    yield waits
