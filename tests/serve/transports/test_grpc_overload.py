"""More calls than the server takes, with its limits made small."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import uvloop
from tritonclient.grpc import service_pb2, service_pb2_grpc

from netkiln.serve.core import Core
from netkiln.serve.grpc import intake, listener
from netkiln.serve.options import Options
from netkiln.serve.settings import Settings
from tests.serve.transports.servers import message, wait_until, write_repository

SCORES = message("scores", np.float32([[1, 2, 3]]))


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    repository = write_repository(tmp_path_factory.mktemp("models"), "stuck", "scores", "zeros")
    return Core(Options([repository], exit_timeout_seconds=1))


@pytest.fixture(scope="module")
def bound():
    return socket.create_server(("127.0.0.1", 0))


@pytest.fixture(scope="module")
def server(core, bound):
    return listener.Listener(core, Settings(None, None, None), bound, None, 1)


@pytest.fixture
def unread(server):
    yield server._unread
    wait_until(lambda: server._unread.held == 0)


@pytest.fixture(scope="module")
def channel(core, bound, server):
    has_started, is_over = threading.Event(), threading.Event()
    address = f"127.0.0.1:{bound.getsockname()[1]}"

    async def serve():
        await core.start()
        await server.start()
        has_started.set()
        await asyncio.to_thread(is_over.wait)
        await core.stop()
        await server.stop()

    thread = threading.Thread(target=uvloop.run, args=[serve()], daemon=True)
    thread.start()
    assert has_started.wait(120)
    with grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0)]) as opened:
        yield opened
    is_over.set()
    thread.join()


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


@contextmanager
def slow_calls(channel, count):
    """Their messages come when the block ends, and must still be answered."""
    infer, may_send = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer"), threading.Event()

    def late():
        may_send.wait()
        yield SCORES.SerializeToString()

    calls = [infer.future(late(), timeout=120) for _ in range(count)]
    try:
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"")  # so the server has seen them
        yield calls
    finally:
        may_send.set()
    assert all(call.cancelled() or service_pb2.ModelInferResponse.FromString(call.result()).outputs for call in calls)


def test_calls_past_the_limit_are_refused_but_probes_are_not(stub, gate, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CALLS", 100)
    request = message("stuck", np.array([bytes(gate)], object))
    calls = [stub.ModelInfer.future(request, timeout=120) for _ in range(150)]
    wait_until(lambda: sum(call.done() for call in calls) >= 50)
    assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
    gate.with_suffix(".open").touch()
    assert sum(call.code() == grpc.StatusCode.OK for call in calls) == 100


def test_a_call_that_gets_no_turn_to_be_read_is_refused(channel, stub, monkeypatch):
    monkeypatch.setattr(intake, "TURN_SECONDS", 1000)
    with slow_calls(channel, intake.READ_AT_ONCE) as calls:
        with monkeypatch.context() as patch, pytest.raises(grpc.RpcError, match="more data than it can read"):
            patch.setattr(intake, "WAIT_SECONDS", 0)
            stub.ModelInfer(SCORES, timeout=120)
        calls[0].cancel()
        assert stub.ModelInfer(SCORES, timeout=120).outputs


def test_slow_senders_do_not_hold_up_the_others(channel, stub, monkeypatch):
    monkeypatch.setattr(intake, "TURN_SECONDS", 0)
    monkeypatch.setattr(intake, "WAIT_SECONDS", 1000)
    with slow_calls(channel, 2 * intake.READ_AT_ONCE):
        assert stub.ModelInfer(SCORES, timeout=120).outputs


def test_a_client_that_does_not_read_is_cut_off(core, stub, unread, monkeypatch):
    monkeypatch.setattr(unread, "_limit", 2**20)
    statistics = core.catalog.find("zeros", "").statistics
    responses = stub.ModelStreamInfer(iter([message("zeros", np.full(80, 2**16, np.int32))]), timeout=120)
    wait_until(lambda: statistics.success.count + statistics.fail.count)
    with pytest.raises(grpc.RpcError, match="unread"):
        list(responses)


def test_a_stalled_client_gives_way_when_its_room_is_needed(stub, unread, monkeypatch):
    monkeypatch.setattr(unread, "_limit", 2**21)
    monkeypatch.setattr(listener, "STALL_SECONDS", 0)
    stalled = []
    for _ in range(3):
        stalled.append(stub.ModelStreamInfer(iter([message("zeros", np.int32([240_000]))]), timeout=120))
        stalled[-1].initial_metadata()
    for responses in stalled:
        with pytest.raises(grpc.RpcError):
            list(responses)


def test_a_stream_answers_a_request_that_does_not_fit_in_memory(stub, monkeypatch):
    def run_out(message):
        raise MemoryError

    monkeypatch.setattr("netkiln.serve.grpc.stream.read_request", run_out)
    (response,) = stub.ModelStreamInfer(iter([SCORES]), timeout=60)
    assert "too large for the server" in response.error_message
