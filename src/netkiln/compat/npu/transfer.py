"""`torch_npu.contrib.transfer_to_npu`: a script that asks for CUDA gets the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

_KEYWORDS = ("device", "device_type", "map_location")
_LIKE = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
_NEW = ("empty", "empty_strided", "full", "ones", "tensor", "zeros")


def _ours(device: Any) -> Any:
    if isinstance(device, str) and device.partition(":")[0] == "cuda":
        return "npu" + device.removeprefix("cuda")
    if isinstance(device, torch.device) and device.type == "cuda":
        return torch.device("npu", device.index)
    return device


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(
            *map(_ours, args), **kwargs | {name: _ours(kwargs[name]) for name in _KEYWORDS if name in kwargs}
        )

    return call


def transfer() -> None:
    npu: Any = torch.get_device_module("npu")
    constructors = _device_constructors()
    factories = [name for name, each in vars(torch).items() if callable(each) and each in constructors]
    taking_devices: dict[Any, list[str]] = {
        torch: [*factories, *(f"{name}_like" for name in _LIKE), "load", "normal", "set_default_device"],
        Tensor: ["to", *(f"new_{name}" for name in _NEW)],
        torch.nn.Module: ["to", "to_empty"],
        torch.autocast: ["__init__"],
        torch.amp.GradScaler: ["__init__"],
        type(torch.Generator): ["__call__"],
    }
    for owner, names in taking_devices.items():
        for name in names:
            setattr(owner, name, _redirected(getattr(owner, name)))
    for name in (*npu.__all__, "amp"):
        own = getattr(npu, name)
        setattr(torch.cuda, name, _redirected(own) if callable(own) and not isinstance(own, type) else own)
    for owner, name in ((Tensor, "cuda"), (Tensor, "is_cuda"), (torch.nn.Module, "cuda")):
        setattr(owner, name, getattr(owner, name.replace("cuda", "npu")))
