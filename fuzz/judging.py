"""What counts as a fault: any exception but `nk.Error`, a warning, or time or memory out of proportion."""

import time
import tracemalloc
import warnings
from contextlib import suppress
from types import ModuleType

from netkiln.base.errors import Error

MOST_SECONDS = 2  # of CPU time
BYTES_PER_BYTE = 200  # Python's objects are large: two bytes of JSON can make a list


def judge(target: ModuleType, data: bytes) -> None:
    """Raises if `data` shows a fault."""
    for _ in range(2):  # the first try may pay for an import or a cache
        seconds, peak = _cost(target, data)
        if seconds <= MOST_SECONDS and peak <= target.SPARE_BYTES + BYTES_PER_BYTE * len(data):
            return
    raise AssertionError(f"{len(data):,} bytes of input took {seconds:.1f} s and {peak:,} bytes of memory")


def _cost(target: ModuleType, data: bytes) -> tuple[float, int]:
    start, was_tracing = time.thread_time(), tracemalloc.is_tracing()
    tracemalloc.start()
    tracemalloc.reset_peak()
    held = tracemalloc.get_traced_memory()[0]
    try:
        with warnings.catch_warnings(action="error"), suppress(Error):
            target.parse(data)
        return time.thread_time() - start, tracemalloc.get_traced_memory()[1] - held
    finally:
        if not was_tracing:
            tracemalloc.stop()
