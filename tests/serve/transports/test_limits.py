"""Replies that do not fit in memory or are not read, and more connections than there are descriptors."""

import json
import re
import resource
import socket
import ssl
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import grpc
import numpy as np
import onnx
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from netkiln.serve import memory
from netkiln.serve.http.writing import write_response
from netkiln.serve.messages import Request, Response
from netkiln.serve.protocol.wishes import Wishes
from netkiln.serve.settings import Settings
from tests.frontends.onnx_models import parse
from tests.serve.transports.servers import json_request, message, self_signed, serving, wait_until, write_repository
from tests.serve.transports.test_connections import in_chunks, post

FILL = "g (int64[1] x) => (float[n] y) { y = ConstantOfShape<value = float[1] {0.333333}>(x) }"
BINARY = {"binary_data_output": True}
MIB = 2**20
LARGE = 12 * MIB  # values, of 4 bytes
FITTING = Settings(None, None, None).max_held_bytes // (4 * LARGE)


def repository(folder):
    (folder / "fill/1").mkdir(parents=True)
    onnx.save(parse(FILL), folder / "fill/1/model.onnx")
    return write_repository(folder, "blank", "relay")


@pytest.fixture(scope="module")
def server(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("limits")
    with serving(folder / "log", repository(folder / "models")) as started:
        yield started


def open_channel(server):
    options = {"grpc.max_receive_message_length": -1, "grpc.http2.bdp_probe": 0}  # the probe would read ahead
    return grpc.insecure_channel(server.addresses["gRPC"], list(options.items()))


@pytest.fixture
def stub(server):
    with open_channel(server) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def infer(server, model, count, **members):
    with closing(server.connect()) as connection:
        connection.request("POST", f"/v2/models/{model}/infer", json_request([count], "INT64", **members))
        response = connection.getresponse()
        return response.status, response.read()


def connect(server, endpoint="HTTP"):
    host, port = server.addresses[endpoint].split(":")
    return socket.create_connection((host, port), 120)


def test_a_reply_too_large_for_memory_fails_alone(server, stub):
    pid, count = server.process.pid, 64 * MIB
    before = resource.prlimit(pid, resource.RLIMIT_AS)
    for model in ("fill", "blank", "relay"):  # so that every thread has started
        assert infer(server, model, 1)[0] == 200 and stub.ModelInfer(message(model, np.int64([1]))).outputs
    used = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_AS, (used + 7 * count, before[1]))  # room for the output, but not for a copy
    try:
        classes = {"outputs": [{"name": "y", "parameters": {"classification": 1}}]}
        for model, members in [("fill", {}), ("fill", {"parameters": BINARY}), ("fill", classes), ("relay", {})]:
            status, body = infer(server, model, count, **members)
            assert status == 500 and b"memory" in body
        with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*memory"):
            stub.ModelInfer(message("fill", np.int64([count])))
        failed, answered = stub.ModelStreamInfer(message("fill", np.int64([n])) for n in (count, 1))
        assert "memory" in failed.error_message and answered.infer_response.outputs
    finally:
        resource.prlimit(pid, resource.RLIMIT_AS, before)
    status, body = infer(server, "blank", 2**40)
    assert status == 500 and b"memory" in body
    assert infer(server, "blank", 1)[0] == 200 and "restarted" not in server.log.read_text()


def test_memory_that_is_promised_but_not_there_is_not_used(monkeypatch):
    monkeypatch.setattr(memory.system, "memory_bytes", lambda: MIB)  # a container's limit, which is already spent
    with pytest.raises(MemoryError, match="more than is free"):
        write_response(Request("m"), Response({"y": np.zeros(MIB)}), Wishes())


def test_a_reply_that_is_written_in_pieces_is_whole():
    floats = np.arange(2**17, dtype=np.float32).reshape(4, -1).T / 8
    floats[9000, 1] = np.inf
    outputs = {"few": np.int8([1]), "floats": floats, "raw": np.uint8([7, 8]), "empty": np.zeros(0, bool)}
    outputs["words"] = np.array([b'"\xc3\xa9', b"null"] * 20_000, object)
    wishes = Wishes(binary_by_output={"raw": True})
    body, length = write_response(Request("m", "1", "id"), Response(outputs), wishes)
    document = json.loads(body[:length])
    assert body[length:] == b"\7\10" and document["id"] == "id"
    assert [each["shape"] for each in document["outputs"]] == [list(each.shape) for each in outputs.values()]
    expected = [[1], floats.ravel().tolist(), None, [], ['"\xe9', "null"] * 20_000]
    assert [each.get("data") for each in document["outputs"]] == expected


def check_unread_replies(server, way, wrap=lambda connection: connection):
    with ExitStack() as clients:
        statuses = []
        for _ in range(FITTING + 2):
            client = clients.enter_context(wrap(connect(server)))
            client.sendall(way(json_request([LARGE], "INT64", parameters=BINARY), "fill"))
            statuses.append(int(client.recv(12)[-3:]))
        assert statuses == [200] * FITTING + [503] * 2
        assert infer(server, "fill", 1)[0] == 200
    wait_until(lambda: infer(server, "fill", LARGE, parameters=BINARY)[0] == 200)


@pytest.mark.parametrize("way", [post, in_chunks])
def test_unread_http_replies_count_against_a_limit(server, way):
    check_unread_replies(server, way)


def test_unread_replies_count_under_tls(tmp_path):
    certificate, key = self_signed(tmp_path, "server")
    trust = ssl.create_default_context(cafile=certificate)
    with serving(tmp_path / "log", repository(tmp_path / "m"), "--tls-cert", certificate, "--tls-key", key) as server:
        server.trust = trust
        check_unread_replies(server, post, lambda plain: trust.wrap_socket(plain, server_hostname="127.0.0.1"))


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_unread_grpc_replies_count_against_a_limit(server, stub, method):
    request, is_over = message("fill", np.int64([LARGE])), threading.Event()

    def is_answered():
        return stub.ModelInfer.future(request).code() == grpc.StatusCode.OK

    def requests():
        yield request.SerializeToString()
        is_over.wait()

    with open_channel(server) as channel:
        call, unread = channel.stream_stream(f"/inference.GRPCInferenceService/{method}"), []
        try:
            for _ in range(FITTING):
                unread.append(call(requests()))
                unread[-1].initial_metadata()  # which goes out with the reply
            with pytest.raises(grpc.RpcError, match=r"(?s)UNAVAILABLE.*unread"):
                stub.ModelInfer(request)
            refused, small = stub.ModelStreamInfer(iter([request, message("fill", np.int64([1]))]))
            assert "unread" in refused.error_message and small.infer_response.outputs
        finally:
            is_over.set()
    wait_until(is_answered)


@pytest.mark.parametrize("has_tls", [False, True])
def test_the_soft_limit_on_files_is_raised_and_probes_get_past_the_hard_one(tmp_path, has_tls):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 300))

    models = write_repository(tmp_path / "models", "blank")
    certificate, key = self_signed(tmp_path, "server")
    flags = ["--tls-cert", certificate, "--tls-key", key] * has_tls
    with serving(tmp_path / "log", models, *flags, preexec_fn=limit_files) as server:
        server.trust = ssl.create_default_context(cafile=certificate) if has_tls else None
        stated = int(re.search(r"(\d+) for HTTP", server.log.read_text())[1])
        assert stated > 64
        with ExitStack() as clients:
            admitted = [clients.enter_context(closing(server.connect())) for _ in range(stated)]
            for client in admitted:
                client.connect()
            for endpoint in ["HTTP", "HTTP", "gRPC", "metrics"] * 100:
                clients.enter_context(connect(server, endpoint))
            assert server.call("GET", "/v2/health/live")[0] == 200
            assert infer(server, "blank", 1)[0] == 503
            for client in admitted:
                client.request("POST", "/v2/models/blank/infer", json_request([1], "INT64"))
                assert client.getresponse().status == 200
        wait_until(lambda: server.call("GET", "/v2/health/live")[0] == infer(server, "blank", 1)[0] == 200)
        secure = grpc.ssl_channel_credentials(certificate.read_bytes())
        with grpc.secure_channel(server.addresses["gRPC"], secure) if has_tls else open_channel(server) as channel:
            live = service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerLive
            assert live(service_pb2.ServerLiveRequest(), wait_for_ready=True, timeout=120).live
