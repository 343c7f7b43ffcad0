"""What the server and a model's process must see of each other at once, even if the other is busy or dead."""

import mmap
import os

from netkiln.base import system

MAX_OPEN_REQUESTS = 1 << 20  # only the pages that are touched take memory
MAX_DIRECT_BATCH_SIZE = 1023

# Places in `Flags.numbers`. Each has one writer: the server for the first two, the process for the rest.
IS_RETIRED, LOG_LEVELS, BATCHES_STARTED, DIRECT_STARTED, DIRECT_FINISHED, LAST_DIRECT_MS = range(6)
_TALLIES = 8
_NUMBER_BYTES = 8 * (_TALLIES + 4 * (MAX_DIRECT_BATCH_SIZE + 1))
_SIZE = _NUMBER_BYTES + MAX_OPEN_REQUESTS


def tally_place(batch_size: int, has_failed: bool) -> int:
    """Where direct calls of this kind are counted. Their nanoseconds come next."""
    return _TALLIES + 4 * batch_size + 2 * has_failed


def create_file() -> int:
    descriptor = system.nameless_file("netkiln-flags")
    os.ftruncate(descriptor, _SIZE)
    return descriptor


class Flags:
    def __init__(self, descriptor: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, _SIZE))
        self.numbers = memory[:_NUMBER_BYTES].cast("q")
        self.cancelled = memory[_NUMBER_BYTES:]  # by the request's key
