"""Triton's extensions, through its own clients."""

import http.server
import json
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from tritonclient.utils import InferenceServerException, shared_memory

from netkiln.serve.http.aside import ASIDE_BYTES
from tests.serve.python_models import write
from tests.serve.transports.servers import json_request, serving, wait_until, write_repository

CLIENTS = {"HTTP": tritonclient.http, "gRPC": tritonclient.grpc}


@pytest.fixture(scope="module")
def spans():
    """What a collector has been sent, and its port."""
    found = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            found.extend(span for each in sent.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield found, collector.server_port
        collector.shutdown()


@pytest.fixture(scope="module")
def extended(tmp_path_factory, spans):
    folder = tmp_path_factory.mktemp("extended")
    write_repository(folder / "models", "echo", "seen", "zeros")
    write(folder / "models", "script")
    write(folder / "models", "callee")
    tracing = ["mode=opentelemetry", "rate=0", "level=TIMESTAMPS", "opentelemetry,bsp_schedule_delay=10"]
    tracing.append(f"opentelemetry,url=http://127.0.0.1:{spans[1]}/v1/traces")
    flags = ["--allow-client-shm", "--http-header-f=^x-my", "--grpc-header-forward", "my-", "--rate-limit=off"]
    flags += [f"--trace-config={each}" for each in tracing]
    with serving(folder / "log", "--model-repo", folder / "models", *flags) as server:
        yield server


@pytest.fixture(params=CLIENTS)
def triton(request, extended):
    module = CLIENTS[request.param]
    with module.InferenceServerClient(extended.addresses[request.param]) as client:
        yield module, client
        client.unregister_system_shared_memory()


@pytest.fixture
def region():
    key = f"/netkiln-test-{uuid.uuid4()}"
    handle = shared_memory.create_shared_memory_region("r", key, 256)
    yield key, handle
    open(f"/dev/shm{key}", "a").close()  # a test may have removed it
    shared_memory.destroy_shared_memory_region(handle)


def through_region(triton, datatype="FP32", nbytes=16, room=64):
    module, client = triton
    given, wanted = module.InferInput(datatype, [2, 2], datatype), module.InferRequestedOutput(f"{datatype}_")
    given.set_shared_memory("r", nbytes)
    wanted.set_shared_memory("r", room, 100)
    other = module.InferInput("INT8", [1, 1], "INT8").set_data_from_numpy(np.int8([[5]]))
    result = client.infer("echo", [given, other], outputs=[wanted, module.InferRequestedOutput("INT8_")])
    assert result.as_numpy("INT8_").tolist() == [[5]]


def test_tensors_pass_through_shared_memory(triton, region):
    (key, handle), x = region, np.float32([[1, 2], [3, 4]])
    triton[1].register_system_shared_memory("r", key, 200, offset=8)
    assert key in str(triton[1].get_system_shared_memory_status())
    shared_memory.set_shared_memory_region(handle, [x], offset=8)
    through_region(triton)
    assert shared_memory.get_contents_as_numpy(handle, np.float32, [2, 2], 108).tolist() == x.tolist()
    words = np.array([[b"a", b""], [b"bc", b"d"]], object)
    shared_memory.set_shared_memory_region(handle, [tritonclient.utils.serialize_byte_tensor(words)], offset=8)
    through_region(triton, "BYTES", 20)
    assert shared_memory.get_contents_as_numpy(handle, np.object_, [2, 2], 108).tolist() == words.tolist()


def test_a_region_is_checked_at_every_use(triton, region):
    key, client = region[0], triton[1]

    def refused(words, action=lambda: through_region(triton)):
        with pytest.raises(InferenceServerException, match=words):
            action()

    refused("Unable to find")
    refused("has 256 bytes, but needs 257", lambda: client.register_system_shared_memory("r", key, 257))
    refused("a name such as", lambda: client.register_system_shared_memory("r", f"/../shm{key}", 1))
    client.register_system_shared_memory("r", key, 256)
    refused("registered already", lambda: client.register_system_shared_memory("r", key, 256))
    refused("takes 16 bytes, but", lambda: through_region(triton, room=8))
    refused("ends at byte 300", lambda: through_region(triton, room=200))
    os.truncate(f"/dev/shm{key}", 8)
    refused("has 8 bytes")
    os.truncate(f"/dev/shm{key}", 256)
    through_region(triton)
    os.unlink(f"/dev/shm{key}")
    refused("No such file")


def test_shared_memory_is_off_unless_asked_for(server, region):
    body = json.dumps({"key": region[0], "byte_size": 1})
    status, text = server.call("POST", "/v2/systemsharedmemory/region/r/register", body)
    assert (status, "--allow-client-shm" in text) == (501, True)


@pytest.mark.parametrize("route", ["infer", "generate"])
def test_headers_that_match_become_parameters(extended, route):
    body = json_request(["a"], "BYTES") if route == "infer" else '{"x": "a"}'
    reply = json.loads(extended.call("POST", f"/v2/models/seen/{route}", body, {"X-My-Id": "7", "Other": "8"})[1])
    assert (reply["outputs"][0]["data"][0] if route == "infer" else reply["y"]) == '{"X-My-Id":"7"}'


def test_grpcs_metadata_is_forwarded_too(extended):
    x = tritonclient.grpc.InferInput("x", [1], "BYTES").set_data_from_numpy(np.array(["a"], object))
    with tritonclient.grpc.InferenceServerClient(extended.addresses["gRPC"]) as client:
        assert client.infer("seen", [x], headers={"my-id": "7", "b": "8"}).as_numpy("y").item() == b'{"my-id":"7"}'


def run(server, code, **headers):
    return json.loads(server.call("POST", "/v2/models/script/generate", json.dumps({"code": code}), headers)[1])["y"]


def test_a_client_changes_what_models_log(triton, extended):
    client, mark = triton[1], uuid.uuid4()
    code = f"pb_utils.Logger.log_verbose('detail {mark}'); pb_utils.Logger.log_info('news {mark}')\n1"
    for settings in ({"log_verbose_level": 1, "log_info": False}, {"log_verbose_level": 0, "log_info": True}):
        client.update_log_settings(settings)
        run(extended, code)
    assert [line.split()[2] for line in extended.log.read_text().splitlines() if str(mark) in line] == [
        "detail",
        "news",
    ]
    for wrong in ({"log_file": "elsewhere"}, {"log_info": False, "log_format": "xml"}):
        with pytest.raises(InferenceServerException, match=list(wrong)[-1]):
            client.update_log_settings(wrong)
    assert json.loads(extended.call("GET", "/v2/logging")[1])["log_info"] is True


def test_a_trace_follows_its_request_into_the_calls_that_it_makes(extended, spans):
    identity = uuid.uuid4().hex
    code = "call('callee', '1', trace=request.trace())\nstr(request.trace().get_context())"
    assert run(extended, code) == "None"
    assert identity in run(extended, code, traceparent=f"00-{identity}-{'ab' * 8}-01")
    wait_until(lambda: sum(span.trace_id.hex() == identity for span in spans[0]) == 5)
    own = [span for span in spans[0] if span.trace_id.hex() == identity]
    names = {span.span_id: span.name for span in own} | {b"\xab" * 8: "client"}
    assert sorted((names[span.parent_span_id], span.name) for span in own) == [
        ("InferRequest", "script"),
        ("callee", "compute"),
        ("client", "InferRequest"),
        ("script", "callee"),
        ("script", "compute"),
    ]


def test_a_models_requests_are_sampled_by_rate_and_count(triton, extended):
    triton[1].update_trace_settings("script", {"trace_rate": "2", "trace_count": "2"})
    assert sum(run(extended, "str(request.trace().get_context())") != "None" for _ in range(8)) == 2
    triton[1].update_trace_settings("script", {"trace_rate": None, "trace_count": None})
    assert json.loads(extended.call("GET", "/v2/models/script/trace/setting")[1])["trace_count"] == "-1"


def test_generate_stream_gives_an_event_for_each_response(extended):
    status, text = extended.call("POST", "/v2/models/zeros/generate_stream", '{"x": [2, 1]}')
    assert (status, [json.loads(each[6:])["y"] for each in text.split("\n\n")[:-1]]) == (200, [[0, 0], 0])
    assert extended.call("POST", "/v2/models/zeros/generate", '{"x": [2, 1]}')[0] == 400


def test_large_json_is_read_aside_with_the_same_answers_and_errors(extended):
    def echo(last):
        data = [1] * ASIDE_BYTES + [last]
        status, text = extended.call("POST", "/v2/models/echo/infer", json_request([data], "INT8", name="INT8"))
        return json.loads(text)["outputs"][0]["data"] == data if status == 200 else (status, "300" in text)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(echo, [2, 300, 3])) == [True, (400, True), True]
