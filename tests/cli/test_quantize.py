import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

from tests.frontends.onnx_models import parse


def save_classifier(path, seed):
    model = parse(
        """g (float[n, 3, 8, 8] x) => (float[n, 32] y) {
            c = Conv(x, first)
            r = Relu(c)
            d = Conv(r, second)
            p = GlobalAveragePool(d)
            y = Flatten(p)
        }"""
    )
    rng = np.random.default_rng(seed)
    for name, shape in (("first", (32, 3, 3, 3)), ("second", (32, 32, 3, 3))):
        model.graph.initializer.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    onnx.save(model, path)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A folder with a model and its photos, and what `quantize` printed as it ran there."""
    folder, rng = tmp_path_factory.mktemp("quantized"), np.random.default_rng(0)
    save_classifier(folder / "model.onnx", 0)
    (folder / "photos").mkdir()
    (folder / "photos" / "labels.txt").write_text("cat")
    for number in range(8):
        Image.fromarray(rng.integers(0, 256, (10, 12, 3), np.uint8)).save(folder / "photos" / f"{number}.png")
    command = [sys.executable, "-m", "netkiln", "quantize", "model.onnx", "--samples", "photos", "-o", "int8.kiln"]
    return folder, subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


@pytest.fixture
def files(netkiln, quantized):
    shutil.copytree(quantized[0], ".", dirs_exist_ok=True)


def outputs_of(netkiln, *arguments):
    return np.array(json.loads(netkiln("run", *arguments, "--json").out)["outputs"]["y"]["values"])


def test_quantize_says_what_it_did(quantized):
    _, printed = quantized
    assert all(part in printed.stdout for part in ("layers are int8", "int8.kiln", "int8.calibration.json"))
    assert all(part in printed.stderr for part in ("labels.txt", "centre crop of 8x8", "0.485"))


def test_the_report_as_json_and_another_target(netkiln, files):
    options = ["--method", "minmax", "--target", "aarch64", "--shape", "x=1x3x8x8", "--json"]
    report = json.loads(netkiln("quantize", "model.onnx", "--samples", "photos", "-o", "arm.kiln", *options).out)
    assert (report["method"], report["samples"]) == ("minmax", 8)
    assert Path(report["calibration"]).exists()
    assert json.loads(netkiln("inspect", "arm.kiln", "--json").out)["target"] == "aarch64"


def test_the_calibration_file_gives_the_same_model(netkiln, files):
    calibrated, photo = ["model.onnx", "--calibration", "int8.calibration.json"], ["-i", "photos/0.png"]
    exact, int8 = (outputs_of(netkiln, model, *photo) for model in ("model.onnx", "int8.kiln"))
    assert 0 < np.linalg.norm(int8 - exact) < 0.05 * np.linalg.norm(exact)
    np.testing.assert_array_equal(outputs_of(netkiln, *calibrated, *photo), int8)
    assert netkiln("compile", *calibrated, "-o", "again.kiln").status == 0
    np.testing.assert_array_equal(outputs_of(netkiln, "again.kiln", *photo), int8)
    assert "int8" in netkiln("inspect", *calibrated).out
    assert netkiln("check", *calibrated, *photo).status == 0
    assert netkiln("bench", *calibrated, *photo, "--seconds", 0).status == 0


@pytest.mark.parametrize(
    "command", [["compile", "-o", "out"], ["export", "-o", "out"], ["run"], ["inspect"], ["check"], ["bench"]]
)
def test_a_calibration_must_suit_the_model(netkiln, files, command):
    save_classifier("other.onnx", 1)
    assert "another model" in netkiln(*command, "other.onnx", "--calibration", "int8.calibration.json").status
    assert "compiled" in netkiln(*command, "int8.kiln", "--calibration", "int8.calibration.json").status
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--samples", "empty"], "holds no samples"),
        (["--samples", "nan.npy"], "nan.npy"),
        (["--samples", "cut.png"], "cut.png"),
        (["--method", "best"], "'ifmr'"),
        (["--target", "z80"], "z80"),
        (["--mean", "grey"], "--mean takes numbers"),
        (["--range", "9,1"], "--range takes the values of black and of white"),
        (["--crop", "0"], "--crop takes a size"),
        (["-o", "missing/out.kiln"], "no folder 'missing'"),
        (["-o", "model.onnx"], "replace the model"),
    ],
)
def test_bad_input_writes_nothing(netkiln, files, arguments, message):
    Path("empty").mkdir()
    np.save("nan.npy", np.full((1, 3, 8, 8), np.nan))
    Path("cut.png").write_bytes(Path("photos/0.png").read_bytes()[:100])
    assert message in netkiln("quantize", "model.onnx", "--samples", "photos", "-o", "out.kiln", *arguments).status
    assert not list(Path().glob("out*"))


def test_the_flags_set_the_preprocessing(netkiln):
    onnx.save(parse("g (float[1, 3, h, w] x) => (float[1, 3, h, w] y) { y = Identity(x) }"), "same.onnx")
    Image.new("RGB", (9, 9), (10, 20, 30)).save("plain.png")
    flags = ["--resize", "4x5", "--crop", "2x3", "--mean", "[0, 0, 1]", "--std", "1/255", "--bgr"]
    expected = np.broadcast_to(np.reshape([30, 20, 10 - 255], (1, 3, 1, 1)), (1, 3, 2, 3))
    np.testing.assert_allclose(outputs_of(netkiln, "same.onnx", "-i", "x=plain.png", *flags), expected, rtol=1e-6)
    assert "no input named 'z'" in netkiln("run", "same.onnx", "-i", "z=plain.png").status
