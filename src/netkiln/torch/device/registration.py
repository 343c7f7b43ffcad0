"""Makes the device known to PyTorch, and stands in for the hooks that PyTorch offers only to C++."""

import ctypes
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from netkiln.base.errors import InputError
from netkiln.torch import fused, memory, random  # noqa: F401  (`fused` adds its operators)
from netkiln.torch.device import autocast, dispatch, generators, module, trainers
from netkiln.torch.device.guard import answer_natively, on_this_thread
from netkiln.torch.tensors import own_device

_UNNAMED = "privateuseone"
_registering = threading.Lock()
_name: str | None = None


def register(name: str, cpu_fallback: bool) -> None:
    global _name
    with _registering:
        if name != _name:
            _check_name(name)
            _setup_privateuseone_for_python_backend(name, module)
            answer_natively()
            dispatch.install()
            _patch_storages(name)
            _patch_accelerator()
            torch.autograd._engine_run_backward = on_this_thread(torch.autograd._engine_run_backward)  # type: ignore
            torch.Generator = generators.Generator  # type: ignore
            torch.clear_autocast_cache = autocast.clearing_casts(torch.clear_autocast_cache)
            trainers.offer_device()
            random.STATE.reset(torch.initial_seed())
            _name = name
        dispatch.falls_back = cpu_fallback


def _check_name(name: str) -> None:
    if (taken := torch._C._get_privateuse1_backend_name()) != _UNNAMED:
        raise InputError(f"PyTorch allows one added device in a process, and has '{taken}' already")
    if not (isinstance(name, str) and name.isascii() and name.isalpha() and name.islower()):
        raise InputError(f"a device's name is a word in lower case, not {name!r}")
    try:
        torch.device(name)
    except RuntimeError:
        if not any(hasattr(owner, name) for owner in (torch, Tensor, torch.nn.Module)):
            return
    raise InputError(f"PyTorch already uses the name '{name}'")


def _patch_storages(name: str) -> None:
    """PyTorch would call the device's allocator, which it does not have."""
    create, resize, create_like = UntypedStorage.__new__, UntypedStorage.resize_, UntypedStorage.new

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != name:
            return create(cls, *args, **kwargs)
        host: UntypedStorage = create(cls, *args, **{**kwargs, "device": "cpu"})
        storage = memory.new_storage(host.nbytes(), own_device(torch.device(device)))
        if args and not isinstance(args[0], int):
            ctypes.memmove(storage.data_ptr(), host.data_ptr(), host.nbytes())
        return storage

    def resize_(storage: UntypedStorage, size: int) -> Any:
        if storage.device.type != name:
            return resize(storage, size)
        memory.resize_storage(storage, size)
        return storage

    def new_like(storage: UntypedStorage) -> Any:
        return memory.new_storage(0, storage.device) if storage.device.type == name else create_like(storage)

    UntypedStorage.new = new_like  # type: ignore
    UntypedStorage.__new__ = staticmethod(new)  # type: ignore
    UntypedStorage.resize_ = resize_  # type: ignore


def _patch_accelerator() -> None:
    """`torch.accelerator` asks for streams and an allocator, and `torch.multiprocessing` for shared memory."""
    torch._C._accelerator_synchronizeDevice = module.synchronize  # type: ignore[assignment]
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    ForkingPickler.register(UntypedStorage, _send_storage)


def _send_storage(storage: UntypedStorage) -> Any:
    """Another process gets a copy of what is on the device."""
    if storage.device != own_device():
        return reduce_storage(storage)
    return _receive_storage, (storage.cpu(), storage.device.type)


def _receive_storage(copy: UntypedStorage, name: str) -> Any:
    register(name, dispatch.falls_back)
    return copy.to(device=own_device())
