"""`torch.kiln`: what PyTorch and its users ask of a device. There is one, and its work is done when a call returns."""

import secrets
import time
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import torch
from torch import Tensor
from torch.cpu import Stream, current_stream, stream

from netkiln.torch import random
from netkiln.torch.memory import empty_cache
from netkiln.torch.tensors import own_device

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_rng_state",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "set_device",
    "set_rng_state",
    "stream",
    "synchronize",
]

Device: TypeAlias = torch.device | str | int | None


def is_available() -> bool:
    return True


is_initialized = is_bf16_supported = is_available


class Event(torch.cpu.Event):
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._seconds: float | None = None

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._seconds - self._seconds)


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    own = own_device()
    chosen = torch.device(own.type, max(device, 0)) if isinstance(device, int) else torch.device(device or own)
    if chosen.type != own.type:
        raise ValueError(f"Expected a {own.type} device, but got: {chosen}")
    own_device(chosen)


def device(device: Device) -> AbstractContextManager[None]:
    set_device(device)
    return nullcontext()


def synchronize(device: Device = None) -> None:
    set_device(device)


def get_device_name(device: Device = None) -> str:
    set_device(device)
    return "netkiln CPU"


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed(seed: int) -> None:
    random.STATE.reset(seed)


manual_seed_all = manual_seed


def seed() -> None:
    manual_seed(secrets.randbits(63))


def initial_seed() -> int:
    return random.STATE.seed


def get_rng_state(device: Device = None) -> Tensor:
    set_device(device)
    return random.STATE.save()


def set_rng_state(new_state: Tensor, device: Device = None) -> None:
    set_device(device)
    random.STATE.restore(new_state)


def _is_in_bad_fork() -> bool:
    return False
