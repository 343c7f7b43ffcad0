"""What a model version has done, in the terms of Triton's statistics and metrics."""

import bisect
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

FIRST_TOKEN_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)  # seconds
RATE_SECONDS = 5.0  # over which tokens a second are measured


@dataclass(slots=True)
class Duration:
    count: int = 0
    ns: int = 0

    def add(self, ns: int, count: int = 1) -> None:
        self.count += count
        self.ns += ns


@dataclass(slots=True)
class GenerationFigures:
    """A language model's. Its own thread writes them."""

    cache_limit: int
    running_bytes: int = 0
    idle_bytes: int = 0  # of cached prefixes
    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_token_seconds: float = 0.0
    first_token_counts: list[int] = field(default_factory=lambda: [0] * (len(FIRST_TOKEN_BOUNDS) + 1))
    _steps: deque[tuple[float, int]] = field(default_factory=deque)  # the latest: when, and how many tokens

    def add_prompt(self, tokens: int, cached: int, seconds: float) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached
        self.first_token_seconds += seconds
        self.first_token_counts[bisect.bisect_left(FIRST_TOKEN_BOUNDS, seconds)] += 1

    def add_tokens(self, count: int) -> None:
        self.generated_tokens += count
        self._steps.append((now := time.monotonic(), count))
        while self._steps[0][0] < now - RATE_SECONDS:
            self._steps.popleft()

    @property
    def tokens_per_second(self) -> float:
        since = time.monotonic() - RATE_SECONDS
        return sum(count for when, count in self._steps.copy() if when >= since) / RATE_SECONDS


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
    cache_hit: Duration = field(default_factory=Duration)
    cache_miss: Duration = field(default_factory=Duration)
    generation: GenerationFigures | None = None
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
