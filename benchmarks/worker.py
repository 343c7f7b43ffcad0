"""An engine in a process of its own, which runs its model when asked and uses no CPU in between."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.engines import Arrays, Load

_WARM_UP_SECONDS = 0.2
_MIN_RUNS = 2

# Set in the worker's process only.
_run_once: Callable[[], Arrays]


@contextmanager
def start(load: Load, path: Path, threads: int, inputs: Arrays) -> Iterator[tuple[Arrays, Callable[[float], float]]]:
    """Yields the model's outputs, and a function that runs it for some seconds and returns the median latency."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        outputs = process.submit(_load, load, path, threads, inputs).result()
        yield outputs, lambda seconds: process.submit(_median_latency, seconds).result()


def _load(load: Load, path: Path, threads: int, inputs: Arrays) -> Arrays:
    global _run_once
    _run_once = partial(load(path, threads), inputs)
    outputs = _run_once()
    _wait_until_idle()
    return outputs


def _median_latency(seconds: float) -> float:
    _latencies(_WARM_UP_SECONDS, min_runs=1)  # the other engines have emptied the caches
    latencies = _latencies(seconds, _MIN_RUNS)
    _wait_until_idle()
    return statistics.median(latencies)


def _latencies(seconds: float, min_runs: int) -> list[float]:
    latencies: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(latencies) < min_runs or time.perf_counter() < deadline:
        began = time.perf_counter()
        _run_once()
        latencies.append(time.perf_counter() - began)
    return latencies


def _wait_until_idle() -> None:
    """Thread pools spin for a while after a run, which would slow the next engine."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.001:
            return
    raise RuntimeError("the engine still uses the CPU 10 s after its last run")
