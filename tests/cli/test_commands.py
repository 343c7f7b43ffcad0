import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from netkiln.cli.parsing import parse_shapes
from netkiln.demo import HELD_OUT_PATH, MODEL_PATH
from netkiln.kernels import rows
from netkiln.kernels.core import arithmetic
from netkiln.passes import affine
from tests.frontends.onnx_models import parse

A, B = np.float32([[1, 2], [3, 4]]), np.float32([10, 20])


@pytest.fixture
def files(netkiln):
    onnx.save(parse("g (float[n, 2] a, float[2] b) => (float[n, 2] file) { file = Add(a, b) }"), "add.onnx")
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez("both.npz", a=A, b=B)
    np.savez_compressed("b.npz", B)


def test_the_demo_classifies_digits(netkiln):
    assert json.loads(netkiln("demo", "--json").out)["accuracy"] > 0.97
    assert "358 of 360" in netkiln("demo").out


@pytest.mark.parametrize(
    "inputs",
    [
        ["--input", "both.npz"],
        ["--input", "a=a.npy", "b=b.npy"],
        ["-i", "b=b.npz", "-i", "a=both.npz"],
    ],
)
def test_compile_then_run(netkiln, files, inputs):
    assert netkiln("compile", "add.onnx", "-o", "add.kiln", "--shape", "a=2x2").status == 0
    assert netkiln("run", "add.kiln", *inputs, "-o", "out.npz").status == 0
    np.testing.assert_array_equal(np.load("out.npz")["file"], A + B)
    assert (
        json.loads(netkiln("run", "add.onnx", *inputs, "--json").out)["outputs"]["file"]["values"] == (A + B).tolist()
    )


def test_a_model_with_one_input_needs_no_name(netkiln):
    np.save("x.npy", np.zeros((3, 1, 8, 8), np.float32))
    assert "probabilities: float32 (3, 10)" in netkiln("run", MODEL_PATH, "--input", "x.npy").out


def test_labels_beside_the_inputs_are_ignored_with_a_note():
    command = [sys.executable, "-m", "netkiln", "run", MODEL_PATH, "--input", HELD_OUT_PATH, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["outputs"]["probabilities"]["shape"] == [360, 10]
    assert done.stderr == "Ignoring what is not an input of the model: 'labels'\n"


def test_other_arrays_hide_no_missing_or_misspelt_input(netkiln):
    text = "g (float[2] left, float[2] right, float[2] bias = {1, 2}) => (float[2] y) { y = Sum(left, right, bias) }"
    onnx.save(parse(text), "sum.onnx")
    np.savez("left.npz", left=B, labels=A)
    np.savez("right.npz", right=B, labels=A)
    np.savez("rihgt.npz", rihgt=B, labels=A)
    np.savez("bais.npz", right=B, bais=B)
    assert "[21. 42.]" in netkiln("run", "sum.onnx", "-i", "left.npz", "right.npz").out
    assert netkiln("check", "sum.onnx", "-i", "left.npz", "right.npz").status == 0
    assert "input 'right' is missing" in netkiln("run", "sum.onnx", "-i", "left.npz").status
    assert "Did you mean 'right'?" in netkiln("run", "sum.onnx", "-i", "left.npz", "rihgt.npz").status
    assert "Did you mean 'bias'?" in netkiln("run", "sum.onnx", "-i", "left.npz", "bais.npz").status


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("x=1x3x224X224", (1, 3, 224, 224)),
        ("x=batchx128", ("batch", 128)),
        ("x=1xmax_length", (1, "max_length")),
        ("x=(batch, max_length)", ("batch", "max_length")),
        ("x=[5]", (5,)),
        ("x=", ()),
    ],
)
def test_shapes_are_read_as_people_type_them(text, shape):
    assert parse_shapes([text]) == {"x": shape}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "missing.onnx"], "No such file"),
        (["run", "a.npy"], "NumPy array"),
        (["run", "add.onnx"], "'a', 'b' is missing"),
        (["run", "add.onnx", "-i", "a.npy"], "say which input"),
        (["run", "add.onnx", "-i", "c=a.npy"], "no input named 'c'"),
        (["run", "add.onnx", "-i", "both.npz", "a=a.npy"], "given twice"),
        (["run", "add.onnx", "-i", "a=add.onnx"], "neither an .npy nor an .npz"),
        (["run", "add.onnx", "-i", "cut.npz"], "cannot be read as arrays"),
        (["run", "add.onnx", "-i", "both.npz", "-o", "no/folder.npz"], "cannot write"),
        (["compile", "add.onnx", "-o", "add.onnx"], "replace the model"),
        (["compile", "add.onnx", "-o", "x.kiln", "--shape", "a=-1x2"], "--shape takes"),
        (["bench", "add.onnx", "--threads", "0"], "threads must be"),
    ],
)
def test_bad_input_gives_one_message(netkiln, files, arguments, words):
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:100])
    status, out = netkiln(*arguments)
    assert words in status
    assert not out


def test_an_error_exits_without_a_traceback(tmp_path):
    done = subprocess.run([sys.executable, "-m", "netkiln", "inspect", tmp_path], capture_output=True, text=True)
    message = f"error: '{tmp_path}' is a folder, but not a checkpoint: it has no config.json\n"
    assert (done.returncode, done.stdout, done.stderr) == (1, "", message)


def test_inspect_shows_fusions_and_memory(netkiln):
    report = json.loads(netkiln("inspect", MODEL_PATH, "--shape", "images=4x1x8x8", "--json").out)
    assert report["operators"]["BatchNormalization"] == 2
    assert report["memory"]["arena_bytes"] > 0
    assert any(len(kernel["nodes"]) == 3 and "Relu" in kernel["nodes"][2] for kernel in report["kernels"])
    netkiln("compile", MODEL_PATH, "-o", "digits.kiln")
    assert "(batch, 1, 8, 8)" in netkiln("inspect", "digits.kiln").out
    assert "packed_conv(" in netkiln("inspect", MODEL_PATH, "--graph", "lowered").out
    assert "holds no graph" in netkiln("check", "digits.kiln").status


def test_names_from_a_model_stay_text(netkiln):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].name = "\x1b[2J[bold]"
    onnx.save(model, "odd.onnx")
    assert r"\x1b[2J[bold]" in netkiln("inspect", "odd.onnx").out


def test_bench_profiles_each_kernel(netkiln):
    report = json.loads(netkiln("bench", MODEL_PATH, "--seconds", "0", "--profile", "--json").out)
    assert report["shapes"] == {"images": [1, 1, 8, 8]}
    assert all(kernel["milliseconds"] > 0 for kernel in report["kernels"])
    assert all(kernel["gflops"] > 0 for kernel in report["kernels"] if kernel["kind"] == "MatMul")
    assert "GFLOP/s" in netkiln("bench", MODEL_PATH, "--seconds", "0", "--profile").out


def test_made_up_inputs_that_do_not_suit_a_model_say_so(netkiln):
    text = "g (float[b, n] x) => (float[k, 7] y) { s = Constant<value_ints = [-1, 7]>() y = Reshape(x, s) }"
    onnx.save(parse(text), "sevens.onnx")
    assert "made up" in netkiln("bench", "sevens.onnx").status
    assert netkiln("check", "sevens.onnx", "--shape", "x=2x7").status == 0


def test_check_passes_sound_kernels(netkiln):
    status, out = netkiln("check", MODEL_PATH)
    assert status == 0
    assert "agrees" in out


def test_check_names_the_first_node_of_a_broken_kernel(netkiln, monkeypatch):
    monkeypatch.setattr(rows, "exp_of_nonpositive", lambda x: x * x + 1.0)
    status, out = netkiln("check", MODEL_PATH)
    assert status == 1
    assert "node '/softmax/Softmax' (Softmax)" in out
    monkeypatch.setitem(arithmetic.ARITHMETIC, "maximum", arithmetic.ARITHMETIC["minimum"])
    assert json.loads(netkiln("check", MODEL_PATH, "--json").out)["nodes"] == ["'/relu1/Relu' (Relu)"]


def test_check_names_a_fusion_that_alone_is_broken(netkiln, monkeypatch):
    monkeypatch.setattr(affine, "reshape", lambda x, shape, real=affine.reshape: real(x, shape) * 2)
    status, out = netkiln("check", MODEL_PATH)
    assert status == 1
    assert "the fusion of '/conv1/Conv' (Conv), '/norm1/BatchNormalization'" in out
