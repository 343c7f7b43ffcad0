"""Runs as a timeline in the Trace Event Format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from netkiln.base.dtypes import Array
from netkiln.base.files import PathLike, writing
from netkiln.formats.kiln import KernelInfo

_MOST_RUNS = 20
_TRACK = {"pid": 1, "tid": 1}


def write_trace(title: str, kernels: Sequence[KernelInfo], timers: Array, path: PathLike) -> None:
    """The timers hold how long each kernel took but not when it began, so kernels and runs are laid end to end."""
    names = [
        {"ph": "M", "name": kind, "args": {"name": name}, **_TRACK}
        for kind, name in (("process_name", title), ("thread_name", "kernels"))
    ]
    trace = {"displayTimeUnit": "ns", "traceEvents": [*names, *_slices(kernels, timers[:_MOST_RUNS])]}
    with writing(path) as file:
        file.write(json.dumps(trace).encode())


def _slices(kernels: Sequence[KernelInfo], timers: Array) -> Iterator[dict[str, Any]]:
    now = 0
    for number, run in enumerate(timers.tolist()):
        yield _slice("run", "run", now, sum(time for time, _ in run), {"number": number})
        for position, (kernel, (time, flops)) in enumerate(zip(kernels, run, strict=True)):
            if time:  # a branch that is not taken has none
                details = {"kernel": position, "result": kernel.result_type, "nodes": ", ".join(kernel.nodes)}
                name = " ".join([kernel.kind, *kernel.nodes[:1]])
                yield _slice(name, kernel.kind, now, time, {**details, "gflops": round(flops / time, 2)})
            now += time


def _slice(name: str, category: str, start: int, nanoseconds: int, details: dict[str, Any]) -> dict[str, Any]:
    return {
        "ph": "X",
        "name": name,
        "cat": category,
        "ts": start / 1e3,
        "dur": nanoseconds / 1e3,
        "args": details,
        **_TRACK,
    }
