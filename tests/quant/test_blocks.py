"""Weights in blocks: with no samples, with samples, and as ONNX Runtime's tools store them."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import netkiln as nk
import netkiln.text
from netkiln import ops
from netkiln.passes.block_quantize import best_scales, nearest_levels
from tests.checkpoints import save_random, save_tokenizer
from tests.frontends.onnx_models import floats, node_model, run_onnxruntime
from tests.support import check, graph_of, kinds_in


def two_layers():
    x = ops.placeholder("x", ["n", 200])
    return nk.Graph([x], {"y": ops.relu(x @ floats(200, 96)) @ floats(96, 40)})


def correlated(rows, seed):
    return floats(rows, 12, seed=seed) @ floats(12, 200) + 0.1 * floats(rows, 200, seed=seed)


def relative_error(model, x):
    expected = nk.compile(two_layers()).run({"x": x})["y"]
    return np.linalg.norm(model.run({"x": x})["y"] - expected) / np.linalg.norm(expected)


@given(arrays(np.float32, (32, 3), elements=st.floats(-8, 8, width=32)), st.sampled_from([4, 8]))
def test_the_search_is_no_worse_than_taking_the_extreme_weight(blocks, bits):
    def squared_error(scales):
        return np.square(nearest_levels(blocks, scales, bits) * scales.astype(np.float64) - blocks).sum(0)

    searched = best_scales(blocks, bits, np.ones_like(blocks))

    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(0)[None], 0)[0]
    rounding = 1e-4 * np.square(blocks).sum(0) + 1e-9  # of the scale, to float16
    assert (squared_error(searched) <= squared_error(extremes / -(2 ** (bits - 1))) + rounding).all()


@pytest.mark.parametrize(("weights", "most_error", "most_bytes"), [("int4", 0.12, 19_000), ("int8", 0.015, 29_500)])
def test_weights_need_no_samples(weights, most_error, most_bytes):
    model = nk.compile(two_layers(), weights=weights)
    assert relative_error(model, floats(50, 200)) < most_error
    assert model.artifact.weights.nbytes < most_bytes
    rows = floats(3, 200)
    rows[1, 7] = np.nan
    assert np.isnan(model.run({"x": rows})["y"]).all(1).tolist() == [False, True, False]


def test_samples_make_up_for_the_rounding_on_other_data():
    graph = nk.quantize(two_layers(), ({"x": correlated(40, seed)} for seed in range(20)), weights="int4")
    unseen = correlated(100, seed=99)
    error = relative_error(nk.compile(graph), unseen)
    assert error < 0.4 * relative_error(nk.compile(two_layers(), weights="int4"), unseen)
    assert graph.report.agreement["y"].error == pytest.approx(error, rel=0.3)
    assert [(each.bits, each.error < each.plain_error) for each in graph.report.layers] == [(4, True), (8, True)]


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "no samples"),
        (["a text"], {}, "no tokenizer"),
        ([{"x": floats(2, 7)}], {}, "sample 0: input 'x' has shape"),
        ([], {"weights": "int3"}, "'int4' and 'int8' are"),
        ([], {"calibration": "ranges.json"}, "no ranges"),
    ],
)
def test_bad_samples_and_options_are_refused(samples, options, message):
    with pytest.raises(nk.Error, match=message):
        nk.quantize(two_layers(), samples, **{"weights": "int4", **options})


def test_a_checkpoint_is_compensated_on_text_files(tmp_path):
    save_random(tmp_path / "model", "llama", num_hidden_layers=1)
    save_tokenizer(tmp_path / "model")
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/long.TXT").write_text("Déjà vu, and then some more. " * 20, "utf-8-sig")
    arguments = "quantize", "model", "--samples", "texts", "--weights", "int4", "-o", "small.kiln", "--json"
    result = subprocess.run([sys.executable, "-m", "netkiln", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    report = json.loads(result.stdout)
    assert (report["samples"], len(report["layers"])) == (2, 8)
    assert report["perplexity"] == pytest.approx(report["float_perplexity"], rel=0.1)
    assert len(list(netkiln.text.load(tmp_path / "small.kiln").stream("a", max_tokens=3))) <= 3


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("bits", "block", "zero_points"), [(4, 32, False), (4, 64, True), (8, 32, True)])
def test_matmul_n_bits_stays_packed_and_follows_its_accuracy_level(bits, block, zero_points, level):
    rng, blocks = np.random.default_rng(0), 256 // block
    weights = [rng.integers(0, 256, (96, blocks, block * bits // 8), np.uint8), floats(96, blocks) / 2**bits]
    weights += [rng.integers(0, 256, (96, blocks * bits // 8), np.uint8)] * zero_points
    options = {"K": 256, "N": 96, "bits": bits, "block_size": block, "domain": "com.microsoft"}
    options |= {"constant": range(1, len(weights) + 1)}
    exact, inputs = node_model("MatMulNBits", floats(5, 256), *weights, **options)
    model = nk.compile(node_model("MatMulNBits", floats(5, 256), *weights, **options, accuracy_level=level)[0])
    assert ("RoundRows" in kinds_in(model)) == (level == 4)
    assert model.artifact.weights.nbytes < 1.1 * sum(each.nbytes for each in weights)
    (expected,) = run_onnxruntime(exact, inputs)
    np.testing.assert_allclose(
        model.run(inputs)["y0"], expected, atol=np.abs(expected).max() * (0.01 if level else 1e-5)
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_table_that_is_tied_to_a_product_is_stored_once(dtype):
    ids, table = ops.placeholder("ids", [7], "int64"), ops.cast(ops.constant(floats(480, 64, dtype=dtype)), "float32")
    model = check(graph_of(ops.take(table, ids, 0) @ ops.transpose(table, [1, 0])))
    assert model.artifact.weights.nbytes < 1.15 * 480 * 64 * 2
