"""Streams, and messages that Triton's Python client would not send."""

import queue
import threading

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc

from netkiln.serve.grpc.stream import WINDOW_REQUESTS
from tests.serve.transports.servers import message, wait_until


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.addresses["gRPC"], [("grpc.max_receive_message_length", -1)]) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def through(gate):
    return message("gate", np.array([[bytes(gate)]], object))


@pytest.fixture
def stream(server):
    results = queue.Queue()
    with triton.InferenceServerClient(server.addresses["gRPC"]) as client:
        client.start_stream(lambda result, error: results.put(result or error))

        def send(model, x, **options):
            client.async_stream_infer(
                model, [triton.InferInput("x", x.shape, "INT32").set_data_from_numpy(x)], **options
            )

        yield send, lambda: results.get(timeout=120)


def test_interleaved_sequences_come_back_in_order(stream):
    send, receive = stream
    for step in range(20):
        for key in (1, 2, 3):
            send("total", np.int32([[key]]), sequence_id=key, sequence_start=step == 0, sequence_end=step == 19)
    totals = [receive().as_numpy("y").item() for _ in range(60)]
    assert totals == [key * step for step in range(1, 21) for key in (1, 2, 3)]


def test_a_decoupled_model_sends_an_empty_final_response_only_on_request(stream):
    send, receive = stream
    send("zeros", np.int32([1, 2]), request_id="a")
    send("zeros", np.int32([]), request_id="b")
    send("zeros", np.int32([3]), request_id="c", enable_empty_final_response=True)
    responses = [receive().get_response() for _ in range(4)]
    assert [
        (each.id, [output.shape[0] for output in each.outputs], each.parameters["triton_final_response"].bool_param)
        for each in responses
    ] == [("a", [1], False), ("a", [2], False), ("c", [3], False), ("c", [], True)]


def test_an_error_keeps_its_place_and_ends_the_stream_only_on_request(stub):
    requests = [message(model, np.float32([[1, 2, 3]]), str(n)) for n, model in enumerate(["scores", "absent"] * 2)]
    responses = [
        (each.infer_response.id, "absent" in each.error_message) for each in stub.ModelStreamInfer(iter(requests))
    ]
    assert responses == [("0", False), ("1", True), ("2", False), ("3", True)]
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        list(stub.ModelStreamInfer(iter(requests), metadata=[("triton_grpc_error", "true")]))


def test_a_stream_reads_no_further_than_its_window(server, stub, gate):
    before = server.metric("request_success", "scores")
    requests = [through(gate), *[message("scores", np.float32([[1, 2, 3]]))] * (WINDOW_REQUESTS + 50)]
    responses = stub.ModelStreamInfer(iter(requests))
    wait_until(lambda: server.metric("request_success", "scores") >= before + WINDOW_REQUESTS - 1)
    assert server.metric("request_success", "scores") == before + WINDOW_REQUESTS - 1
    gate.with_suffix(".open").touch()
    assert [each.error_message for each in responses] == [""] * len(requests)


@pytest.mark.parametrize("is_stream", [False, True])
def test_cancelling_takes_a_request_out_of_the_queue(server, stub, gate, is_stream):
    first = stub.ModelInfer.future(through(gate))
    wait_until(gate.with_suffix(".reached").exists)
    unwanted, is_over = through(gate.with_name("unwanted")), threading.Event()

    def stay_open():
        yield unwanted
        is_over.wait()

    call = stub.ModelStreamInfer(stay_open()) if is_stream else stub.ModelInfer.future(unwanted)
    wait_until(lambda: server.metric("pending_request_count", "gate") == 1)
    call.cancel()
    is_over.set()
    wait_until(lambda: server.metric("pending_request_count", "gate") == 0)
    gate.with_suffix(".open").touch()
    assert first.result().outputs and not gate.with_name("unwanted.reached").exists()


def test_a_call_with_no_message_or_no_such_method_is_refused(channel):
    with pytest.raises(grpc.RpcError, match="has no ModelInferRequest"):
        channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")(iter([]))
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        channel.unary_unary("/inference.GRPCInferenceService/NoSuchMethod")(b"")


def test_a_message_over_the_limit_is_refused(stub):
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        stub.ModelInfer(message("scores", np.zeros((10**5, 3), np.float32)))


def typed(datatype, shape, raw=(), **contents):
    tensor = {"name": datatype, "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(model_name="echo", inputs=[tensor], raw_input_contents=raw)


def test_typed_contents(stub):
    assert stub.ModelInfer(typed("INT8", [1, 2], int_contents=[-1, 7])).raw_output_contents == [b"\xff\x07"]
    assert stub.ModelInfer(typed("BYTES", [1, 1], bytes_contents=[b"a"])).raw_output_contents == [b"\1\0\0\0a"]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (typed("INT8", [1, 2], int_contents=[1, 300]), "300 is out of range for INT8"),
        (typed("INT8", [1, 1], fp32_contents=[1]), "must be in int_contents"),
        (typed("FP16", [1, 1], fp32_contents=[1]), "must be in raw_input_contents"),
        (typed("FP32", [2**20, 2**20], fp32_contents=[1]), "1 values"),
        (typed("FP32", [2**62, 0], raw=[b""]), "too large"),
        (typed("FP32", [-1, -1], raw=[b"1234"]), "whole numbers"),
        (typed("FP32", [1, 1], raw=[b"1234"] * 2), "every input's data or none"),
        (typed("FP33", [1, 1]), "no datatype"),
    ],
)
def test_a_bad_tensor_is_refused(stub, request_, cause):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(request_)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT and cause in caught.value.details()


def test_bytes_that_are_no_message_are_refused(channel):
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")


def test_the_standard_health_check(channel):
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
