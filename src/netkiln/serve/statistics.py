"""What a model version has done, in the terms of Triton's statistics and metrics."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Duration:
    count: int = 0
    ns: int = 0

    def add(self, ns: int, count: int = 1) -> None:
        self.count += count
        self.ns += ns


@dataclass(slots=True)
class Statistics:
    last_inference_ms: int = 0  # since 1970
    inference_count: int = 0  # a request of batch size n counts n
    execution_count: int = 0
    pending: int = 0  # requests in the queue
    success: Duration = field(default_factory=Duration)
    fail: Duration = field(default_factory=Duration)
    queue: Duration = field(default_factory=Duration)
    compute: Duration = field(default_factory=Duration)
    failures: Counter[str] = field(default_factory=Counter)  # by Triton's reasons: REJECTED, CANCELED, BACKEND, OTHER
    batches: dict[int, Duration] = field(default_factory=lambda: defaultdict(Duration))  # by batch size
    # Back ends that serve some requests out of the core's sight add those here, when the figures are read.
    collectors: list[Callable[["Statistics"], None]] = field(default_factory=list)

    def current(self) -> "Statistics":
        for collect in self.collectors:
            collect(self)
        return self

    def add_failure(self, reason: str, ns: int, count: int = 1) -> None:
        self.fail.add(ns, count)
        self.failures[reason] += count

    def add_execution(self, batch_size: int, ns: int, count: int = 1) -> None:
        self.execution_count += count
        self.batches[batch_size].add(ns, count)
