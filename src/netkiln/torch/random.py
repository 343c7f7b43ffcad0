"""The device's random state: a seed, and the number of kernels that have drawn since it was set."""

import os
import secrets
import struct
import threading

import torch
from torch import Tensor

_FORMAT = struct.Struct("<QQ")


class RandomState:
    def __init__(self) -> None:
        self.seed, self._draws = secrets.randbits(63), 0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)  # another thread may have held it

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def reset(self, seed: int, draws: int = 0) -> None:
        with self._lock:
            self.seed, self._draws = int(seed) % 2**64, draws

    def draw(self, generator: torch.Generator | None) -> list[int]:
        """The seed and the counter for one call. PyTorch has no generators for the device, but a CPU's can seed it."""
        if generator is not None:
            return [int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)), 0]
        with self._lock:
            self._draws += 1
            return [self.seed, self._draws * 2**16 % 2**64]

    def save(self) -> Tensor:
        with self._lock:
            return torch.tensor(list(_FORMAT.pack(self.seed, self._draws)), dtype=torch.uint8, device="cpu")

    def restore(self, state: Tensor) -> None:
        if not isinstance(state, Tensor) or state.dtype != torch.uint8 or state.shape != (_FORMAT.size,):
            raise RuntimeError(f"the device's random state is a tensor of {_FORMAT.size} bytes, from get_rng_state")
        self.reset(*_FORMAT.unpack(bytes(state.tolist())))


STATE = RandomState()
