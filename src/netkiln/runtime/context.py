"""The Python side of the calling convention, which `formats/abi.py` describes."""

from __future__ import annotations

import ctypes
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from netkiln.base.errors import CancelledError
from netkiln.formats.abi import CANCELLED, Buffer
from netkiln.formats.abi import Context as Word
from netkiln.runtime.callbacks import callbacks_for
from netkiln.runtime.loader import Code, Pool, address_of

Words: TypeAlias = "array[int]"

WORD = np.dtype(np.intp).char
WAS_CANCELLED = "the run was cancelled"

# Plain integers, which index faster than the members of an enumeration.
_STRIDE = len(Buffer)
_DATA, _CAPACITY, _SHAPE = map(int, Buffer)
_WEIGHTS, _BUFFERS, _THREADS = int(Word.WEIGHTS), int(Word.BUFFERS), int(Word.THREADS)
_FAILED, _TIMERS, _POLL = int(Word.FAILED), int(Word.TIMERS), int(Word.POLL)


def shape_words(shape: Iterable[int]) -> Words:
    """With a spare word, so that even a scalar's shape has an address."""
    return array(WORD, [*shape, 0])


def buffer_table(count: int, shapes: Sequence[Words], capacities: Sequence[int] = ()) -> Words:
    """`count` buffers without data. The first have `shapes`, which must outlive the table, and `capacities`."""
    table = array(WORD, [0] * (_STRIDE * count))
    for buffer, shape in enumerate(shapes):
        table[_STRIDE * buffer + _SHAPE] = shape.buffer_info()[0]
    for buffer, capacity in enumerate(capacities):
        table[_STRIDE * buffer + _CAPACITY] = capacity
    return table


def data_words(first: int, stop: int) -> slice:
    """Where a table holds the addresses of these buffers."""
    return slice(_STRIDE * first + _DATA, _STRIDE * stop, _STRIDE)


class Context:
    """Serves one call at a time. Its user fills in `table`, and says in `reserve` where memory comes from."""

    def __init__(self, pool: Pool) -> None:
        self.table = array(WORD)
        self.random = (ctypes.c_uint64 * 2)()
        self.interruption: BaseException | None = None
        self._details = (ctypes.c_int64 * 2)()
        self._callbacks = callbacks_for(self)  # kept alive, as the words hold only their addresses
        reserve, self._poll = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in self._callbacks)
        self._words = array(WORD, [0] * len(Word))
        self._words[Word.RESERVE] = reserve
        self._words[Word.POOL] = address_of(pool.memory)
        self._words[Word.PARALLEL] = pool.parallel
        self._words[Word.CLOCK] = pool.clock
        self._words[Word.DETAILS] = ctypes.addressof(self._details)
        self._words[Word.RANDOM] = ctypes.addressof(self.random)
        self.words_address = self._words.buffer_info()[0]

    def reserve(self, buffer: int, nbytes: int, keep: int) -> int:
        """Installs at least `nbytes` that start with the buffer's first `keep` bytes. Returns 0 on success."""
        raise NotImplementedError

    def install(self, buffer: int, address: int, capacity: int = 0) -> None:
        self.table[_STRIDE * buffer + _DATA] = address
        self.table[_STRIDE * buffer + _CAPACITY] = capacity

    def set_shape(self, buffer: int, shape: Words | None) -> None:
        """None leaves out an optional input."""
        self.table[_STRIDE * buffer + _SHAPE] = 0 if shape is None else shape.buffer_info()[0]

    def address(self, buffer: int) -> int:
        return self.table[_STRIDE * buffer + _DATA]

    def set_timers(self, address: int) -> None:
        self._words[_TIMERS] = address

    def set_cancelled(self, is_cancelled: bool) -> None:
        """Another thread may cancel a call that is under way."""
        self._words[_FAILED] = CANCELLED if is_cancelled else 0

    def call(self, code: Code, threads: int, polls: bool) -> int:
        """Returns 0, or else there is a `failure`. If it `polls`, Ctrl-C can end it between kernels."""
        words = self._words
        words[_WEIGHTS] = code.weights_address
        words[_BUFFERS] = self.table.buffer_info()[0]
        words[_THREADS] = threads
        # Only the main thread handles signals, so the others need not wait for the GIL.
        words[_POLL] = self._poll if polls and threading.get_ident() == threading.main_thread().ident else 0
        return code.entry(self.words_address)

    def failure(self, explain: Callable[[int, Sequence[int]], Exception]) -> BaseException:
        """Why the call failed. `explain` takes a failed check's number, from 1, and the numbers for its message."""
        interruption, self.interruption = self.interruption, None
        check, self._words[_FAILED] = self._words[_FAILED], 0
        if interruption:
            return interruption
        return CancelledError(WAS_CANCELLED) if check == CANCELLED else explain(check, list(self._details))
