"""Notices when a weight changes, without reading it at each call.

A tensor's version misses what is written through `.data` or `.numpy()`. But PyTorch can mark a storage as
copy-on-write, and it clears the mark before it lets anything write there. With no other owner, that copies nothing.
"""

import hashlib
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from netkiln.base import system
from netkiln.frontends.aten.translation import array_of
from netkiln.torch.memory import note_write

read_address = Tensor.const_data_ptr  # type: ignore[attr-defined]  # `data_ptr` would clear the mark
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_SOLE_USE = 2  # the tensor's, and that of the storage's Python object. A view's base has a third


def mark(tensor: Tensor) -> bool:
    """Marks the tensor's storage, unless something could write to it unseen: NumPy, another process or the device."""
    if not tensor.is_cpu or _is_marked(tensor):
        return tensor.is_cpu and hasattr(tensor.untyped_storage(), "netkiln_mark")
    storage: Any = tensor.untyped_storage()
    # A storage stops being resizable when NumPy has seen it, and any array on it then counts as a use.
    own_uses = _SOLE_USE + (tensor._base is not None)
    if storage.is_shared() or not (storage.resizable() or torch._C._storage_Use_Count(storage._cdata) == own_uses):
        return False
    if not storage.resizable() and system.is_privately_mapped(read_address(tensor)):
        _read_into_memory(storage)
    with suppress(RuntimeError):  # for memory that is not PyTorch's own
        tensor.detach()._lazy_clone()
        storage.netkiln_mark = object()  # a new one each time, for another program that watches the same storage
    note_write(storage)
    return bool(_is_marked(tensor))


def _read_into_memory(storage: Any) -> None:
    copy = storage.clone()
    storage._swap_data_ptr_(copy)
    storage.netkiln_mapping = copy  # another thread may still be reading it


class Snapshot:
    """The contents that a marked tensor had."""

    def __init__(self, tensor: Tensor) -> None:
        self._digest = _digest(tensor)
        self._note(tensor)

    def _note(self, tensor: Tensor) -> None:
        storage: Any = tensor.untyped_storage()  # kept, so that no other gets its address
        self._storage, self._mark, self._address = storage, storage.netkiln_mark, read_address(tensor)

    def matches(self, tensor: Tensor) -> bool:
        if _is_marked(tensor) and read_address(tensor) == self._address and self._storage.netkiln_mark is self._mark:
            return True
        # Some of PyTorch's operators ask to write to what they only read.
        if not mark(tensor) or _digest(tensor) != self._digest:
            return False
        self._note(tensor)
        return True


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(array_of(tensor).reshape(-1).view("u1").data).digest()
