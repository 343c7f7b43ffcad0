"""Bad requests, limits, overload and hang-ups."""

import asyncio
import gzip
import json
import socket
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest

from netkiln.serve.http.app import App
from netkiln.serve.http.calls import Reply
from netkiln.serve.http.compression import preferred_encoding
from netkiln.serve.settings import Settings
from tests.serve.transports.servers import json_request, wait_until

INFER = "/v2/models/scores/infer"
GOOD = json_request([[1, 2, 3]])
GZIP = {"Content-Encoding": "gzip"}
FAULTS = {
    "not valid JSON": (INFER, GOOD[:-1], {}, 400),
    "empty": (INFER, b"", {}, 400),
    "not valid gzip": (INFER, GOOD, GZIP, 400),
    "ends too soon": (INFER, gzip.compress(GOOD)[:-9], GZIP, 400),
    "gzip or deflate": (INFER, GOOD, {"Content-Encoding": "br"}, 415),
    "limit of 1000000 bytes": (INFER, GOOD + b" " * 10**6, {}, 413),
    "body is over the limit": (INFER, [b" " * 10**5] * 11, {}, 413),  # in chunks, with no stated length
    "once decompressed": (INFER, gzip.compress(b" " * 10**6) * 200, GZIP, 413),
    "must be a byte count": (INFER, GOOD, {"Inference-Header-Content-Length": "-1"}, 400),
    "but the body has": (INFER, GOOD, {"Inference-Header-Content-Length": "999"}, 400),
    "'..'": ("/v2/models/../infer", GOOD, {}, 400),
    "'../scores'": ("/v2/models/%2e%2e%2fscores/infer", GOOD, {}, 400),
    "version": ("/v2/models/scores/versions/one/infer", GOOD, {}, 400),
    "nothing at": ("/v3/models", b"", {}, 404),
    "takes GET": ("/v2/health/live", b"", {}, 405),
    "web page": ("/v2/repository/models/scores/load", b"", {"Origin": "null"}, 403),
    "base64": ("/v2/repository/models/scores/load", b'{"parameters": {"file:1/a": "?"}}', {}, 400),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_gets_a_4xx_that_names_it(server, cause):
    *request, expected = FAULTS[cause]
    status, reply = server.call("POST", *request)
    assert status == expected and cause in json.loads(reply)["error"]


def test_a_raw_body_gets_a_binary_reply(server):
    x = np.float32([2, 8, 32]).tobytes()
    status, reply = server.call("POST", INFER, x, {"Inference-Header-Content-Length": "0"})
    assert status == 200 and reply.encode().endswith(b'"binary_data_size":12}}]}' + x)


def test_one_connection_serves_every_kind_of_reply(server):
    calls = [("HEAD", "/v2", 405), ("GET", "/v2/health/live", 200), ("GET", "/v2", 200), ("POST", INFER, 200)]
    with closing(server.connect()) as connection:
        for method, path, status in calls * 2:
            connection.request(method, path, GOOD if method == "POST" else None)
            response = connection.getresponse()
            assert response.status == status
            response.read()


def test_endless_headers_end_the_connection(server):
    host, port = server.addresses["HTTP"].split(":")
    with socket.create_connection((host, port), 120) as connection, suppress(ConnectionError):
        connection.sendall(b"GET /v2 HTTP/1.1\r\nName: " + b"a" * 100_000)
        assert b" 400 " in connection.recv(100)


def test_a_full_queue_refuses_and_those_who_hang_up_leave_it(server, gate):
    def through(path):
        return json_request([[str(path)]], "BYTES")

    with closing(server.connect()) as first:
        first.request("POST", "/v2/models/gate/infer", through(gate))
        wait_until(gate.with_suffix(".reached").exists)
        with ExitStack() as leavers:
            for _ in range(8):
                leaver = leavers.enter_context(closing(server.connect()))
                leaver.request("POST", "/v2/models/gate/infer", through(gate.with_name("unwanted")))
            wait_until(lambda: server.metric("pending_request_count", "gate") == 8)
            status, reply = server.call("POST", "/v2/models/gate/infer", through(gate))
            assert status == 503 and "queue" in reply
        wait_until(lambda: server.metric("pending_request_count", "gate") == 0)
        gate.with_suffix(".open").touch()
        assert first.getresponse().status == 200
    assert not gate.with_name("unwanted.reached").exists()


def test_the_bodies_in_progress_share_one_budget():
    settings, statuses = Settings(None, None, None), []
    body = bytes(settings.max_body_bytes)

    async def handle(call):
        await asyncio.sleep(0)
        return Reply()

    async def send(message):
        statuses.append(message.get("status"))

    async def call(app):
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        await app({"type": "http", "headers": [], "method": "POST", "path": "/"}, messages.get, send)

    async def overload():
        app = App(lambda *_: handle, settings)
        for _ in range(2):
            await asyncio.gather(*(call(app) for _ in range(6)))

    asyncio.run(overload())
    assert list(filter(None, statuses)) == [503, 503, 200, 200, 200, 200] * 2


@pytest.mark.parametrize(
    ("header", "encoding"),
    [(b"gzip, deflate", b"gzip"), (b"gzip;q=0.5, Deflate", b"deflate"), (b"gzip;q=0", None), (b"br, gzip;q=x", None)],
)
def test_the_preferred_encoding(header, encoding):
    assert preferred_encoding(header) == encoding
