"""`netkiln.onnxruntime` beside the real package. Most tests run on both, which shows that they describe it."""

import queue
import subprocess
import sys
import threading

import numpy as np
import onnxruntime as real
import pytest
from onnx import helper

import netkiln as nk
import netkiln.onnxruntime as ours
from tests.frontends.onnx_models import parse

X, INDICES = np.float32([[1, 2], [3, 4], [5, 6]]), np.int64([2, 0])
FEED = {"x": X, "i": INDICES}
FOREVER = """g (int64 n, float[1] x) => (float[1] y) {
    y = Loop <body = b (int64 i, bool go, float[1] a) => (bool on, float[1] c) {
        on = Identity(go) c = Sin(a)
    }> (n, "", x)
}"""


@pytest.fixture(params=[real, ours], ids=["real", "ours"])
def ort(request):
    return request.param


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = parse("""g (float[n, ?] x, int64[2] i, float[1] w) => (float[n, ?] y, float[2, ?] z) <float[1] w = {2}> {
        y = Mul(x, w)
        z = Gather(x, i)
    }""")
    model.producer_name, model.model_version, model.doc_string = "maker", 3, "about"
    helper.set_model_props(model, {"character": "a\nb"})
    (file := tmp_path_factory.mktemp("model") / "model.onnx").write_bytes(model.SerializeToString())
    return file


def exception(ort, name):
    return getattr(ort.capi.onnxruntime_pybind11_state, name)


def test_a_model_is_described_alike(path):
    def facts(session):
        sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        meta = session.get_modelmeta()
        names = "producer_name", "graph_name", "domain", "description", "version", "custom_metadata_map"
        return [[(x.name, x.type, x.shape) for x in side] for side in sides], [getattr(meta, each) for each in names]

    assert facts(ours.InferenceSession(path)) == facts(real.InferenceSession(path))


def test_options_have_the_same_names_and_defaults():
    for kind in ("SessionOptions", "RunOptions"):
        theirs, own = getattr(real, kind)(), getattr(ours, kind)()
        for name in (each for each in dir(theirs) if each[0] != "_" and not callable(getattr(theirs, each))):
            assert getattr(own, name) == getattr(value := getattr(theirs, name), "value", value), name


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_any_outputs_in_any_order(ort, path, form):
    session = ort.InferenceSession(form(path), providers=[("CPUExecutionProvider", {"arena_extend_strategy": 1})])
    np.testing.assert_equal(session.run(None, FEED), [2 * X, X[INDICES]])
    feed = {"x": X.tolist(), "i": ort.OrtValue.ortvalue_from_numpy(INDICES), "w": np.float32([3])}
    np.testing.assert_equal(session.run(["z", "y"], feed), [X[INDICES], 3 * X])


@pytest.mark.parametrize(
    ("outputs", "change", "name"),
    [
        (["q"], {}, "InvalidArgument"),
        (None, {"k": X}, "InvalidArgument"),
        (None, {"x": X.astype("d")}, "InvalidArgument"),
        (None, {"x": X[0]}, "InvalidArgument"),
        (None, {"i": INDICES + 5}, "InvalidArgument"),
    ],
)
def test_bad_input_raises_what_callers_catch(ort, path, outputs, change, name):
    session = ort.InferenceSession(path)
    with pytest.raises(exception(ort, name)):
        session.run(outputs, FEED | change)
    with pytest.raises(ValueError, match=r"Required inputs \(\['i'\]\)"):
        session.run(None, {"x": X})


def test_a_bad_model_raises_what_callers_catch(ort, tmp_path):
    (tmp_path / "junk.onnx").write_text("junk")
    unknown, own = (
        parse(f"g (float[1] x) => (float[1] y) {{ y = {op}(x) }}").SerializeToString() for op in ("Foo", "my.Foo")
    )
    cases = [
        (tmp_path / "none.onnx", "NoSuchFile"),
        (tmp_path / "junk.onnx", "InvalidProtobuf"),
        (b"junk", "InvalidProtobuf"),
    ]
    for model, name in [*cases, (unknown, "InvalidGraph"), (own, "Fail")]:
        with pytest.raises(exception(ort, name)):
            ort.InferenceSession(model)


def test_options_that_change_the_model(ort, path, tmp_path):
    options, weight = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([7]))
    options.add_free_dimension_override_by_name("n", 3)
    options.add_initializer("w", weight)
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    session = ort.InferenceSession(path, options)
    assert session.get_inputs()[0].shape == [3, None]
    np.testing.assert_equal(session.run(["y"], FEED), [7 * X])
    np.testing.assert_equal(ort.InferenceSession(tmp_path / "saved.onnx").run(["z"], FEED), [X[INDICES]])


def test_binding_reads_and_writes_the_caller_s_memory(ort, path):
    session, x, y = ort.InferenceSession(path), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("i", INDICES)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    x += 1
    session.run_with_iobinding(binding)
    np.testing.assert_equal([y, *binding.copy_outputs_to_cpu()], [2 * x, x[INDICES], 2 * x])
    z = binding.get_outputs()[0]
    assert (z.shape(), z.data_type(), z.element_type(), z.device_name()) == ([2, 2], "tensor(float)", 1, "cpu")
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([1, 1], np.float32))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_a_callback_gets_the_results_or_the_error(ort, path):
    options, replies = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(path, options)
    session.run_async(["y"], FEED, lambda *reply: replies.put(reply), "mine")
    np.testing.assert_equal(replies.get(timeout=60), ([2 * X], "mine", ""))
    session.run_async(["z"], bad := FEED | {"i": INDICES + 5}, lambda *reply: replies.put(reply), bad)
    assert replies.get(timeout=60)[2]


def test_another_thread_ends_a_run(ort):
    session, options = ort.InferenceSession(parse(FOREVER).SerializeToString()), ort.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(exception(ort, "Fail")):
        session.run(None, {"n": np.array(2**40), "x": X[0, :1]}, options)
    options.terminate = False
    assert session.run(None, {"n": np.array(0), "x": X[0, :1]}, options) == [1]


def test_what_cannot_apply_is_refused_by_name_or_gets_a_warning(path):
    with pytest.raises(nk.Error, match="register_custom_ops_library"):
        ours.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(nk.Error, match="device 'cuda'"):
        ours.OrtValue.ortvalue_from_numpy(X, "cuda")
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        assert ours.InferenceSession(path, providers=["CUDAExecutionProvider"]).get_providers() == [
            "CPUExecutionProvider"
        ]
    with pytest.raises(nk.Error, match="imported already"):
        ours.install()


def test_a_script_gets_netkiln_and_never_the_native_library(path, tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, numpy as np, onnxruntime, netkiln.onnxruntime
from onnxruntime import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile
import onnxruntime.capi._pybind_state as state
try:
    import onnxruntime.quantization
except ImportError as error:
    print(error)
assert onnxruntime is netkiln.onnxruntime and state.InvalidArgument is InvalidArgument
(y,) = InferenceSession(sys.argv[1]).run(["y"], {"x": [[4]], "i": [0, 0]})
print(y, "capi/onnxruntime" in open("/proc/self/maps").read())
""")
    command = [sys.executable, "-m", "netkiln", "compat", "--onnxruntime", tmp_path / "script.py", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.endswith("has no onnxruntime.quantization\n[[8.]] False\n"), done.stderr
