"""netkiln and its peers behind one interface, each at its best settings.

An engine is imported only when it is loaded, so that no process pays for another engine.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]
Run = Callable[[Arrays], Arrays]
Load = Callable[[Path, int], Run]

# ONNX Runtime's transformer optimiser needs to be told a model's family, heads and hidden size.
_TRANSFORMERS = {"minilm": ("bert", 12, 384), "vit": ("vit", 12, 768), "vit-dynamo": ("vit", 12, 768)}
_NCNN_MODELS = ("resnet18", "resnet50", "mobilenetv2")  # it runs one picture at a time


def load_netkiln(path: Path, threads: int, **options: str) -> Run:
    import netkiln as nk

    return (nk.load if path.suffix == ".kiln" else nk.compile)(path, threads=threads, **options).run


def load_onnxruntime(model: Path | bytes, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def load_onnxruntime_transformer(path: Path, threads: int) -> Run:
    from onnxruntime.transformers.optimizer import optimize_model

    optimised = optimize_model(str(path), *_TRANSFORMERS[path.stem])
    return load_onnxruntime(optimised.model.SerializeToString(), threads)


def load_openvino(path: Path, threads: int, precision: str = "f32") -> Run:
    # Importing OpenVINO sends a usage report unless this package is missing.
    sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
    model = openvino.Core().compile_model(path, "CPU", settings)
    request = model.create_infer_request()
    names = [output.any_name for output in model.outputs]
    return lambda inputs: dict(zip(names, request.infer(inputs, share_inputs=True).to_tuple(), strict=True))


def load_ncnn(path: Path, threads: int) -> Run:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for shortcut in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{shortcut}", False)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(path, Path(folder, "model.onnx"))
        converter = Path(sys.executable).with_name("pnnx")
        subprocess.run([converter, "model.onnx", "fp16=0"], cwd=folder, check=True, capture_output=True)
        net.load_param(f"{folder}/model.ncnn.param")
        net.load_model(f"{folder}/model.ncnn.bin")

    def run(inputs: Arrays) -> Arrays:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(inputs["pixel_values"][0]).clone())
            return {"logits": np.array(extractor.extract("out0")[1]).reshape(1, -1)}

    return run


ENGINES: dict[str, Load] = {"netkiln": load_netkiln, "onnxruntime": load_onnxruntime, "openvino": load_openvino}


def setups(engine: str, path: Path) -> dict[str, Load]:
    """The ways to run a model on an engine, by name. Only a measurement tells which is the fastest."""
    if engine == "ncnn":
        return {engine: load_ncnn} if path.stem in _NCNN_MODELS else {}
    ways = {engine: ENGINES[engine]}
    if engine == "onnxruntime" and path.stem in _TRANSFORMERS:
        ways["onnxruntime+optimiser"] = load_onnxruntime_transformer
    return ways
