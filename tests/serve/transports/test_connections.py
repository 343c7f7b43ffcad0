"""What a connection does with the bytes of its client, however they are cut, and with a client that stalls."""

import asyncio
import gzip
import http.client
import json
import socket
from contextlib import asynccontextmanager, closing, suppress

import pytest
import uvicorn
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from netkiln.serve.core import Core
from netkiln.serve.http import listener
from netkiln.serve.http.app import App
from netkiln.serve.http.connection import IDLE_CHECKS
from netkiln.serve.http.routes import Routes
from netkiln.serve.options import Options
from netkiln.serve.settings import Settings
from tests.serve.transports.servers import json_request, wait_until, write_repository

SETTINGS = Settings(None, None, None)


def post(body, model="scores", fields=""):
    return f"POST /v2/models/{model}/infer HTTP/1.1\r\n{fields}Content-Length: {len(body)}\r\n\r\n".encode() + body


def in_chunks(body, model="scores"):
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head.encode() + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)


# Each way to send a body, and the status that it earns. Some take the shortcut, and some go through ASGI.
WAYS = [
    (post, 200),
    (lambda body: post(body, fields="Accept-Encoding: gzip\r\n"), 200),
    (lambda body: post(body + b" " * 60_000), 200),
    (lambda body: post(body + b" " * 70_000), 200),
    (lambda body: post(gzip.compress(body), fields="Content-Encoding: gzip\r\n"), 200),
    (in_chunks, 200),
    (lambda body: post(body[:-1]), 400),
    (lambda body: post(body, "absent"), 404),
    (lambda body: b"GET /v2/models/scores/infer HTTP/1.1\r\n\r\n", 405),
]


def connect(server):
    host, port = server.addresses["HTTP"].split(":")
    connection = socket.create_connection((host, port), 120)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def read_reply(stream):
    status, headers = int(stream.readline().split()[1]), http.client.parse_headers(stream)
    body = stream.read(int(headers["content-length"]))
    return status, json.loads(gzip.decompress(body) if headers["content-encoding"] else body)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(WAYS), min_size=1, max_size=8), st.lists(st.integers(1, 300)), st.booleans())
def test_replies_keep_their_order_however_requests_are_cut(server, ways, cuts, is_pipelined):
    requests = [(way(json_request([[number, 0, 0]])), status, number) for number, (way, status) in enumerate(ways)]
    with connect(server) as connection, connection.makefile("rb") as stream:
        for group in [requests] if is_pipelined else [[each] for each in requests]:
            data = b"".join(text for text, _, _ in group)
            for cut in [*cuts, len(data)]:
                connection.sendall(data[:cut])
                data = data[cut:]
            for _, expected, number in group:
                status, reply = read_reply(stream)
                assert status == expected
                assert reply["outputs"][0]["data"][0] == number if status == 200 else reply["error"]


@pytest.mark.parametrize("change", [(b"HTTP/1.1", b"HTTP/1.0"), (b"Content-", b"Connection: close\r\nContent-")])
def test_a_client_may_ask_for_the_connection_to_end(server, change):
    with connect(server) as connection, connection.makefile("rb") as stream:
        connection.sendall(post(json_request([[1, 2, 3]])).replace(*change))
        assert read_reply(stream)[0] == 200 and stream.read() == b""


def test_a_small_request_may_have_a_large_compressed_reply(server):
    with connect(server) as connection, connection.makefile("rb") as stream:
        connection.sendall(post(json_request([10**5], "INT32"), "counting", "Accept-Encoding: gzip\r\n") * 2)
        assert [read_reply(stream)[1]["outputs"][0]["data"] for _ in range(2)] == [list(range(10**5))] * 2


@pytest.mark.parametrize("way", [post, in_chunks])
def test_a_hang_up_cancels_a_request_that_has_another_behind_it(server, gate, way):
    with closing(server.connect()) as first:
        first.request("POST", "/v2/models/gate/infer", json_request([[str(gate)]], "BYTES"))
        wait_until(gate.with_suffix(".reached").exists)
        with connect(server) as leaver:
            leaver.sendall(way(json_request([["unwanted"]], "BYTES"), "gate") + post(b"{}")[:-1])
            wait_until(lambda: server.metric("pending_request_count", "gate") == 1)
        wait_until(lambda: server.metric("pending_request_count", "gate") == 0)
        gate.with_suffix(".open").touch()
        assert first.getresponse().status == 200


@asynccontextmanager
async def application(folder, *models):
    core = Core(Options([write_repository(folder, *models)], exit_timeout_seconds=1))
    await core.start()
    try:
        with socket.create_server(("127.0.0.1", 0)) as bound:
            async with asyncio.timeout(120):
                yield App(Routes(core).find, SETTINGS), bound
    finally:
        await core.stop()


async def sent(bound, data):
    client = socket.create_connection(bound.getsockname())
    client.sendall(data)
    return await asyncio.open_connection(sock=client)


def test_stalled_and_idle_clients_are_dropped_but_not_those_who_wait(tmp_path, gate, monkeypatch):
    monkeypatch.setattr(listener, "STALL_SECONDS", 0.1)
    good, slow = json_request([1], "INT32"), json_request([str(gate)], "BYTES")
    huge = json_request([5 * 10**6], "INT32", parameters={"binary_data_output": True})
    stalls = [b"", b"POST /v2", post(good, "counting")[:-1], in_chunks(good, "counting")[:-9], post(huge, "counting")]

    async def run():
        async with application(tmp_path / "models", "counting", "stuck") as (app, bound):
            server = listener.Listener(app, bound, None, 1)
            await server.start()
            patient = [await sent(bound, way(slow, "stuck")) for way in (post, in_chunks)]
            idle, stalled = await sent(bound, post(good, "counting")), [await sent(bound, each) for each in stalls]
            assert (await idle[0].read()).startswith(b"HTTP/1.1 200")  # which returns when the server hangs up
            while len(server.server_state.connections) > len(patient):
                await asyncio.sleep(0.01)
            for reader, _ in stalled:
                with suppress(ConnectionError):
                    assert len(await reader.read()) < 4 * 5 * 10**6
            for connection in list(server.server_state.connections) * 2 * IDLE_CHECKS:
                connection.end_if_stalled()
            gate.with_suffix(".open").touch()
            assert [await reader.readline() for reader, _ in patient] == [b"HTTP/1.1 200 OK\r\n"] * 2
            for _, writer in [*patient, idle, *stalled]:
                writer.close()
            await server.stop()
            assert app.room == SETTINGS.max_held_bytes

    uvloop.run(run())


def test_a_slow_reader_of_a_large_reply_has_not_stalled(tmp_path):
    async def run():
        async with application(tmp_path, "counting") as (app, bound):
            server = listener.Listener(app, bound, None, 1)
            await server.start()
            request = post(json_request([2**24], "INT32", parameters={"binary_data_output": True}), "counting")
            reader, writer = await sent(bound, request)
            for _ in range(4):
                await reader.readexactly(2**24)  # more than the system's buffers hold
                await asyncio.sleep(0.02)
                for connection in server.server_state.connections:
                    connection.end_if_stalled()
            writer.close()
            await server.stop()
            assert (app.room, app.unread.held) == (SETTINGS.max_held_bytes, 0)

    uvloop.run(run())


def test_the_application_runs_under_a_prefix_on_any_asgi_server(tmp_path):
    async def run():
        async with application(tmp_path, "counting") as (app, bound):
            server = uvicorn.Server(uvicorn.Config(app, http="h11", root_path="/prefix", log_config=None))
            serving = asyncio.create_task(server.serve([bound]))
            request = post(json_request([3], "INT32"), "counting", "Host: test\r\nConnection: close\r\n")
            reader, writer = await sent(bound, request)
            assert b'"data":[0,1,2]' in await reader.read()
            writer.close()
            server.should_exit = True
            await serving

    uvloop.run(run())
