"""Metrics of a model's own, which the server publishes beside its own."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

from netkiln.serve.custom_metrics import Series
from netkiln.serve.python import caller, wire
from netkiln.serve.python.api.arguments import as_str
from netkiln.serve.python.api.control import ask
from netkiln.serve.python.api.errors import TritonModelException


def _checked_name(name: str | bytes) -> str:
    name = as_str(name)
    if not re.fullmatch(r"[a-zA-Z_:][a-zA-Z0-9_:]*", name):
        raise TritonModelException(f"Prometheus takes letters, digits and underscores in a name, not {name!r}")
    return name


class Metric:
    def __init__(self, family: MetricFamily, labels: Mapping[str, object], bounds: tuple[float, ...]) -> None:
        self._kind = family.kind
        pairs = tuple(sorted((_checked_name(name), as_str(value)) for name, value in labels.items()))
        self._identity = family.name, family.description, family.kind, pairs, bounds
        self._local = Series(bounds)  # stands in for the server's in a unit test
        self._read()  # publishes it, or finds that the name is taken

    def increment(self, value: float) -> None:
        if value < 0 and self._kind == MetricFamily.COUNTER:
            raise TritonModelException("a counter cannot go down")
        self._update("increment", value, MetricFamily.COUNTER, MetricFamily.GAUGE)

    def set(self, value: float) -> None:
        self._update("set", value, MetricFamily.GAUGE)

    def observe(self, value: float) -> None:
        self._update("observe", value, MetricFamily.HISTOGRAM)

    def value(self) -> float:
        if self._kind == MetricFamily.HISTOGRAM:
            raise TritonModelException("a histogram has no single value")
        return self._read()

    def _read(self) -> float:
        return float(ask(wire.READ_METRIC, *self._identity)["value"]) if caller.current else self._local.value

    def _update(self, action: str, amount: float, *kinds: str) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind} has no `{action}`")
        if caller.current:
            caller.current.tell(wire.UPDATE_METRIC, (self._identity, action, float(amount)))
        else:
            self._local.update(action, float(amount))


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str | bytes, description: str | bytes, kind: str) -> None:
        if kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TritonModelException(f"a metric is a MetricFamily.COUNTER, GAUGE or HISTOGRAM, not {kind!r}")
        self.name, self.description, self.kind = _checked_name(name), as_str(description), kind

    def Metric(self, labels: Mapping[str, object] | None = None, buckets: Sequence[float] | None = None) -> Metric:
        if (buckets is not None) != (self.kind == self.HISTOGRAM):
            raise TritonModelException("a histogram needs buckets, and no other metric takes them")
        bounds = () if buckets is None else tuple(sorted({*map(float, buckets), math.inf}))
        return Metric(self, labels or {}, bounds)
