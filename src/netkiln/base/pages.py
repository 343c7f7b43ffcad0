"""Memory that comes straight from the system, and goes straight back."""

import gc
import math
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from netkiln.base import system
from netkiln.base.dtypes import Array, DType

LEAST_SPILLED = 64 * 2**20  # bytes of a model's weights. With fewer, a few copies in memory do no harm

_ALIGNMENT = 64
_PIECE = 8 * 2**20
_HUGE_PAGE = 2 * 1024 * 1024
_RARE_THRESHOLD = 200_000  # new objects

_mapped: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def fresh_pages(nbytes: int) -> Array:
    """Zeroed, page-aligned bytes that a forked child does not share. Large ones ask for huge pages."""
    return np.frombuffer(map_pages(nbytes), np.uint8, nbytes)


def mark_mapped(array: Array) -> Array:
    """Says that the array, and so each view of it, is the contents of a file."""
    owner = _owner(array)
    _mapped[id(owner)] = owner
    return array


def is_mapped(array: Array) -> bool:
    return id(_owner(array)) in _mapped


def spill(pieces: Iterable[bytes | memoryview]) -> Array | None:
    """Their bytes, mapped from a nameless file, or None if there is no room for one.

    A mapping of the user's own file would end the process with SIGBUS if `cp` truncated it.
    """
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(pieces)
            file.flush()
            if not file.tell():
                return None
            return mark_mapped(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))
    except OSError:
        return None


def spill_arrays(make: Callable[[], Iterable[Array]]) -> list[Array]:
    """The arrays, mapped. Only one is in memory at a time, unless there is no room for them and they are made again."""
    places: list[tuple[int, tuple[int, ...], DType]] = []

    def pieces() -> Iterator[bytes | memoryview]:
        offset = 0
        for array in make():
            places.append((offset, array.shape, array.dtype))
            yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            yield (gap := bytes(_ALIGNMENT - array.nbytes % _ALIGNMENT))
            offset += array.nbytes + len(gap)

    whole = spill(pieces())
    if whole is None:
        return list(make())
    return [
        whole[start:][: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape) for start, shape, dtype in places
    ]


def in_pieces(data: Array) -> Iterator[Array]:
    """Of bytes. If they are mapped, each piece leaves memory once it has been used."""
    for start in range(0, len(data), _PIECE):
        yield (piece := data[start : start + _PIECE])
        forget_mapped(piece)


def joined(pieces: Iterable[Array], nbytes: int) -> Array:
    """In fresh pages."""
    whole, offset = fresh_pages(nbytes), 0
    for piece in pieces:
        whole[offset : offset + len(piece)] = piece
        offset += len(piece)
    return whole


def forget_mapped(array: Array) -> None:
    """A mapped file's pages count as this process's memory once they are read. This gives them back."""
    if is_mapped(array) and array.size:
        low, high = np.lib.array_utils.byte_bounds(array)
        system.page_out(low, high - low, may_be_changed=_owner(array).flags.writeable)


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def release_free_memory() -> None:
    """Frees what only cycles hold, such as a graph's weights, and hands the heap's free pages back."""
    gc.collect()
    system.trim_heap()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For work that makes many objects that live on, which Python's collector would go over again and again."""
    before = gc.get_threshold()
    is_first = 0 < before[0] < _RARE_THRESHOLD  # of the threads that ask
    if is_first:
        gc.set_threshold(_RARE_THRESHOLD, *before[1:])
    try:
        yield
    finally:
        if is_first:
            gc.set_threshold(*before)


def mapped_length(nbytes: int) -> int:
    """What `map_pages` makes of `nbytes`."""
    return -(-nbytes // _HUGE_PAGE) * _HUGE_PAGE if nbytes >= _HUGE_PAGE else max(nbytes, 1)


def map_pages(nbytes: int) -> mmap.mmap:
    pages = mmap.mmap(-1, mapped_length(nbytes), flags=mmap.MAP_PRIVATE)
    if nbytes >= _HUGE_PAGE:
        system.prefer_huge_pages(pages)
    return pages
