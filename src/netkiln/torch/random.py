"""The device's random state: a seed, and the number of kernels that have drawn since it was set."""

import os
import secrets
import struct
import threading
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_FORMAT = struct.Struct("<QQ")
_STEP = 2**16  # of the counter, which leaves room for the draws within one call
_lock = threading.Lock()
# The device's own, by the address of their C++ object. A kernel is given a new Python object for that.
GENERATORS: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _renew_lock() -> None:
    """Another thread may have held it."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


class RandomState:
    def __init__(self, seed: int) -> None:
        self.seed, self.draws = seed, 0

    def reset(self, seed: int, draws: int = 0) -> None:
        with _lock:
            self.seed, self.draws = int(seed) % 2**64, draws

    def draw(self, generator: torch.Generator | None) -> list[int]:
        """The seed and the counter for one call. A CPU's generator can seed it too."""
        if generator is not None and generator._cdata not in GENERATORS:  # type: ignore[attr-defined]
            return [int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)), 0]
        state = self if generator is None else GENERATORS[generator._cdata].state  # type: ignore[attr-defined]
        with _lock:
            state.draws += 1
            return [state.seed, state.draws * _STEP % 2**64]

    def reserve(self) -> tuple[int, int]:
        """The seed, as an int64, and an offset that no other call has been given."""
        with _lock:
            self.draws += 1
            return (self.seed + 2**63) % 2**64 - 2**63, self.draws - 1

    def save(self) -> Tensor:
        with _lock:
            return torch.tensor(list(_FORMAT.pack(self.seed, self.draws)), dtype=torch.uint8, device="cpu")

    def restore(self, state: Tensor) -> None:
        if not isinstance(state, Tensor) or state.dtype != torch.uint8 or state.shape != (_FORMAT.size,):
            raise RuntimeError(f"the device's random state is a tensor of {_FORMAT.size} bytes, from get_rng_state")
        self.reset(*_FORMAT.unpack(bytes(state.tolist())))


STATE = RandomState(secrets.randbits(63))
