"""The most arithmetic that this machine does in a second, and the most memory that it reads."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

from netkiln.base.dtypes import FLOAT32, INT64, Array
from netkiln.lang import Expr, Kernel, Module, Pointer, PointerTo, codegen, multiply_add
from netkiln.lang.targets import host
from netkiln.runtime.loader import Library, address_of

_SUMS = 12  # enough independent ones to hide the latency
_STEPS = 10_000_000
_STREAM_BYTES = 256 * 2**20  # more than most caches hold
_ROUNDS = 3
_START_SECONDS = 60  # after which threads stop waiting for one that could not start
_LOOP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class Peaks(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


def measure_peaks(threads: int) -> Peaks:
    return Peaks(max(flops_per_second(threads) for _ in range(_ROUNDS)), _bytes_per_second(threads))


def flops_per_second(threads: int) -> float:
    """Of a loop of nothing but float32 multiply-adds, in the widest vectors."""
    lanes = host().lanes()
    memory = np.zeros((threads, (_SUMS + 1) * lanes), np.float32)
    return 2 * lanes * _SUMS * _steps_per_second(_burn, memory, _STEPS)


def _bytes_per_second(threads: int) -> float:
    step_bytes = _SUMS * host().lanes() * FLOAT32.itemsize
    memory = np.ones((threads, _STREAM_BYTES // threads // FLOAT32.itemsize), np.float32)
    return step_bytes * max(_steps_per_second(_stream, memory, memory[0].nbytes // step_bytes) for _ in range(_ROUNDS))


def _burn(k: Kernel, memory: Pointer, steps: Expr) -> None:
    lanes = k.target.lanes()
    factor, *sums = (k.variable((memory + n * lanes).load(lanes)) for n in range(_SUMS + 1))
    with k.loop(steps):
        for total in sums:
            total.value = multiply_add(factor.value, factor.value, total.value)
    for n, total in enumerate(sums):
        (memory + n * lanes).store(total.value)


def _stream(k: Kernel, memory: Pointer, steps: Expr) -> None:
    lanes = k.target.lanes()
    sums = [k.variable(k.constant(0, FLOAT32, lanes)) for _ in range(_SUMS)]
    with k.loop(steps) as step:
        for n, total in enumerate(sums):
            total.value += (memory + (step * _SUMS + n) * lanes).load(lanes)
    for n, total in enumerate(sums):
        (memory + n * lanes).store(total.value)


@cache
def _library(write: Callable[..., None]) -> Library:
    module = Module(host())
    module.function("loop", [PointerTo(FLOAT32), INT64], write, exported=True)
    return Library(codegen.object_code(module), "loop")


def _steps_per_second(write: Callable[..., None], memory: Array, steps: int) -> float:
    """Of all threads together. Each has a row of `memory`."""
    loop, together = _LOOP(_library(write).address("loop")), threading.Barrier(len(memory))

    def rate(row: Array) -> float:
        together.wait(_START_SECONDS)
        start = time.perf_counter()
        loop(address_of(row), steps)
        return steps / (time.perf_counter() - start)

    with ThreadPoolExecutor(len(memory)) as pool:
        return sum(pool.map(rate, memory))
