"""Work on several cores that also starts once the main thread has ended, which a `ThreadPoolExecutor` refuses."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TypeVar

from netkiln.base import system

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@contextmanager
def in_parallel(
    function: Callable[[_Item], _Result], items: Sequence[_Item], most_threads: int
) -> Iterator[list[Future[_Result]]]:
    """Starts on the items in order. Those that have not started when the block ends are dropped."""
    futures = [Future[_Result]() for _ in items]
    waiting = deque(zip(items, futures, strict=True))

    def work() -> None:
        with suppress(IndexError):
            while True:
                item, future = waiting.popleft()
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

    try:
        try:
            for _ in range(min(system.default_threads(), most_threads, len(items))):
                threading.Thread(target=work, name="netkiln-compile", daemon=False).start()
        except RuntimeError:  # the process may have no more threads
            work()
        yield futures
    finally:
        waiting.clear()
