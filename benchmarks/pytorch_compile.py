"""Inference through `torch.compile`, on netkiln and on Inductor: `python -m benchmarks.pytorch_compile [WORKLOAD ...]`.

The method is that of `benchmarks.speed`. Inductor needs a C++ compiler, and minutes for its first compilation.
"""

import argparse
import math
import sys
from functools import partial
from pathlib import Path

from benchmarks import models, speed
from benchmarks.agreement import TOLERANCE
from benchmarks.pytorch_models import load_compiled

WORKLOADS = ["minilm-16", "minilm-128", "resnet50"]
# Freezing folds and packs the weights, and the C++ wrapper takes Python out from between the kernels.
INDUCTOR = {
    "default": {},
    "frozen": {"freezing": True},
    "frozen+cpp": {"freezing": True, "cpp_wrapper": True},
    "frozen+cpp+tuned": {"freezing": True, "cpp_wrapper": True, "max_autotune": True},
}


def compare(name: str, threads: int, inductor: list[str], rounds: int, seconds: float) -> list[speed.Result]:
    setups = {
        "netkiln": {"netkiln": partial(load_compiled, "netkiln", {})},
        "inductor": {setup: partial(load_compiled, "inductor", INDUCTOR[setup]) for setup in inductor},
    }
    workload = models.WORKLOADS[name]
    return speed.race(name, setups, Path(workload.model), workload.inputs(), threads, rounds, seconds, math.nan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--inductor", nargs="+", choices=INDUCTOR, default=list(INDUCTOR), help="the setups to try")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long an engine runs in each round")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is named {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if min(arguments.rounds, *arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    print(speed.heading("netkiln", ["inductor"]))
    for name in arguments.workloads or WORKLOADS:
        for threads in arguments.threads:
            results = compare(name, threads, arguments.inductor, arguments.rounds, arguments.seconds)
            print(speed.row(results, ["inductor"]), results[1].setup, flush=True)
            if any(result.difference > TOLERANCE for result in results):
                sys.exit(f"outputs differ by more than {TOLERANCE} of their largest magnitude")


if __name__ == "__main__":
    main()
