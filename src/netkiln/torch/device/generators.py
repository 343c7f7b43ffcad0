"""`torch.Generator` for the device. PyTorch makes one only for a device that is written in C++."""

import secrets
from typing import Any

import torch
from torch import Tensor

from netkiln.torch.random import GENERATORS, RandomState
from netkiln.torch.tensors import own_device

_Plain = torch.Generator


class DeviceGenerator(_Plain):
    """To PyTorch it is the CPU's, and so reaches the kernels, which draw from its `state`."""

    state: RandomState

    def __new__(cls, state: RandomState | None = None) -> "DeviceGenerator":
        generator = super().__new__(cls, "cpu")  # type: ignore[call-arg]
        generator.state = state or RandomState(_Plain.initial_seed(generator))
        GENERATORS[generator._cdata] = generator  # type: ignore[attr-defined]
        return generator

    def __init__(self, state: RandomState | None = None) -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return own_device()

    def manual_seed(self, seed: int) -> "DeviceGenerator":
        super().manual_seed(seed)  # for its checks
        self.state.reset(seed)
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self) -> int:
        return self.state.seed

    def get_offset(self) -> int:
        return self.state.draws

    def set_offset(self, offset: int) -> "DeviceGenerator":
        self.state.reset(self.state.seed, offset)
        return self

    def get_state(self) -> Tensor:
        return self.state.save()

    def set_state(self, new_state: Tensor) -> "DeviceGenerator":
        self.state.restore(new_state)
        return self

    def clone_state(self) -> "DeviceGenerator":
        return DeviceGenerator().set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceGenerator, (), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


class _Chooser(type(_Plain)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:  # a user's subclass
            return super().__call__(*args, **kwargs)
        device = torch.device(args[0] if args else kwargs.get("device") or "cpu")
        if device.type != own_device().type:
            return _Plain(*args, **kwargs)
        own_device(device)
        return DeviceGenerator()

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Plain) if cls is Generator else bool(super().__instancecheck__(instance))


class Generator(_Plain, metaclass=_Chooser):
    """Stands in for `torch.Generator`, and gives PyTorch's own for any other device."""
