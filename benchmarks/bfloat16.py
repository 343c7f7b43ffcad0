"""Speed and error in bfloat16, beside OpenVINO's: `python -m benchmarks.bfloat16 [WORKLOAD ...]`.

The method is that of `benchmarks.speed`. An error is the largest difference from netkiln's float32 outputs, over their
largest magnitude. On a CPU without the instructions, OpenVINO stays in float32.
"""

import argparse
from functools import partial
from statistics import median

from benchmarks import engines, models, speed
from benchmarks.agreement import difference

_LOADERS = {
    "netkiln bfloat16": partial(engines.load_netkiln, precision="bfloat16"),
    "openvino bfloat16": partial(engines.load_openvino, precision="bf16"),
    "netkiln float32": engines.load_netkiln,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=["resnet50", "minilm-128", "vit"])
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        path, inputs = models.path(workload), models.WORKLOADS[workload].inputs()
        exact = engines.load_netkiln(path, arguments.threads)(inputs)
        setups = {name: {name: load} for name, load in _LOADERS.items()}
        for result in speed.race(workload, setups, path, inputs, arguments.threads, 5, 0.5, 0):
            error = difference(_LOADERS[result.engine](path, arguments.threads)(inputs), exact)
            time = f"{median(result.milliseconds):8.2f} ms, {speed.spread(result.ratios)} times the first"
            print(f"{workload:20}{result.engine:20}{time}, error {error:.1e}", flush=True)


if __name__ == "__main__":
    main()
