"""The memory behind tensors. Large blocks are pooled, because page faults can cost more than the arithmetic."""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence
from ctypes import addressof, c_char, memmove
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from netkiln.base import system
from netkiln.base.dtypes import Array
from netkiln.base.limits import MAX_SIZE
from netkiln.base.pages import map_pages, mapped_length
from netkiln.formats.abi import ALIGNMENT
from netkiln.torch import pending

CPU = torch.device("cpu")
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

LARGE = 64 * 1024
_POOLED_SHARE = 8  # the pool keeps at most one part in this many of the machine's memory
storage_at = torch._C._construct_storage_from_data_pointer
_Anywhere = c_char * MAX_SIZE
_free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by length. It takes no lock, since `__del__` adds to it
# Storages that were made smaller, perhaps under their tensors. While there are any, every operand is checked.
shrunk: dict[int, "weakref.ref[UntypedStorage]"] = {}


class _Usage:
    """The bytes of the large blocks that tensors hold. Counting the small ones would slow every operator."""

    def __init__(self) -> None:
        self.lent = self.peak = 0


USAGE = _Usage()


class _Loan:
    """Pages that go back to the pool when the last tensor on them has gone."""

    __slots__ = ("pages",)

    def __init__(self, pages: mmap.mmap) -> None:
        self.pages = pages
        USAGE.lent += len(pages)
        USAGE.peak = max(USAGE.peak, USAGE.lent)

    def __del__(
        self, free: Any = _free, limit: int = system.memory_bytes() // _POOLED_SHARE, usage: _Usage = USAGE
    ) -> None:
        # The defaults outlive this module's globals, which go early when the interpreter exits.
        if not hasattr(self, "pages"):  # Ctrl-C came as it was being made
            return
        held = length = len(self.pages)
        usage.lent -= length
        for each, blocks in list(free.items()):
            held += each * len(blocks)
        if held > limit:
            free.clear()
        if length <= limit:
            free[length].append(self.pages)


def allocate(nbytes: int) -> tuple[int, object]:
    """An aligned address, and the object that keeps its memory alive."""
    if nbytes < LARGE:
        room = bytearray(nbytes + ALIGNMENT)
        return (addressof(c_char.from_buffer(room)) + ALIGNMENT - 1) & -ALIGNMENT, room
    step = 1 << (nbytes.bit_length() - 3)  # four lengths to an octave, so that similar sizes share blocks
    length = mapped_length(-(-nbytes // step) * step)
    try:
        pages = _free[length].pop()
    except IndexError:
        pages = _map(nbytes, length)
    return addressof(c_char.from_buffer(pages)), _Loan(pages)


def _map(nbytes: int, length: int) -> mmap.mmap:
    # The system would grant more than it has, and kill the process when the pages are touched.
    if nbytes <= system.memory_bytes():
        try:
            return map_pages(length)
        except OSError:
            _free.clear()
    raise torch.OutOfMemoryError(f"a tensor of {nbytes:,} bytes does not fit in memory")


def pooled_bytes() -> int:
    return sum(length * len(blocks) for length, blocks in list(_free.items()))


def empty_cache() -> None:
    """Gives the pool's unused blocks back to the system."""
    pending.finish()
    _free.clear()


def fill_storage(storage: Any, nbytes: int, device: torch.device) -> int:
    """Gives an empty storage new memory, and returns its address."""
    address, storage.netkiln_memory = allocate(nbytes)  # PyTorch keeps this object while any tensor uses it
    storage._swap_data_ptr_(storage_at(address, device, nbytes))
    return address


def new_storage(nbytes: int, device: torch.device) -> UntypedStorage:
    storage = cast(UntypedStorage, storage_at(0, device, 0))
    fill_storage(storage, nbytes, device)
    return storage


def note_write(storage: UntypedStorage) -> None:
    """Drops what was packed from it."""
    vars(storage).pop("netkiln_panels", None)


def resize_storage(storage: Any, nbytes: int) -> None:
    """Moves the storage itself, so that every view of it follows."""
    if nbytes < 0:
        raise RuntimeError(f"a storage cannot have {nbytes} bytes")
    pending.finish()
    address, owner = allocate(nbytes)
    note_write(storage)
    if nbytes < storage.nbytes():
        shrunk[id(storage)] = weakref.ref(storage, partial(shrunk.pop, id(storage)))
    memmove(address, storage.data_ptr(), min(nbytes, storage.nbytes()))
    storage._swap_data_ptr_(storage_at(0, storage.device, 0))  # one of the two must be empty
    storage._swap_data_ptr_(storage_at(address, storage.device, nbytes))
    storage.netkiln_memory = owner


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def host_view(tensor: Tensor) -> Tensor:
    """A CPU tensor on the bytes of one on the device. It keeps them alive, unless `tensor` is resized."""
    checked_address(tensor)
    own = tensor.untyped_storage()
    storage: Any = storage_at(own.data_ptr(), CPU, own.nbytes())
    storage.netkiln_memory = own
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def bits_of(tensor: Tensor) -> Array:
    """An array on the same bytes, for copying them. It does not keep them alive."""
    width = tensor.element_size()
    strides = [stride * width for stride in tensor.stride()]
    memory: Any = _Anywhere.from_address(checked_address(tensor))
    return np.ndarray(tensor.shape, f"u{width}" if width <= 8 else f"V{width}", memory, 0, strides)


def checked_address(tensor: Tensor) -> int:
    """For reading or writing at once."""
    pending.finish()
    if (shrunk or tensor.is_cpu) and (needed := span(tensor.shape, tensor.stride())):
        needed = (int(tensor.storage_offset()) + needed) * tensor.element_size()
        held = tensor.untyped_storage().nbytes()
        if held < needed:
            raise RuntimeError(f"a tensor needs {needed} bytes, but its storage has {held}")
    return tensor.data_ptr()
