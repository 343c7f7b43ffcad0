"""Stopping a run from another thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from netkiln.base.errors import CancelledError
from netkiln.runtime.context import WAS_CANCELLED, Context


class Cancellation:
    """After `cancel`, each run that is given this raises `CancelledError`, unless it is as good as done."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: list[Context] = []
        self.is_cancelled = False

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True
            for context in self._running:
                context.set_cancelled(True)

    @contextmanager
    def watching(self, context: Context) -> Iterator[None]:
        with self._lock:
            if self.is_cancelled:
                raise CancelledError(WAS_CANCELLED)
            self._running.append(context)
        try:
            yield
        finally:
            with self._lock:
                self._running.remove(context)
