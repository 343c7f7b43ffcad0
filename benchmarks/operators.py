"""Each operator alone, beside ONNX Runtime on one thread: `python -m benchmarks.operators [PATTERN ...] [--kernels]`.

The sizes are those of real models. A ratio above 1 means that netkiln is the faster.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable

import numpy as np
import onnxruntime

import netkiln as nk
from benchmarks import agreement
from benchmarks.operator_cases import CASES

ROUNDS, ROUND_SECONDS, SLOW = 3, 0.02, 0.8


def seconds(run: Callable[[], object]) -> float:
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def agrees(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.shape != theirs.shape or not ours.size:
        return ours.shape == theirs.shape
    allowed = agreement.TOLERANCE * np.abs(theirs.astype(float)).max()
    allowed = {"float16": 20 * allowed, "uint8": 1, "int8": 1}.get(ours.dtype.name, allowed)  # one step of rounding
    return bool(np.abs(ours.astype(float) - theirs).max() <= allowed)


def measure(name: str, lists_kernels: bool) -> float:
    proto, feed = CASES[name].build()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    peer, model = onnxruntime.InferenceSession(proto.SerializeToString(), options), nk.compile(proto, threads=1)
    is_right = all(map(agrees, model.run(feed).values(), peer.run(None, feed)))
    rounds = [(seconds(lambda: peer.run(None, feed)), seconds(lambda: model.run(feed))) for _ in range(ROUNDS)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    remarks = [] if is_right else ["DIFFERS"]
    if lists_kernels:
        compiled = model._compiled_for(feed)
        timers = np.zeros((len(compiled.artifact.manifest.kernels), 2), np.int64)
        compiled.executable.run(feed, timers)
        pairs = zip(compiled.artifact.manifest.kernels, timers[:, 0], strict=True)
        remarks += [f"{kernel.kind} {ns / 1e3:.0f}" for kernel, ns in pairs if ns > timers[:, 0].sum() / 20]
    print(f"{name:28}{theirs / ours:6.2f} {ours * 1e6:8.0f} us  {', '.join(remarks)}", flush=True)
    return theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--kernels", action="store_true", help="also list the microseconds of the main kernels")
    options = parser.parse_args()
    names = [name for name in CASES if any(re.search(each, name) for each in options.patterns)]
    ratios = {name: measure(name, options.kernels) for name in names}
    slow = [name for name in names if ratios[name] < SLOW]
    print(f"The geometric mean is {statistics.geometric_mean(ratios.values()):.2f}.")
    print(f"{len(slow)} of {len(names)} are under {SLOW}: {' '.join(slow)}")


if __name__ == "__main__":
    main()
