"""Latency of netkiln and its peers: `python -m benchmarks.speed [WORKLOAD ...]` prints the table of the docs.

The engines take turns over several rounds, so that a slow spell of the machine hits them all. A ratio is taken within
each round; its median is reported, with the lowest and the highest. The exit status is 1 if outputs disagree.
"""

import argparse
import json
import math
import platform
import re
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import engines, models, peak, worker
from benchmarks.agreement import TOLERANCE, difference


@dataclass(frozen=True)
class Result:
    workload: str
    threads: int
    engine: str
    setup: str  # the fastest of the engine's setups
    milliseconds: list[float]  # one median per round
    ratios: list[float]  # this engine's time over the first engine's: above 1, the first is faster
    difference: float  # the largest from another engine's outputs
    share_of_peak: float  # the model's multiply-adds, as written, over what the cores could do in the same time


_ENGINES = [*engines.ENGINES, "ncnn"]
_RIVALS = ("onnxruntime", "openvino")


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def lead(results: list[Result]) -> float:
    """Over the faster of the two peers that run every model."""
    return min((median(result.ratios) for result in results if result.engine in _RIVALS), default=math.nan)


def heading(first: str, peers: list[str]) -> str:
    columns = ["Workload", "Threads", f"{first}, ms", "Share of peak", *peers]
    return f"{cpu_name()}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|"


def row(results: list[Result], peers: list[str]) -> str:
    ours, ratios = results[0], {result.engine: spread(result.ratios) for result in results}
    share = f"{ours.share_of_peak:.0%}" if ours.share_of_peak > 0 else ""
    cells = [f"`{ours.workload}`", ours.threads, f"{median(ours.milliseconds):.4g}", share]
    return " | ".join(map(str, ["", *cells, *(ratios.get(peer, "") for peer in peers), ""])).strip()


def cpu_name() -> str:
    with suppress(OSError, TypeError):
        return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return platform.processor()


def compare(workload: str, threads: int, engine_names: list[str], rounds: int, seconds: float) -> list[Result]:
    path, inputs = models.path(workload), models.WORKLOADS[workload].inputs()
    setups = {engine: ways for engine in engine_names if (ways := engines.setups(engine, path))}
    return race(workload, setups, path, inputs, threads, rounds, seconds, peak.flops_of(path, inputs))


def race(
    workload: str,
    setups: dict[str, dict[str, engines.Load]],
    path: Path,
    inputs: engines.Arrays,
    threads: int,
    rounds: int,
    seconds: float,
    flops: float,
) -> list[Result]:
    """Each engine at the fastest of its setups, against the first engine."""
    outputs, timers, peaks = {}, {}, []
    with ExitStack() as workers:
        for loaders in setups.values():
            for setup, load in loaders.items():
                outputs[setup], timers[setup] = workers.enter_context(worker.start(load, path, threads, inputs))
        times: dict[str, list[float]] = {setup: [] for setup in timers}
        order = list(timers)
        for _ in range(rounds):
            for setup in order:
                times[setup].append(1000 * timers[setup](seconds))
            order.append(order.pop(0))
            peaks.append(peak.flops_per_second(threads))

    best = {engine: min(setups[engine], key=lambda setup: median(times[setup])) for engine in setups}
    least_milliseconds = 1000 * flops / max(peaks)
    baseline = times[next(iter(best.values()))]
    return [
        Result(
            workload,
            threads,
            engine,
            setup,
            times[setup],
            ratios=[time / first for time, first in zip(times[setup], baseline, strict=True)],
            difference=max(difference(outputs[setup], outputs[other]) for other in best.values()),
            share_of_peak=least_milliseconds / median(times[setup]),
        )
        for engine, setup in best.items()
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(models.WORKLOADS)}")
    parser.add_argument("--threads", nargs="+", type=int, help="2 for the workloads that are named")
    parser.add_argument("--engines", nargs="+", choices=_ENGINES, default=_ENGINES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long an engine runs in each round")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in models.WORKLOADS]:
        parser.error(f"no workload is named {', '.join(unknown)}; choose from {', '.join(models.WORKLOADS)}")
    if min(arguments.rounds, *arguments.threads or [1]) < 1:
        parser.error("--rounds and --threads must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    plan = [(name, count) for name in arguments.workloads for count in arguments.threads or [2]]
    plan = plan or [(name, count) for name, count in models.TABLE if count in (arguments.threads or [count])]
    say, (first, *peers) = (lambda *_, **__: None) if arguments.json else print, arguments.engines
    say(heading(first, peers))
    table = {}
    for key in plan:
        table[key] = compare(*key, arguments.engines, arguments.rounds, arguments.seconds)
        say(row(table[key], peers), flush=True)
    results = [result for compared in table.values() for result in compared]
    standard = [lead(table[name, 2]) for name in models.STANDARD_WORKLOADS if (name, 2) in table]
    if len(standard) == len(models.STANDARD_WORKLOADS):
        say(f"\nGeometric mean of the first six over their faster peer: {geometric_mean(standard):.2f}")
    say(f"\nLargest difference between engines: {max(result.difference for result in results):.1e}")
    if arguments.json:
        print(json.dumps([asdict(result) | {"median_ratio": median(result.ratios)} for result in results], indent=2))
    if disagreeing := [f"{result.engine} on {result.workload}" for result in results if result.difference > TOLERANCE]:
        sys.exit(f"outputs differ by more than {TOLERANCE} of their largest magnitude: {', '.join(disagreeing)}")


if __name__ == "__main__":
    main()
