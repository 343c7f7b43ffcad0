"""Latency of netkiln and its peers: `python -m benchmarks.speed [WORKLOAD ...]`.

The engines take turns over several rounds, so that a slow spell of the machine hits them all. A ratio is taken within
each round; its median is reported, with the lowest and the highest. The exit status is 1 if outputs disagree.
"""

import argparse
import json
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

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

    def __str__(self) -> str:
        ratio = f"{median(self.ratios):.2f} ({min(self.ratios):.2f} to {max(self.ratios):.2f})"
        verdict = "" if self.difference <= TOLERANCE else "  DISAGREES"
        row = (self.workload, self.threads, self.setup, f"{median(self.milliseconds):.2f}", ratio)
        return (
            _ROW.format(*row, f"{self.share_of_peak:.0%}" if self.share_of_peak > 0 else "", f"{self.difference:.1e}")
            + verdict
        )


_ROW = "{:24}{:>8}  {:22}{:>9}{:>24}{:>9}{:>12}"


def heading(first_engine: str) -> str:
    return _ROW.format("workload", "threads", "engine", "ms", f"time / {first_engine}'s", "of peak", "difference")


def compare(workload: str, threads: int, engine_names: list[str], rounds: int, seconds: float) -> list[Result]:
    path, inputs = models.path(workload), models.WORKLOADS[workload].inputs()
    setups = {engine: engines.setups(engine, path) for engine in engine_names}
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
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--engines", nargs="+", choices=engines.ENGINES, default=list(engines.ENGINES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long an engine runs in each round")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in models.WORKLOADS]:
        parser.error(f"no workload is named {', '.join(unknown)}; choose from {', '.join(models.WORKLOADS)}")
    if min(arguments.rounds, *arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if not arguments.json:
        print(heading(arguments.engines[0]))
    results: list[Result] = []
    for workload in arguments.workloads or models.STANDARD_WORKLOADS:
        for threads in arguments.threads:
            compared = compare(workload, threads, arguments.engines, arguments.rounds, arguments.seconds)
            results += compared
            if not arguments.json:
                print(*compared, sep="\n", flush=True)
    if arguments.json:
        rows = [asdict(result) | {"median_ratio": median(result.ratios)} for result in results]
        print(json.dumps(rows, indent=2))
    if any(result.difference > TOLERANCE for result in results):
        sys.exit(f"outputs differ by more than {TOLERANCE} of their largest magnitude")


if __name__ == "__main__":
    main()
