import inspect
import subprocess
import sys

import numpy as np
import onnx
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.api import compiling, on_demand
from netkiln.demo import MODEL_PATH
from tests.frontends.onnx_models import parse
from tests.support import target_of

IMAGES = {"images": np.random.default_rng(0).random((2, 1, 8, 8), np.float32)}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NETKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """Grows by one for each real compilation."""
    made, build = [], compiling.Build
    monkeypatch.setattr(compiling, "Build", lambda *arguments: made.append(1) or build(*arguments))
    return made


def scaler(factor, size=4):
    model = parse(f"g (float[{size}] x) => (float[{size}] y) {{ y = Mul(x, w) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(size, factor, np.float32), "w"))
    return model


def test_the_public_interface_is_what_was_promised():
    assert nk.__all__ == ["Error", "Graph", "Model", "compile", "connect", "load", "ops", "params", "quantize"]
    assert list(inspect.signature(nk.compile).parameters) == [
        *["model", "target", "shapes", "threads", "precision", "outputs", "weights", "state", "cache"]
    ]


def test_shapes_fix_or_rename_sizes():
    x = ops.placeholder("x", ["n", 4])
    graph = nk.Graph([x], {"y": ops.reshape(x, [-1])[1:] * x.shape[0]})
    assert nk.compile(graph, shapes={"x": ("rows", 4)}).inputs[0].shape == ("rows", 4)
    fixed = nk.compile(graph, shapes={"x": (2, 4)})
    assert fixed.outputs[0].shape == (7,)
    assert fixed.run({"x": np.ones((2, 4), np.float32)})["y"].tolist() == [2] * 7
    assert nk.compile(MODEL_PATH, shapes={"images": (5, 1, 8, 8)}).outputs[0].shape == (5, 10)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": (1,)}, "no input 'z'"),
        ({"x": ()}, r"cannot have shape \(\)"),
        ({"x": (2, 5)}, r"the model takes \(n, 4\)"),
        ({"x": (2, 4), "y": (3,)}, "'n' is given as 2, and as 3"),
    ],
)
def test_shapes_that_contradict_a_graph_are_refused(shapes, message):
    x, y = ops.placeholder("x", ["n", 4]), ops.placeholder("y", ["n"])
    with pytest.raises(nk.Error, match=message):
        nk.compile(nk.Graph([x, y], {"z": y @ x}), shapes=shapes)


def test_any_named_value_can_be_an_output():
    names = [node.output[0] for node in onnx.load(MODEL_PATH).graph.node]
    outputs = nk.compile(MODEL_PATH, outputs=names).run(IMAGES)
    assert list(outputs) == names
    for name, expected in zip(
        names, onnx.reference.ReferenceEvaluator(str(MODEL_PATH)).run(names, IMAGES), strict=True
    ):
        np.testing.assert_allclose(outputs[name], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"threads": 0}, "threads must be"),
        ({"threads": "2"}, "threads must be"),
        ({"target": "z80"}, "no target 'z80'"),
        ({"precision": "int3"}, "precision 'int3'"),
        ({"shapes": {"pictures": (1,)}}, "no input 'pictures'"),
        ({"shapes": {"images": (1, 2, 8, 8)}}, "cannot have shape"),
        ({"shapes": {"images": (-1, 1, 8, 8)}}, "sizes or names"),
        ({"shapes": {"images": (1.5, 1, 8, 8)}}, "sizes or names"),
        ({"shapes": {"images": "n188"}}, "sizes or names"),
        ({"shapes": {"images": 3}}, "sizes or names"),
        ({"shapes": (1, 1, 8, 8)}, "must be a dict"),
        ({"outputs": ["nothing"]}, "no value named 'nothing'"),
        ({"outputs": "probabilities"}, "list of one or more names"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(nk.Error, match=words):
        nk.compile(MODEL_PATH, **options)


def test_the_cache_is_keyed_by_everything_that_affects_the_code(cache, builds):
    variants = [{}, {"shapes": {"images": (2, 1, 8, 8)}}, {"target": target_of("scalar")}, {"outputs": ["images"]}]
    for options in variants * 2:
        nk.compile(MODEL_PATH, **options).run(IMAGES)
    nk.compile(MODEL_PATH, threads=1)
    assert len(builds) == len(variants)


def test_changed_external_weights_miss_the_cache(cache, tmp_path):
    for factor in (2, 3):
        (tmp_path / "w.bin").unlink(missing_ok=True)
        onnx.save(scaler(factor), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
        assert nk.compile(tmp_path / "m.onnx").run({"x": np.ones(4, np.float32)})["y"].tolist() == [factor] * 4


def test_the_cache_is_bounded_and_keeps_what_was_used_last(cache, builds, monkeypatch):
    monkeypatch.setenv("NETKILN_CACHE_MB", "1")
    for factor in (2, 3, 2, 4, 2, 5, 2):
        nk.compile(scaler(factor, 100_000))
    assert len(builds) == 4
    assert sum(each.stat().st_size for each in cache.iterdir()) <= 2**20


def test_a_damaged_or_unusable_cache_only_costs_time(cache, monkeypatch):
    expected = nk.compile(MODEL_PATH).run(IMAGES)["probabilities"].copy()
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    np.testing.assert_array_equal(nk.compile(MODEL_PATH).run(IMAGES)["probabilities"], expected)
    monkeypatch.setenv("NETKILN_CACHE_DIR", str(entry / "not a folder"))
    np.testing.assert_array_equal(nk.compile(MODEL_PATH).run(IMAGES)["probabilities"], expected)


def test_processes_share_a_cache_while_it_evicts(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("NETKILN_CACHE_MB", "1")
    for factor in range(4):
        onnx.save(scaler(factor, 100_000), tmp_path / f"{factor}.onnx")
    script = """
import numpy as np, netkiln as nk
for factor in list(range(4)) * 4:
    assert (nk.compile(f"{factor}.onnx").run({"x": np.ones(100_000, "f")})["y"] == factor).all()
"""
    processes = [subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]


UNSQUEEZE = "g (float[n, 3] x, int64[1] axes) => (float[a, b, c] y) { y = Unsqueeze(x, axes) }"


def test_an_input_that_decides_an_axis_compiles_on_first_use(builds, monkeypatch):
    monkeypatch.setattr(on_demand, "MOST_VARIANTS", 2)
    model = nk.compile(parse(UNSQUEEZE), cache=False)
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["x", "axes", "y"]
    for rows, axis in enumerate([0, 1, 0, 2, 0, 1]):
        x = np.ones((rows, 3), np.float32)
        assert model.run({"x": x, "axes": np.array([axis])})["y"].shape == np.expand_dims(x, axis).shape
    assert len(builds) == 4
    with pytest.raises(nk.Error, match="axis 9"):
        model.run({"x": x, "axes": np.array([9])})


def test_such_a_model_cannot_be_saved_or_cross_compiled(tmp_path):
    with pytest.raises(nk.Error, match="input 'axes'"):
        nk.compile(parse(UNSQUEEZE)).save(tmp_path / "model.kiln")
    with pytest.raises(nk.Error, match="input 'axes'"):
        nk.compile(parse(UNSQUEEZE), target="aarch64")
    assert not list(tmp_path.iterdir())
