"""Latency of int8 against ONNX Runtime's int8 and netkiln's float: `python -m benchmarks.int8_speed DATA`.

DATA has the calibration samples; see `benchmarks/int8_tasks.py`. The method is that of `benchmarks.speed`. Quantized
outputs cannot agree closely, so each is shown with its cosine to the float output.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import engines, int8_models, models, speed, worker

WORKLOADS = ["resnet50", "minilm-128", "minilm-16", "vit", "resnet18", "mobilenetv2"]
_OURS, _FLOAT = "netkiln int8", "netkiln float"
_ROW = "{:14}{:20}{:>9}{:>28}{:>18}"


def compare(workload: str, data: Path, threads: int, rounds: int, seconds: float) -> None:
    model, inputs = models.WORKLOADS[workload].model, models.WORKLOADS[workload].inputs()
    setups = {
        _OURS: (engines.load_netkiln, int8_models.compiled_by_netkiln(model, data)),
        "onnxruntime int8": (engines.load_onnxruntime, int8_models.by_onnxruntime(model, data)),
        _FLOAT: (engines.load_netkiln, models.path(model)),
    }
    outputs, timers = {}, {}
    times: dict[str, list[float]] = {name: [] for name in setups}
    with ExitStack() as workers:
        for name, (load, path) in setups.items():
            outputs[name], timers[name] = workers.enter_context(worker.start(load, path, threads, inputs))
        order = list(setups)
        for _ in range(rounds):
            for name in order:
                times[name].append(1000 * timers[name](seconds))
            order.append(order.pop(0))
    for name in setups:
        ratios = [time / ours for time, ours in zip(times[name], times[_OURS], strict=True)]
        ratio = speed.spread(ratios)
        cosine = min(_cosine(outputs[name][output], exact) for output, exact in outputs[_FLOAT].items())
        print(_ROW.format(workload, name, f"{median(times[name]):.2f}", ratio, f"{cosine:.4f}"), flush=True)


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS[:2])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long an engine runs in each round")
    parser.add_argument("--prepare", action="store_true", help="only make the quantized files")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if arguments.prepare:
        for model in dict.fromkeys(models.WORKLOADS[workload].model for workload in arguments.workloads):
            for make in (int8_models.compiled_by_netkiln, int8_models.by_onnxruntime):
                print(make(model, arguments.data), flush=True)
        return
    print(_ROW.format("workload", "engine", "ms", f"time / {_OURS}'s", "cosine to float"))
    for workload in arguments.workloads:
        compare(workload, arguments.data, arguments.threads, arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
