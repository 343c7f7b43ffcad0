"""Whatever ends a running compiled model, and what becomes of its memory and its file."""

import os
import resource
import socket
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import numpy as np
import onnx
import pytest
from tritonclient.grpc import service_pb2_grpc

import netkiln as nk
from tests.frontends.onnx_models import parse
from tests.serve.transports.servers import (
    COUNT_TO_FLOATS,
    json_request,
    message,
    port,
    serving,
    wait_until,
    write_repository,
)

LOOP = "Loop<body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) { d = Identity(c) w = Sin(v) }>"
SPIN = f'g (int64[1] x) => (float[1] y) <float[1] s = {{1}}> {{ n = Squeeze(x) y = {LOOP}(n, "", s) }}'
SPIN_TOGETHER = f"""g (int64[b, 1] x) => (float[b, 1] y) <float[1] s = {{1}}>
    {{ n = ReduceMax<keepdims = 0>(x) z = {LOOP}(n, "", s) f = Cast<to = 1>(x) y = Add(f, z) }}"""
ENDLESS = 2**46
STEP = 'step { model_name: "fill" input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } }'
BATCHED = "max_batch_size: 2 " + port("input", "x", "INT64", [1]) + port("output", "y", "FP32", [1])
EXPLICIT = ["--model-control-mode=explicit", "--load-model=*"]


def add(folder, name, text=None, config=""):
    (folder / name / "1").mkdir(parents=True, exist_ok=True)
    (folder / name / "config.pbtxt").write_text(config)
    if text:
        onnx.save(parse(text), folder / name / "1/model.onnx")
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("stopping")
    models = write_repository(folder / "models", "relay")
    add(models, "fill", SPIN, COUNT_TO_FLOATS)  # the name that `relay` calls
    add(models, "chain", config=f'platform: "ensemble" {COUNT_TO_FLOATS} ensemble_scheduling {{ {STEP} }}')
    add(models, "pairs", SPIN_TOGETHER, BATCHED + "dynamic_batching { max_queue_delay_microseconds: 600000000 }")
    add(models, "steps", SPIN_TOGETHER, BATCHED + "sequence_batching { max_sequence_idle_microseconds: 600000000 }")
    with serving(folder / "log", models, *EXPLICIT, "--exit-timeout-secs=0.1") as started:
        yield started


def infer(server, model, x, **members):
    return server.call("POST", f"/v2/models/{model}/infer", json_request(x, "INT64", **members))


def cpu_ticks(server):
    return sum(map(int, Path(f"/proc/{server.process.pid}/stat").read_text().split()[13:15]))


def wait_until_spinning(server):
    """An idle server takes minutes to use this much."""
    start = cpu_ticks(server)
    wait_until(lambda: cpu_ticks(server) > start + os.sysconf("SC_CLK_TCK") // 5)


@contextmanager
def sent(server, model, x, **members):
    with closing(server.connect()) as client:
        client.request("POST", f"/v2/models/{model}/infer", json_request(x, "INT64", **members))
        yield client


@pytest.mark.parametrize("model", ["fill", "chain", "relay"])
def test_a_hang_up_ends_the_run(server, model):
    with sent(server, model, [ENDLESS]):
        wait_until_spinning(server)
    assert infer(server, model, [3])[0] == 200


def test_a_cancelled_call_a_deadline_and_an_ended_stream_end_the_run(server):
    endless = message("fill", np.int64([ENDLESS]))
    with grpc.insecure_channel(server.addresses["gRPC"]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        for start in (lambda: stub.ModelInfer.future(endless), lambda: stub.ModelStreamInfer(iter([endless]))):
            call = start()
            wait_until_spinning(server)
            call.cancel()
            assert infer(server, "fill", [3])[0] == 200
        assert stub.ModelInfer.future(endless, timeout=0.2).code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert infer(server, "fill", [3])[0] == 200


def test_a_batch_runs_until_its_last_client_has_gone(server):
    with sent(server, "pairs", [[ENDLESS]]) as first, sent(server, "pairs", [[1]]) as second:
        wait_until_spinning(server)
        first.close()
        wait_until_spinning(server)
        with pytest.raises(BlockingIOError):
            second.sock.setblocking(False)
            second.sock.recv(1, socket.MSG_PEEK)
    assert infer(server, "pairs", [[1], [2]])[0] == 200


def test_a_sequence_ends_with_its_cancelled_step(server):
    with sent(server, "steps", [[ENDLESS]], parameters={"sequence_id": 1, "sequence_start": True}):
        wait_until_spinning(server)
    assert infer(server, "steps", [[1]], parameters={"sequence_id": 2, "sequence_start": True})[0] == 200
    assert "has ended" in infer(server, "steps", [[1]], parameters={"sequence_id": 1})[1]


def test_an_unload_ends_the_run(server):
    def threads():
        return set(os.listdir(f"/proc/{server.process.pid}/task"))

    with sent(server, "fill", [ENDLESS]) as client:
        wait_until_spinning(server)
        before = threads()
        assert server.call("POST", "/v2/repository/models/fill/unload")[0] == 200
        assert client.getresponse().status == 503
        wait_until(lambda: before - threads())
    assert server.call("POST", "/v2/repository/models/fill/load")[0] == 200


def test_a_stop_ends_the_process_though_a_thread_cannot_be_stopped(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import netkiln.runtime.executable as module\n"
        "def run(*arguments, **keywords):\n"
        "    while True: pass\n"
        "module.Executable.run = run\n"
    )
    flags = ["--exit-timeout-secs=0", "--operators", tmp_path / "stuck.py"]
    with serving(tmp_path / "log", add(tmp_path / "models", "fill", SPIN), *flags) as server:  # noqa: SIM117
        with sent(server, "fill", [1]) as client:
            wait_until_spinning(server)
            server.process.terminate()
            assert client.getresponse().status == 503
            assert server.process.wait(120) == 0


def save_table(path, value, rows):
    x = nk.ops.placeholder("x", [1], "int64")
    table = np.full(rows, value, np.float32) + np.arange(rows, dtype=np.float32) % 2
    nk.compile(nk.Graph([x], {"y": nk.ops.take(nk.ops.constant(table), x, 0)}), cache=False).save(path)


def test_memory_comes_back_after_reloads_and_an_unload(tmp_path):
    def resident():
        return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * resource.getpagesize()

    models, rows = add(tmp_path / "models", "table"), 2**25
    save_table(models / "table/1/model.kiln", 1, rows)
    with serving(tmp_path / "log", models, "--model-control-mode=explicit") as server:
        empty = resident()
        for number in range(3):
            os.utime(models / "table/1/model.kiln", (number, number))
            assert server.call("POST", "/v2/repository/models/table/load")[0] == infer(server, "table", [0])[0] == 200
        wait_until(lambda: resident() < empty + 2 * 4 * rows)
        server.call("POST", "/v2/repository/models/table/unload")
        wait_until(lambda: resident() < empty + 4 * rows)


def test_a_model_is_served_while_another_is_copied_over_it(tmp_path):
    models = add(tmp_path / "models", "table")
    served, new = models / "table/1/model.kiln", tmp_path / "new.kiln"
    save_table(served, 1, 2**18)
    save_table(new, 2, 2**18)
    with serving(tmp_path / "log", models, "--model-control-mode=poll", "--repository-poll-secs=0.02") as server:
        with served.open("wb", buffering=0) as file, new.open("rb") as source:
            for failures in (1, 2):  # the poll sees it empty, and then cut short
                wait_until(lambda: server.log.read_text().count("goes on as it was") >= failures)  # noqa: B023
                assert "[1.0]" in infer(server, "table", [2**18 - 2])[1]
                file.write(source.read(2**19 if failures == 1 else -1))
        wait_until(lambda: "[2.0]" in infer(server, "table", [0])[1])
