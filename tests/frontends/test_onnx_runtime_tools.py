"""Files that ONNX Runtime's optimiser and its quantize_dynamic have rewritten."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.quantization import quantize_dynamic

from tests.frontends.onnx_models import check_model, check_node, floats, make_model, parse, run_reference


def operators_of(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("opset", [11, 14])
def test_norms_that_the_optimiser_fused_in_an_old_opset(tmp_path, opset):
    text = """g (float[n, 4] x) => (float[n, 4] y, float[n, 4] z)
        <float two = {2}, float epsilon = {0.001}, float[4] scale = {1, 2, 3, 4}, float[4] bias = {4, 3, 2, 1}> {
        mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(squares)  safe = Add(variance, epsilon)  deviation = Sqrt(safe)
        unit = Div(centred, deviation)  scaled = Mul(unit, scale)  y = Add(scaled, bias)
        y2 = Pow(y, two)  power = ReduceMean<axes = [-1]>(y2)  safe2 = Add(power, epsilon)  root = Sqrt(safe2)
        unit2 = Div(y, root)  z = Mul(unit2, scale) }"""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(parse(text, opset).SerializeToString(), options)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert operators_of(fused) == {"LayerNormalization", "SimplifiedLayerNormalization"}
    check_model(fused, {"x": floats(3, 4)})


def test_an_old_layer_norm_has_the_type_of_its_scale():
    check_node("LayerNormalization", floats(3, 8, dtype=np.float16), floats(8), floats(8, seed=1), opset=14)


@pytest.mark.parametrize("op_type", ["MemcpyFromHost", "MemcpyToHost"])
def test_copies_to_and_from_a_gpu(op_type):
    check_node(op_type, floats(3), runner=run_reference)


def quantized(model, folder, **options):
    for info in model.graph.output:
        info.type.tensor_type.elem_type = onnx.TensorProto.INT32 if info.name == "lengths" else onnx.TensorProto.FLOAT
    quantize_dynamic(model, folder / "int8.onnx", **options)
    return onnx.load(folder / "int8.onnx")


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_quantized_lstm(tmp_path, is_whole):
    count = 2 if is_whole else 1
    inputs = {"x": floats(4, 2, 6)}
    # Seven bits keep ONNX Runtime's sums from saturating on CPUs without VNNI.
    options = {"per_channel": is_whole, "reduce_range": True}
    weights = {"w": floats(count, 32, 6) / 3, "r": floats(count, 32, 8) / 3}
    names, attributes = ["x", "w", "r"], {}
    if is_whole:
        weights |= {"b": floats(2, 64), "p": floats(2, 24)}
        inputs |= {"steps": np.int32([4, 4]), "h": floats(2, 2, 8), "c": floats(2, 2, 8, seed=1)}
        names, attributes = [*names, "b", "steps", "h", "c", "p"], {"direction": "bidirectional", "input_forget": 1}
    node = helper.make_node("LSTM", names, ["y", "last_h", "last_c"], hidden_size=8, **attributes)
    model = quantized(make_model([node], inputs, node.output, weights, opset=17), tmp_path, **options)
    assert operators_of(model) == {"DynamicQuantizeLSTM"}
    check_model(model, inputs)


@pytest.mark.parametrize("has_segments", [False, True])
def test_quantized_embeddings(tmp_path, has_segments):
    ids = np.int32([[1, 5, 2, 8, 0], [3, 3, 7, 0, 0]])
    inputs = {"ids": ids, "kinds": ids % 2, "mask": np.int32(ids > 0)}
    weights = {"words": floats(9, 8), "places": floats(6, 8), "segments": floats(2, 8)}
    weights |= {"gamma": floats(8), "beta": floats(8, seed=1)}
    names = ["ids", "kinds", "words", "places", "segments", "gamma", "beta", "mask"]
    node = helper.make_node("EmbedLayerNormalization", names, ["y", "lengths"], domain="com.microsoft", epsilon=1e-3)
    model = quantized(make_model([node], inputs, node.output, weights, domains=["com.microsoft"]), tmp_path)
    (node,) = model.graph.node
    assert node.op_type == "QEmbedLayerNormalization"
    if not has_segments:
        for position in (1, 4, 10, 15):
            node.input[position] = ""
    check_model(model, inputs)
