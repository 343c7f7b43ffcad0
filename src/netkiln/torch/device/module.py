"""`torch.kiln`: what PyTorch and its users ask of a device. There is one, and its work is done when a call returns."""

import secrets
import sys
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.cpu import Stream, current_stream, stream

from netkiln.base import system
from netkiln.torch import memory, pending
from netkiln.torch.device.generators import DeviceGenerator
from netkiln.torch.memory import empty_cache
from netkiln.torch.random import STATE
from netkiln.torch.tensors import own_device

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "random",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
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
        pending.finish()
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


def init() -> None:
    """The device is ready once it is registered."""


def default_stream(device: Device = None) -> Stream:
    return current_stream()


def set_stream(stream: Stream) -> None:
    """Every stream is the same: work is done when a call returns."""


def is_current_stream_capturing() -> bool:
    return False


class DeviceProperties(NamedTuple):
    name: str
    total_memory: int
    multi_processor_count: int


def get_device_properties(device: Device = None) -> DeviceProperties:
    return DeviceProperties(get_device_name(device), system.memory_bytes(), system.default_threads())


def memory_allocated(device: Device = None) -> int:
    pending.finish()
    return memory.USAGE.lent


def max_memory_allocated(device: Device = None) -> int:
    return memory.USAGE.peak


def memory_reserved(device: Device = None) -> int:
    return memory.USAGE.lent + memory.pooled_bytes()


def max_memory_reserved(device: Device = None) -> int:
    return max(memory.USAGE.peak, memory_reserved())


def reset_peak_memory_stats(device: Device = None) -> None:
    memory.USAGE.peak = memory.USAGE.lent


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """What the device's own tensors leave of the machine's memory, and all of it."""
    return system.memory_bytes() - memory_allocated(), system.memory_bytes()


def device_of(tensor: Tensor) -> AbstractContextManager[None]:
    return nullcontext()


def device(device: Device) -> AbstractContextManager[None]:
    set_device(device)
    return nullcontext()


def synchronize(device: Device = None) -> None:
    set_device(device)
    pending.finish()


def get_device_name(device: Device = None) -> str:
    set_device(device)
    return "netkiln CPU"


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed(seed: int) -> None:
    STATE.reset(seed)


manual_seed_all = manual_seed


def seed() -> None:
    manual_seed(secrets.randbits(63))


seed_all = seed
default_generators = (DeviceGenerator(STATE),)


def initial_seed() -> int:
    return STATE.seed


def get_rng_state(device: Device = None) -> Tensor:
    set_device(device)
    return STATE.save()


def set_rng_state(new_state: Tensor, device: Device = None) -> None:
    set_device(device)
    STATE.restore(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def _is_in_bad_fork() -> bool:
    return False


random = sys.modules[__name__]  # `torch.cuda` has its functions for seeds there too
