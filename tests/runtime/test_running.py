import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.formats.abi import POOL_VERSION
from netkiln.lang.targets import host

TABLE = np.random.default_rng(0).standard_normal((50, 256), np.float32)
WEIGHTS = np.random.default_rng(1).standard_normal((256, 256), np.float32) / 16


@pytest.fixture(scope="module")
def model():
    ids, mask = ops.placeholder("ids", ["batch", "length"], "int64"), ops.placeholder("mask", ["batch", "length"])
    embedded = ops.take(ops.constant(TABLE), ids, 0)
    return nk.compile(nk.Graph([ids, mask], {"y": ops.tanh(embedded @ WEIGHTS) @ WEIGHTS * mask[..., None]}), threads=2)


def feed(batch=2, length=100, seed=0):
    rng = np.random.default_rng(seed)
    return {"ids": rng.integers(0, 50, (batch, length)), "mask": rng.random((batch, length), np.float32)}


def assert_right(model, inputs):
    expected = np.tanh(TABLE[inputs["ids"]] @ WEIGHTS) @ WEIGHTS * np.asarray(inputs["mask"])[..., None]
    np.testing.assert_allclose(model.run(inputs)["y"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda f: {"ids": f["ids"]}, "'mask' is missing"),
        (lambda f: {**f, "extra": 1}, "no input named 'extra'.*'ids', 'mask'"),
        (lambda f: {"ids": f["ids"], "masks": f["mask"]}, "Did you mean 'mask'"),
        (lambda f: list(f.values()), "must be a dict"),
        (lambda f: {**f, "mask": f["mask"].astype(np.float64)}, "'mask' has type float64, but the model takes float32"),
        (lambda f: {**f, "ids": [[0.5]]}, "'ids' has type float64"),
        (lambda f: {**f, "ids": [[1], [1, 2]]}, "'ids' is not an array"),
        (lambda f: {**f, "ids": None}, "'ids' has type object"),
        (lambda f: {**f, "ids": f["ids"][0]}, r"(?s)shape \(100\).*\(batch, length\).*x\[None\]"),
        (lambda f: {**f, "ids": f["ids"][:, 1:]}, "'length' is 99 in input 'ids', but 100 in input 'mask'"),
        (lambda f: {**f, "ids": f["ids"] + 50}, "out of range for an axis of size 50"),
    ],
)
def test_bad_inputs_are_named_and_the_model_goes_on(model, change, words):
    for _ in range(2):
        with pytest.raises(nk.Error, match=words):
            model.run(change(feed()))
    assert_right(model, feed())


def test_a_wrong_layout_gets_a_hint():
    x = ops.placeholder("x", ["batch", 3, 8, 8])
    with pytest.raises(nk.Error, match=r"x\.transpose\(0, 3, 1, 2\)"):
        nk.compile(nk.Graph([x], {"y": -x})).run({"x": np.zeros((1, 8, 8, 3), np.float32)})


def read_only(array):
    array.flags.writeable = False
    return array


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        read_only,
        misaligned,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda array: array[::-1, ::2],
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: np.broadcast_to(array[:1], array.shape),
        lambda array: array[:0],
        lambda array: array[:, :0],
    ],
)
def test_unusual_arrays_just_work(model, disguise):
    assert_right(model, {name: disguise(array) for name, array in feed().items()})


@pytest.mark.parametrize("length", [2, 300])
def test_an_output_is_never_reused_while_any_view_of_it_is_held(model, length):
    view = model.run(feed(length=length))["y"][1, ::2].T
    copy = view.copy()
    for seed in range(1, 6):
        model.run(feed(length=length, seed=seed))["y"][...] = 0
        gc.collect()
    np.testing.assert_array_equal(view, copy)


def test_four_threads_share_a_model(model):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: assert_right(model, feed(1 + seed % 3, 20 + seed, seed)), range(200)))


def test_more_threads_than_cores_give_the_same_bits(model, tmp_path):
    model.save(tmp_path / "model.kiln")
    for threads in (1, 3, 16):
        other = nk.load(tmp_path / "model.kiln", threads=threads)
        for _ in range(20):
            np.testing.assert_array_equal(other.run(feed())["y"], model.run(feed())["y"])


def in_new_process(model, tmp_path, script):
    model.save(tmp_path / "model.kiln")
    start = "import os, sys, time, numpy as np, netkiln as nk\nmodel = nk.load(sys.argv[1], threads=2)\n"
    start += "def run(b=2, n=100): return model.run({'ids': np.ones((b, n), int), 'mask': np.ones((b, n), 'f')})['y']\n"
    command = [sys.executable, "-c", start + script, tmp_path / "model.kiln"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env={**os.environ, "PATH": ""})
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_forked_child_runs_while_the_parent_is_busy(model, tmp_path):
    script = """
import threading
expected = run()
def keep_busy():
    while True: run()
threading.Thread(target=keep_busy, daemon=True).start()
for _ in range(10):
    if not (child := os.fork()):
        os._exit(0 if all((run() == expected).all() for _ in range(5)) else 1)
    assert os.waitpid(child, 0)[1] == 0
print("done")
"""
    assert in_new_process(model, tmp_path, script) == "done\n"


def test_two_calls_at_once_each_have_a_worker(model, tmp_path):
    script = """
import ctypes, threading
from concurrent.futures import ThreadPoolExecutor
from netkiln.base import system
system.default_threads = lambda: 4
expected, pool = [run(2, n) for n in (100, 150)], model.executable._code.pool
pool.note_cores()
word = ctypes.c_ssize_t
Task, Parallel = ctypes.CFUNCTYPE(None, *[word] * 3), ctypes.CFUNCTYPE(None, *[word] * 5)
parallel, all_four, met = Parallel(pool.parallel), threading.Barrier(4, timeout=30), {}

@Parallel
def watched(memory, function, arguments, tasks, threads):
    caller = threading.get_ident()
    def task(*given):
        if threading.get_ident() not in met:  # each thread's first task waits until four are at work
            met[threading.get_ident()] = caller
            all_four.wait()
        Task(function)(*given)
    callback = Task(task)
    parallel(memory, ctypes.cast(callback, ctypes.c_void_p).value, arguments, tasks, threads)

pool.parallel = ctypes.cast(watched, ctypes.c_void_p).value
model = nk.load(sys.argv[1], threads=2)
results = list(ThreadPoolExecutor(2).map(run, (2, 2), (100, 150)))
assert not all_four.broken and all((a == b).all() for a, b in zip(results, expected))
print(sorted(list(met.values()).count(caller) for caller in set(met.values())))
"""
    assert in_new_process(model, tmp_path, script) == "[2, 2]\n"


def test_a_file_with_an_older_pool_does_not_hold_back_a_new_model(model, tmp_path):
    old = Path(__file__).parents[1] / "formats" / "stored" / f"version1-{host().architecture}.kiln"
    model.save(tmp_path / "new.kiln")
    script = f"""
old, model = model.executable, nk.load({str(tmp_path / "new.kiln")!r})
run()
print(old._code.pool.version, model.executable._code.pool.version)
"""
    assert in_new_process(nk.load(old), tmp_path, script) == f"1 {POOL_VERSION}\n"


def test_an_idle_model_uses_no_cpu(model, tmp_path):
    script = """
run()
for _ in range(20):  # the threads spin for a while first, which takes longer on a busy machine
    start = time.process_time()
    time.sleep(0.5)
    if (used := time.process_time() - start) < 0.01: break
print(used)
"""
    assert float(in_new_process(model, tmp_path, script)) < 0.01


def test_memory_stays_flat_over_many_shapes(model, tmp_path):
    script = """
def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
for _ in range(3): run(5, 100)
before = resident()
for n in range(500): run(1 + n % 5, 1 + n // 5)
print(resident() - before)
"""
    assert int(in_new_process(model, tmp_path, script)) < 3_000_000


def test_running_loads_neither_onnx_nor_the_compiler(model, tmp_path):
    loaded = in_new_process(model, tmp_path, "run(); print(*sys.modules)").split()
    assert "netkiln.runtime" in loaded
    assert not {"onnx", "ml_dtypes", "netkiln.compiler", "netkiln.lang", "netkiln.frontends", "typer"} & set(loaded)


def test_random_numbers_differ_between_runs_unless_seeded():
    def draws(seed):
        model = nk.compile(nk.Graph([], {"y": ops.random_uniform([1000], "float32", seed)}))
        return np.stack([model.run({})["y"] for _ in range(2)])

    first = draws(None)
    assert abs(first.mean() - 0.5) < 0.05
    assert abs(np.corrcoef(first)[0, 1]) < 0.2
    assert not np.array_equal(first, draws(None))
    np.testing.assert_array_equal(draws(7), draws(7))


def test_a_signal_during_a_call_raises_what_its_handler_raises():
    x = ops.placeholder("x", ["n", 512])
    mixed = ops.tanh(x @ ops.transpose(x, [1, 0]))
    # The output is asked for only after the product, when the signal is already waiting.
    model = nk.compile(nk.Graph([x], {"y": ops.reduce_sum(mixed @ x, 0)}), threads=1)
    model.run({"x": np.ones((1, 512), np.float32)})
    large = np.ones((3000, 512), np.float32)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        with pytest.raises(KeyboardInterrupt):
            model.run({"x": large})
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    np.testing.assert_array_equal(model.run({"x": large[:3]})["y"], np.full((1, 512), 9))


def test_an_empty_output_with_huge_axes_is_refused():
    x = ops.placeholder("x", ["n", "m"])
    model = nk.compile(nk.Graph([x], {"y": ops.broadcast_to(x[..., None], [*x.shape, x.shape[1]])}))
    with pytest.raises(nk.Error, match="too large"):
        model.run({"x": np.empty((0, 2**40), np.float32)})
    assert model.run({"x": np.ones((1, 2), np.float32)})["y"].shape == (1, 2, 2)


def test_more_inputs_and_outputs_than_one_function_checks():
    inputs = [ops.placeholder(f"x{number}", ["n", 2]) for number in range(70)]
    model = nk.compile(nk.Graph(inputs, {f"y{number}": x + inputs[0] for number, x in enumerate(inputs)}))
    results = model.run({f"x{number}": np.full((3, 2), number, np.float32) for number in range(70)})
    assert [each.tolist() for each in results.values()] == [[[number] * 2] * 3 for number in range(70)]
