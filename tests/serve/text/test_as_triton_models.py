"""Text models by Triton's routes, in ensembles and behind calls from Python models."""

import asyncio
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as grpc_client

from netkiln.serve.http.app import App
from netkiln.serve.http.routes import Routes
from netkiln.serve.settings import Settings
from tests.serve.python_models import in_event_loop, serving, until

CALL = """inputs = [pb_utils.Tensor("text_input", np.array(["Once"], object))]
r = pb_utils.InferenceRequest("", 0, inputs, ["text_output"], "chat", parameters={"max_tokens": 16, "stream": True})
"""


def generate(server, model, route="generate", **members):
    status, text = server.call("POST", f"/v2/models/{model}/{route}", json.dumps(members))
    assert status == 200, text
    return json.loads(text) if route == "generate" else [json.loads(each[6:]) for each in text.split("\n\n")[:-1]]


@pytest.mark.parametrize(
    "members",
    [
        {"text_input": "Once", "max_tokens": 16, "stop": ["never"]},
        {"text_input": "Once", "parameters": {"stream": False, "max_tokens": 16, "temperature": 0}},
        {"text_input": "Once", "sampling_parameters": '{"max_tokens": 16}', "stream": True},
    ],
)
def test_generate(texts, greedy, members):
    reply = generate(texts, "chat", id="7", **members)
    assert (reply["id"], reply["text_output"], reply["finish_reason"]) == ("7", greedy("Once", 16)[0], "length")


def test_generate_stream_takes_messages(texts, greedy):
    messages = [{"role": "user", "content": "Hi"}]
    events = generate(texts, "chat", "generate_stream", messages=messages, max_tokens=20)
    assert len(events) > 1
    assert "".join(each["text_output"] for each in events) == greedy(messages, 20)[0]


@pytest.mark.parametrize(
    ("members", "words"),
    [({"text_input": "a", "beams": 2}, "no option 'beams'"), ({}, "give one of"), ({"token_ids": [260]}, "no 260")],
)
def test_a_bad_request_is_refused_before_its_stream(texts, members, words):
    status, text = texts.call("POST", "/v2/models/chat/generate_stream", json.dumps(members))
    assert (status, words in text) == (400, True)


def test_in_an_ensemble(texts, greedy):
    expected = greedy("Once", 16)[0]
    assert generate(texts, "ask", question="Once", max_tokens=16, for_another_step=1)["answer"] == expected
    events = generate(texts, "ask_streamer", "generate_stream", question="Once", max_tokens=16)
    assert len(events) > 1
    assert "".join(each["answer"] for each in events) == expected
    assert generate(texts, "ask_embed", question="a")["answer"] == generate(texts, "embed", text_input="a")["embedding"]


def test_behind_a_call_from_a_python_model(texts, greedy):
    expected = greedy("Once", 16)[0]
    assert generate(texts, "script", code=CALL + "read(r.exec())")["y"] == expected
    pieces = json.loads(generate(texts, "script", code=CALL + "json.dumps(list(map(read, r.exec(True))))")["y"])
    assert ("".join(pieces), len(pieces) > 1) == (expected, True)


def test_over_a_grpc_stream(texts, greedy):
    results, pieces = queue.SimpleQueue(), []
    with grpc_client.InferenceServerClient(texts.addresses["gRPC"]) as client:
        client.start_stream(lambda result, error: results.put(result or error), headers=texts.headers)
        prompt = grpc_client.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array(["Once"], object))
        client.async_stream_infer("chat", [prompt], parameters={"stream": True, "max_tokens": 16})
        while not pieces or not result.get_response().parameters["triton_final_response"].bool_param:  # noqa: F821
            result = results.get(timeout=60)
            pieces.append(result.as_numpy("text_output").item().decode())
    assert "".join(pieces) == greedy("Once", 16)[0]


def test_a_configuration_may_ask_for_the_graphs_own_inputs(texts, greedy):
    _, prompt, [token] = greedy("Once", 1)
    assert np.argmax(generate(texts, "tokens", input_ids=prompt)["logits"]) == token


class Caller:
    """A client of the application, which reads its stream only while `may_read` is set."""

    def __init__(self, app):
        body = {"model": "chat", "prompt": "Once", "max_tokens": 300, "ignore_eos": True, "stream": True}
        self.incoming, self.sent, self.may_read = asyncio.Queue(), [], asyncio.Event()
        self.incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        scope = {"type": "http", "headers": [], "method": "POST", "path": "/v1/completions"}
        self.task = asyncio.create_task(app(scope, self.incoming.get, self._send))

    async def _send(self, message):
        self.sent.append(message)
        if message.get("more_body"):
            await self.may_read.wait()

    async def text(self):
        self.may_read.set()
        await self.task
        events = b"".join(each.get("body", b"") for each in self.sent).split(b"\n\n")[:-2]
        return "".join(json.loads(each[6:])["choices"][0]["text"] for each in events)


@in_event_loop
async def test_a_client_that_stops_reading_or_hangs_up_frees_its_place_and_overload_gets_429(peers):
    async with serving(peers[0], load=["chat"], max_generations=2) as core:
        app, model = App(Routes(core).find, Settings(None, None, None)), core.catalog.find("chat")
        figures, expected = model.statistics.generation, await Caller(app).text()
        slow, leaving = Caller(app), Caller(app)
        await until(lambda: figures.waiting == 2 and len(slow.sent) == len(leaving.sent) == 2)
        assert (figures.running, figures.running_bytes) == (0, 0)
        refused = Caller(app)
        await refused.task
        assert refused.sent[0]["status"] == 429
        leaving.incoming.put_nowait({"type": "http.disconnect"})
        await until(lambda: model.statistics.failures["CANCELED"] == 1)
        assert await slow.text() == expected
        assert (model.is_busy, app.unread.held) == (False, 0)
