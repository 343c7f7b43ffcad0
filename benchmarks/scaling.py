"""Simulated speed on many cores: `python -m benchmarks.scaling [WORKLOAD ...] [--detail THREADS]`.

A model is planned for each number of threads, and each of its tasks is timed on one. The tasks are then replayed as the
pool would deal them, with a cost for each barrier. That is measured between two real threads, and counted once for each
level of the pool's tree. The figures leave out what cores cost each other: shared caches and memory's bandwidth.
"""

import argparse
import ctypes
import heapq
import math
import time
from collections import Counter
from dataclasses import replace
from statistics import median

import numpy as np

import netkiln as nk
from benchmarks import models
from netkiln.base.dtypes import INT64, UINT8
from netkiln.compiler.emit.thread_pool import EMPTY_SEATS
from netkiln.lang import Module, PointerTo, codegen
from netkiln.lang.targets import host
from netkiln.runtime.executable import Executable
from netkiln.runtime.loader import Library, address_of

THREADS = (8, 16, 64)
RUNS = 7
_BUSY_NANOSECONDS = 5000  # of a task that measures the barrier
_CLOCK, _PARALLEL, _TIMERS, _END = range(4)  # the first words of the log


def _record(k, log, function, arguments, tasks, threads):
    """In place of the pool. It logs which kernel's timer is running, the number of tasks, and the time of each."""
    clock, timers, kernel = k.pointer(log[_CLOCK]), k.pointer(log[_TIMERS], INT64), k.variable(0)
    with k.loop_while(lambda: timers[2 * kernel.value] >= 0):
        kernel.value += 1
    entry = log + log[_END]
    entry[0], entry[1], log[_END] = kernel.value, tasks, log[_END] + tasks + 2
    with k.loop(tasks) as task:
        began = k.call(clock, returns=INT64)
        k.call(function, arguments, task, k.constant(0))
        entry[task + 2] = k.call(clock, returns=INT64) - began


def _stay_busy(k, log, task, worker):
    until = k.call(k.pointer(log[_CLOCK]), returns=INT64) + _BUSY_NANOSECONDS
    with k.loop_while(lambda: k.call(k.pointer(log[_CLOCK]), returns=INT64) < until):
        pass


class Recorder:
    def __init__(self, pool) -> None:
        module, self._pool, self._log = Module(host()), pool, np.zeros(2**22, np.int64)
        pointers = [PointerTo(INT64), PointerTo(UINT8), PointerTo(UINT8)]
        module.function("record", [*pointers, INT64, INT64], _record, exported=True)
        busy = module.function("stay_busy", [PointerTo(INT64), INT64, INT64], _stay_busy)

        def jobs(k, log, pool, count):
            with k.loop(count):
                two = k.constant(2)
                k.call(k.pointer(log[_PARALLEL]), pool, k.global_pointer(busy.value), log, two, two)

        module.function("jobs", [PointerTo(INT64), PointerTo(UINT8), INT64], jobs, exported=True)
        self._library = Library(codegen.object_code(module), "record", "jobs")
        self._log[[_CLOCK, _PARALLEL]] = pool.clock, pool.parallel

    def barrier_nanoseconds(self) -> float:
        jobs, times = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self._library.address("jobs")), []
        for _ in range(51):
            began = time.perf_counter_ns()
            jobs(address_of(self._log), address_of(self._pool.memory), 1000)
            times.append((time.perf_counter_ns() - began) / 1000 - _BUSY_NANOSECONDS)
        return median(times)

    def run(self, executable: Executable, feed) -> tuple[float, np.ndarray, list[tuple[int, list[float]]]]:
        """The nanoseconds outside the kernels, those in each, and the jobs: each one's kernel and its tasks' times."""
        executable._code.pool = replace(self._pool, parallel=self._library.address("record"), memory=self._log)
        runs = []
        for _ in range(RUNS):
            timers = np.zeros((len(executable.manifest.kernels), 2), np.int64)
            self._log[[_TIMERS, _END]], began = (address_of(timers), _END + 1), time.perf_counter_ns()
            executable.run(feed, timers)
            outside = time.perf_counter_ns() - began - timers[:, 0].sum()
            runs.append((outside, timers[:, 0], self._log[_END + 1 : self._log[_END]].copy()))
        outside, kernels, log = (np.median(each, 0) for each in zip(*runs, strict=True))
        jobs, at = [], 0
        while at < len(log):
            jobs.append((int(log[at]), log[at + 2 : at + 2 + int(log[at + 1])].tolist()))
            at += 2 + int(log[at + 1])
        return outside, kernels, jobs


def replay(tasks: list[float], threads: int) -> float:
    """When the last of them ends."""
    threads = min(threads, len(tasks))
    left = [tasks[len(tasks) * n // threads : len(tasks) * (n + 1) // threads][::-1] for n in range(threads)]
    free, end = [(0.0, seat, 0) for seat in range(threads)], 0.0
    while free:
        end, seat, distance = heapq.heappop(free)
        reach = range(distance, min(distance + EMPTY_SEATS + 1, threads) if seat else threads)
        if (found := next((each for each in reach if left[(seat + each) % threads]), None)) is not None:
            heapq.heappush(free, (end + left[(seat + found) % threads].pop(), seat, found))
    return end


def simulate(name: str, detail: int | None) -> None:
    model, feed = nk.compile(models.path(name), threads=1), models.WORKLOADS[name].inputs()
    recorder, kernels = Recorder(model.executable._code.pool), model.artifact.manifest.kernels
    barrier, figures = recorder.barrier_nanoseconds(), []
    for threads in THREADS:
        outside, alone, _ = recorder.run(Executable(model.artifact, 1), feed)
        serial, (outside, times, jobs) = outside + alone.sum(), recorder.run(Executable(model.artifact, threads), feed)
        shared = {kernel for kernel, _ in jobs}
        times[list(shared)] = 0
        for kernel, tasks in jobs:
            times[kernel] += replay(tasks, threads) + barrier * math.log2(min(threads, len(tasks)))
        figures.append(f"{serial / (outside + times.sum()):.1f} on {threads}")
        if threads == detail:
            lost = Counter({"outside the kernels": outside})
            for kernel, own, whole in zip(kernels, times, alone, strict=True):
                lost[f"{kernel.kind} {kernel.result_type}"] += own - whole / threads
            print(*(f"  {ns / 1e3:7.0f} us lost in {what}" for what, ns in lost.most_common(8)), sep="\n")
    print(f"{name}: {serial / 1e6:.1f} ms on one; simulated, {', '.join(figures)}; a barrier takes {barrier:.0f} ns")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=models.STANDARD_WORKLOADS)
    parser.add_argument("--detail", type=int, choices=THREADS, help="list where the time is lost on so many threads")
    options = parser.parse_args()
    for name in options.workloads:
        simulate(name, options.detail)


if __name__ == "__main__":
    main()
