import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import netkiln as nk
from netkiln.compat.tvm import arrays, building, graph_runtime, reflection, rpc
from netkiln.compat.tvm.names import MODULES

sym = SimpleNamespace(**MODULES["nnvm.sym"])
x = sym.Variable("x")
X = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 4, 4)).astype(np.float32)


def run(symbol, params=None, **inputs):
    shapes = {name: each.shape for name, each in inputs.items()}
    graph, lib, _ = building.build(symbol, "llvm", shapes, str(inputs["x"].dtype), params)
    module = graph_runtime.create(graph, lib, arrays.cpu())
    module.run(**inputs)
    return [module.get_output(each).asnumpy() for each in range(module.get_num_outputs())]


def windows(data, size, stride=1):
    return sliding_window_view(data, (size, size), (2, 3))[:, :, ::stride, ::stride]


def padded(data, fill=0):
    return np.pad(data, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)


def test_operators_agree_with_numpy():
    last, flat = sym.transpose(x, axes=(0, 2, 3, 1)), sym.flatten(data=x)
    rounded_up = {"pool_size": (2, 2), "strides": (3, 3), "padding": (1, 1), "ceil_mode": True}

    def beyond(fill):
        """The last window has only padding, and NNVM keeps it."""
        return np.pad(X, [(0, 0), (0, 0), (1, 3), (1, 3)], constant_values=fill)

    cases = [
        ((2 - x) * x / 4 + np.float32(3) / x - (-x) ** 2, (2 - X) * X / 4 + 3 / X - X**2),
        (sym.sqrt(sym.exp(x)) + sym.log(x) * sym.tanh(x), np.sqrt(np.exp(X)) + np.log(X) * np.tanh(X)),
        (sym.leaky_relu(x - 1) + sym.relu(x - 1), np.where(X < 1, (X - 1) / 4, 2 * (X - 1))),
        (sym.cast(sym.clip(sym.dropout(x) * 9, a_min=6, a_max=12), dtype="int8"), (X * 9).clip(6, 12).astype(np.int8)),
        (sym.softmax(x, axis=1), np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        (sym.sum(x), X.sum()[None]),
        (sym.max(x, axis=1, exclude=True), X.max((0, 2, 3))),
        (sym.broadcast_sub(x, sym.mean(x, axis=(0, -1), keepdims=True)), X - X.mean((0, 3), keepdims=True)),
        (sym.reshape(x, shape=(0, -1, 2)), X.reshape(2, -1, 2)),
        (sym.reshape(x, shape=(-3, -2)), X.reshape(6, 4, 4)),
        (sym.reshape(x, shape=(2, 0, -4, -1, 2, -2, 1)), X.reshape(2, 3, 2, 2, 4, 1)),
        (sym.squeeze(sym.sum(x, keepdims=True)), X.sum()[None]),
        (sym.max_pool2d(x, **rounded_up), windows(beyond(-np.inf), 2, 3).max((4, 5))),
        (
            sym.avg_pool2d(x, **rounded_up),
            windows(beyond(0), 2, 3).sum((4, 5)) / np.float32([1, 2, 1])[:, None] / np.float32([1, 2, 1]),
        ),
        (sym.avg_pool2d(x, **rounded_up, count_include_pad=True), windows(beyond(0), 2, 3).mean((4, 5))),
        (sym.expand_dims(x, axis=-1, num_newaxis=2), X[..., None, None]),
        (sym.concatenate(x, x + 1), np.concatenate([X, X + 1], 1)),
        (sym.matmul(flat, flat, transpose_b=True), X.reshape(2, -1) @ X.reshape(2, -1).T),
        (sym.max_pool2d(x, pool_size=(2, 2), strides=(2, 2)), windows(X, 2, 2).max((4, 5))),
        (sym.avg_pool2d(x, pool_size=(3, 3), padding=(1, 1)), np.nanmean(windows(padded(X, np.nan), 3), (4, 5))),
        (sym.squeeze(sym.global_avg_pool2d(last, layout="NHWC")), X.mean((2, 3))),
    ]
    for actual, (_, expected) in zip(run(sym.Group([each for each, _ in cases]), x=X), cases, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("compiled_in", [True, False])
def test_layers_make_their_own_variables(compiled_in):
    net = sym.conv2d(x, channels=5, kernel_size=(3, 3), padding=(1, 1), use_bias=False, name="conv")
    net = sym.dense(sym.flatten(sym.batch_norm(net, name="bn")), units=2, name="fc")
    shapes = {"conv_weight": (5, 3, 3, 3), "fc_weight": (2, 80), "fc_bias": (2,)}
    shapes |= {f"bn_{name}": (5,) for name in ("gamma", "beta", "moving_mean", "moving_var")}
    assert sorted(net.list_input_names()) == sorted(["x", *shapes])
    noise = np.random.default_rng(1)
    p = {name: noise.uniform(0.1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    graph, lib, left = building.build(net, shape={"x": X.shape}, params=p if compiled_in else None)
    module = graph_runtime.create(graph.json(), lib, arrays.cpu())
    module.load_params(arrays.save_param_dict(left if compiled_in else p))
    module.set_input(0, X.astype(np.float64))
    module.run()
    y = np.einsum("nchwij,ocij->nhwo", windows(padded(X), 3), p["conv_weight"])
    y = (y - p["bn_moving_mean"]) / np.sqrt(p["bn_moving_var"] + 1e-5) * p["bn_gamma"] + p["bn_beta"]
    expected = y.transpose(0, 3, 1, 2).reshape(2, -1) @ p["fc_weight"].T + p["fc_bias"]
    np.testing.assert_allclose(module.get_output(0, arrays.empty((2, 2))).asnumpy(), expected, rtol=1e-5)


def test_channels_last_convolution():
    kernel = np.random.default_rng(2).random((2, 2, 3, 5), np.float32)
    options = {"layout": "NHWC", "kernel_layout": "HWIO", "use_bias": False}
    net = sym.conv2d(x, sym.Variable("w"), channels=5, kernel_size=(2, 2), strides=(2, 2), **options)
    (actual,) = run(net, {"w": arrays.array(kernel)}, x=X.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(actual, np.einsum("nchwij,ijco->nhwo", windows(X, 2, 2), kernel), rtol=1e-5)


def test_a_number_takes_the_type_of_the_tensor():
    np.testing.assert_array_equal(run(x + 1.5, x=np.int8([1, 127]))[0], np.int8([2, -128]), strict=True)


def fresh_module():
    return graph_runtime.create(*building.build(x + 1, shape={"x": (2,)})[:2], arrays.cpu())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: building.build(x + 1), "'x' needs a shape"),
        (lambda: sym.dense(x, unit=3), "nnvm.sym.dense: .*units"),
        (lambda: sym.relu(X), "takes symbols"),
        (lambda: run(sym.dense(x, units=3, name="fc"), {"fc_weight": X}, x=X), "in 'fc': 'fc_weight' has shape"),
        (lambda: run(sym.global_max_pool2d(x, layout="NCHW8c"), x=X), "layout 'NCHW8c' is not provided"),
        (lambda: fresh_module().run(), "input 'x' is missing"),
        (lambda: fresh_module().set_input("y", X), "no input named 'y'"),
        (lambda: fresh_module().set_input("x", X), "input 'x': cannot copy"),
        (lambda: fresh_module().get_output(0), "no outputs until"),
        (lambda: graph_runtime.create('{"nodes": []}', None, arrays.cpu()), "not built under netkiln compat"),
        (lambda: rpc.LocalSession().upload(b"data", "../a.o"), "plain file name"),
        (lambda: rpc.LocalSession().load_module("a.o"), "has not been uploaded"),
        (lambda: rpc.connect("127.0.0.1", "ninety"), "must have the form tcp://host"),
        (lambda: reflection.node("IntImm"), "does not provide nodes of type 'IntImm'"),
        (lambda: reflection.load_json("[1"), "not what tvm.save_json writes"),
        (lambda: reflection.load_json('{"root":0,"nodes":[{"type_key":"Array","data":[0]}],"b64ndarrays":[]}'), "not"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(nk.Error, match=message):
        mistake()


def test_a_module_is_an_object_file_that_belongs_to_its_graph(tmp_path):
    graph, lib, _ = building.build(x + 1, "llvm -mtriple=powerpc-linux-gnu", {"x": (2,)})
    lib.save(path := tmp_path / "lib.o")
    header = path.read_bytes()
    assert header[:6] == b"\x7fELF\x01\x02" and header[16:20] == b"\x00\x01\x00\x14"  # relocatable, for PowerPC
    path.write_bytes(header[:-1])
    with pytest.raises(nk.Error, match="not the one that was built with this graph"):
        graph_runtime.create(graph, building.load_module(path), arrays.cpu())


def test_json_shares_an_array_only_if_it_is_the_same_one():
    first, equal = arrays.array(X), arrays.array(X)
    named = {"a": first, "b": first, "c": equal}
    text = reflection.save_json([reflection.node("NDArrayWrapper", name=k, array=v) for k, v in named.items()])
    document = json.loads(text)
    assert len(document["b64ndarrays"]) == 2
    assert document["nodes"][document["root"]] == {"type_key": "Array", "data": [2, 3, 4]}
    a, b, c = reflection.load_json(text)
    assert a.array.same_as(b.array) and not a.array.same_as(c.array) and c.name == "c"
    np.testing.assert_array_equal(c.array.asnumpy(), X, strict=True)


def test_the_manual_s_script_runs_on_a_big_endian_board(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/tvm.md").read_text()
    (tmp_path / "deploy.py").write_text(re.search(r"```py\n(.*?)```", manual, re.DOTALL)[1])
    monkeypatch.setenv("NETKILN_TOKEN", os.urandom(16).hex())
    netkiln = [sys.executable, "-m", "netkiln"]
    command = [*netkiln, "agent", "--port", "0", "--launcher", "qemu-ppc"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as agent:
        try:
            port = re.search(r"127\.0\.0\.1:(\d+)", agent.stdout.readline())[1]
            output = subprocess.check_output([*netkiln, "compat", tmp_path / "deploy.py", "127.0.0.1", port], text=True)
        finally:
            agent.terminate()
    assert output == "[[7. 7.]]\n"
