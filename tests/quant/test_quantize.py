import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper, parser

import netkiln as nk
from netkiln import ops
from netkiln.api.sources import Request, open_source
from netkiln.formats import calibration as calibration_file
from netkiln.ir.node import originating_from
from netkiln.ops.attention import attention
from netkiln.ops.reference import evaluate
from netkiln.passes import optimise
from netkiln.quant.apply import apply
from netkiln.quant.calibrate import calibrate
from netkiln.quant.sites import find_sites
from tests.support import graph_of


def weights_from(seed):
    rng = np.random.default_rng(seed)
    return lambda *shape: ops.constant(rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])), "float32")


def samples_of(shape, count=12, seed=1):
    rng = np.random.default_rng(seed)
    return ({"x": rng.standard_normal(shape).astype(np.float32)} for _ in range(count))


def error_of(quantized, graph, inputs):
    found, expected = (evaluate(each, inputs) for each in (quantized, graph))
    return max(np.linalg.norm(found[name] - expected[name]) / np.linalg.norm(expected[name]) for name in expected)


def dense(seed=0):
    return graph_of(ops.placeholder("x", ["rows", 16]) @ weights_from(seed)(16, 8))


@pytest.fixture(scope="module")
def cnn():
    weights, same = weights_from(0), [(1, 1), (1, 1)]
    y = ops.relu(ops.conv(ops.placeholder("x", ["batch", 3, 12, 12]), weights(16, 3, 3, 3), pads=same) + 0.1)
    y = ops.pool(y, "maximum", ops.window([3, 3], [2, 2], pads=same))
    y = ops.relu(ops.conv(y, weights(16, 16, 3, 3), pads=same) + weights(16, 1, 1) + y)
    y = ops.conv(y, weights(16, 1, 3, 3), pads=same, groups=16)
    return graph_of(y, ops.conv(y, weights(8, 8, 3, 3), pads=same, groups=2) + 1)


@pytest.fixture(scope="module")
def int8_cnn(cnn):
    return nk.quantize(cnn, samples_of((2, 3, 12, 12)))


def test_a_cnn_is_static_and_near_float_on_new_inputs(cnn, int8_cnn):
    assert [layer.activation.mode for layer in int8_cnn.calibration.layers.values()] == ["static"] * 4
    assert 0 < error_of(int8_cnn, cnn, next(samples_of((3, 3, 12, 12), seed=2))) < 0.04


def test_tensors_stay_uint8_between_convolutions(int8_cnn):
    assert [node.output.dtype for node in int8_cnn.nodes if node.op.name == "pool"] == [np.uint8]
    assert not [node for node in int8_cnn.nodes if node.op.name == "maximum"]
    assert sum(node.op.name == "rint" for node in int8_cnn.nodes) == 4


def test_the_report_has_layers_agreement_size_and_speed(int8_cnn):
    report = json.loads(json.dumps(int8_cnn.report.as_dict()))
    assert all(0 < layer["error"] < 0.04 for layer in report["layers"])
    assert report["agreement"]["y1"]["cosine"] > 0.999
    assert min(report[key] for key in ("float_bytes", "int8_bytes", "float_seconds", "int8_seconds")) > 0
    assert "4 of 4 layers are int8, by ifmr on 12 samples" in str(int8_cnn.report)


@pytest.mark.parametrize(("activation", "mode"), [(ops.tanh, "dynamic"), (ops.relu, "dynamic-offset")])
def test_rows_of_very_different_sizes_are_scaled_as_the_model_runs(activation, mode):
    x, sizes = ops.placeholder("x", ["rows", 64]), ops.placeholder("sizes", ["rows", 1])
    graph = graph_of((activation(x) * sizes) @ weights_from(0)(64, 64))
    row_sizes = np.float32([[0], [100], *[[1]] * 30])
    samples = [{**sample, "sizes": row_sizes} for sample in samples_of((32, 64))]
    samples[0]["sizes"] = row_sizes * 5
    calibration = nk.quantize(graph, samples).calibration
    (layer,) = calibration.layers.values()
    assert layer.activation.mode.startswith("dynamic")
    forced = replace(calibration, layers={"matmul": replace(layer, activation=replace(layer.activation, mode=mode))})
    unseen = {"x": samples[1]["x"], "sizes": row_sizes * 1e4}
    found, expected = nk.compile(apply(graph, forced)).run(unseen)["y0"], evaluate(graph, unseen)["y0"]
    assert np.isfinite(found).all()
    assert (np.linalg.norm(found - expected, axis=1)[1:] < 0.03 * np.linalg.norm(expected, axis=1)[1:]).all()


def test_a_loud_channel_does_not_drown_the_others():
    loudness = np.float32([60] + [1] * 31)
    x = ops.placeholder("x", [32, 32])
    graph = graph_of((x * loudness) @ (weights_from(0)(32, 32) / loudness[:, None]))
    assert error_of(nk.quantize(graph, samples_of((32, 32))), graph, next(samples_of((32, 32), seed=2))) < 0.03


def test_bias_correction_removes_the_mean_error():
    graph = graph_of((ops.placeholder("x", [64, 64]) + 5) @ weights_from(0)(64, 16))
    calibration, inputs = nk.quantize(graph, samples_of((64, 64))).calibration, next(samples_of((64, 64), seed=2))
    without = replace(calibration, layers={"matmul": replace(calibration.layers["matmul"], bias_correction=())})
    corrected, plain = (
        np.abs((evaluate(apply(graph, each), inputs)["y0"] - evaluate(graph, inputs)["y0"]).mean(0)).mean()
        for each in (calibration, without)
    )
    assert corrected < plain / 4


def test_a_layer_that_ruins_the_outputs_stays_in_float():
    weights, x = weights_from(0), ops.placeholder("x", [8, 16])
    graph = graph_of(ops.sin(x @ weights(16, 16) * 300), x @ ops.transpose(x, [1, 0]))
    quantized = nk.quantize(graph, samples_of((8, 16)))
    assert error_of(quantized, graph, next(samples_of((8, 16)))) < 1e-3
    text = str(quantized.report)
    assert all(part in text for part in ("too far off", "no constant weights", "no layer was quantized"))


def test_a_model_that_no_layer_of_int8_suits_is_not_passed_over_in_silence(caplog):
    weights, x = weights_from(0), ops.placeholder("x", [8, 16])
    nk.quantize(graph_of(ops.sin(x @ weights(16, 16) @ weights(16, 16) * 300)), samples_of((8, 16)))
    assert "No layer was quantized, because each puts the outputs too far off" in caplog.text


def test_a_large_table_becomes_int8():
    graph = graph_of(ops.take(weights_from(0)(4096, 64), ops.placeholder("ids", ["count"], "int64"), 0))
    quantized = nk.quantize(graph, [{"ids": np.arange(9)}])
    assert sum(node.attrs["array"].nbytes for node in quantized.nodes if node.op.name == "constant") < 300_000
    assert error_of(quantized, graph, {"ids": np.array([4095, 7, -2])}) < 0.01


def onnx_model(seed):
    model = parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> model (float[rows, 16] x) => (float[rows, 8] y) { y = MatMul(x, w) }'
    )
    weights = np.random.default_rng(seed).standard_normal((16, 8)).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model


def test_a_calibration_file_gives_the_same_model_at_other_shapes_and_suits_no_other(tmp_path):
    quantized = nk.quantize(onnx_model(0), samples_of((4, 16)), shapes={"x": (4, 16)}, calibration=tmp_path / "c.json")
    calibration, inputs = calibration_file.read(tmp_path / "c.json"), next(samples_of((4, 16)))
    again = apply(open_source(onnx_model(0)).graph(Request()), calibration)
    np.testing.assert_array_equal(evaluate(again, inputs)["y"], evaluate(quantized, inputs)["y"])
    with pytest.raises(nk.Error, match="made for another model: the weights of 'y' differ"):
        apply(open_source(onnx_model(1)).graph(Request()), calibration)
    with pytest.raises(nk.Error, match="made for another model"):
        apply(dense(), calibration)


def test_memory_does_not_grow_with_the_samples():
    peaks = []

    def traced_samples():
        yield from samples_of((1024, 16), 40)
        tracemalloc.start()  # only now, because tracing would slow the compiler
        try:
            yield from samples_of((1024, 16), 300)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()

    nk.quantize(dense(), traced_samples(), method="minmax")
    assert peaks[0] < 4e6  # the traced samples are 20 MB


def test_progress_counts_the_samples():
    activities = []
    trial = calibrate(dense(), samples_of((2, 16), 3), method="ifmr", on_progress=activities.append)
    assert trial.calibration.samples == 3
    assert "Calibrating on sample 3" in activities


GOOD = {"x": np.ones((2, 16), np.float32)}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "there are no samples"),
        (GOOD, "an iterable of input dicts"),
        (None, "an iterable of input dicts"),
        ([GOOD["x"]], "sample 0: the inputs must be a dict"),
        ([GOOD, {"x": GOOD["x"].T}], r"sample 1: input 'x' has shape \(16, 2\)"),
        ([GOOD, ("b.npy", {"x": GOOD["x"] * np.nan})], r"sample 'b\.npy': input 'x' contains NaN"),
        ([{"x": GOOD["x"] * np.inf}], "sample 0: the float model has NaN or infinity in x"),
    ],
)
def test_bad_samples_are_named(samples, message):
    with pytest.raises(nk.Error, match=message):
        nk.quantize(dense(), samples)


def test_an_unknown_method_is_refused():
    with pytest.raises(nk.Error, match="'ifmr', 'minmax', 'percentile', not 'best'"):
        nk.quantize(dense(), [GOOD], method="best")


@pytest.mark.parametrize("rows", [0, 2])
def test_samples_of_nothing_but_zeros_give_a_finite_model(rows):
    quantized = nk.quantize(dense(), [{"x": np.zeros((rows, 16), np.float32)}])
    assert np.isfinite(evaluate(quantized, GOOD)["y0"]).all()


def test_attention_counts_as_the_two_products_that_stored_calibrations_name():
    x, weights = ops.placeholder("x", [1, 2, 3, 16]), weights_from(0)
    with originating_from("block"):
        projected = x @ weights(16, 16)
        graph = graph_of(attention(projected, projected, projected).result @ weights(16, 8))
    sites = find_sites(optimise(graph))
    assert [site.name for site in sites if not site.obstacle] == ["block", "block #4"]
    assert len(sites) == 4
    (inputs,) = samples_of(x.shape, count=1)
    assert error_of(nk.quantize(graph, samples_of(x.shape)), graph, inputs) < 0.05
