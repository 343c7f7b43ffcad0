"""OpenAI's own client against the server, with transformers for the right answers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from netkiln.serve.messages import ServeError
from netkiln.serve.openai import reading
from tests.checkpoints import logits_of

HELLO = [{"role": "user", "content": "Hello"}]
TEXTS = ["A cat.", "", "東京 is large", "a" * 30, "A bird"]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]


def chat(client, messages=HELLO, **options):
    return client.chat.completions.create(**{"model": "chat", "messages": messages, "max_tokens": 30, **options})


def test_the_text_models_are_listed(client):
    assert [each.id for each in client.models.list()] == ["chat", "embed", "rank", "streamer"]
    assert client.models.retrieve("embed").owned_by == "netkiln"


@pytest.mark.parametrize("model", ["chat", "streamer"])
def test_a_chat_equals_transformers_whole_or_streamed(client, greedy, model):
    text, prompt, tokens = greedy(HELLO, 30)
    whole = chat(client, model=model, temperature=0)
    assert whole.choices[0].message.content == text
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), len(tokens))
    *chunks, last = chat(client, model=model, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == text
    assert [each.choices[0].finish_reason for each in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], len(prompt) + len(tokens))


def test_callers_at_once_each_get_their_own_text(client, greedy):
    prompts = [[{"role": "user", "content": "same start " * 10 + str(n) * 20 * n}] for n in range(10)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda each: chat(client, each, max_tokens=60), prompts))
    assert [each.choices[0].message.content for each in replies] == [greedy(each, 60)[0] for each in prompts]


def test_the_next_turn_reuses_its_prefix_unless_the_key_differs(client, greedy):
    first = [{"role": "developer", "content": "Be brief. " * 15}, *HELLO]
    second = [*first, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "And?"}]
    assert chat(client, first).usage.prompt_tokens_details.cached_tokens == 0
    reply = chat(client, second)
    assert reply.usage.prompt_tokens_details.cached_tokens >= 160
    assert reply.choices[0].message.content == greedy([{**first[0], "role": "system"}, *second[1:]], 30)[0]
    assert chat(client, second, prompt_cache_key="other").usage.prompt_tokens_details.cached_tokens == 0


def test_completions_take_lists_tokens_stops_and_echo(client, greedy):
    (one, tokens, _), (two, *_) = greedy("Once", 16), greedy("Twice", 16)
    reply = client.completions.create(model="chat", prompt=["Once", "Twice"], n=2)
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate([one, one, two, two]))
    assert reply.usage.prompt_tokens == 9
    assert client.completions.create(model="chat", prompt=tokens, echo=True).choices[0].text == "Once" + one
    assert client.completions.create(model="chat", prompt="a", max_tokens=0).choices[0].finish_reason == "length"
    stop = one[5:7]
    chunks = list(client.completions.create(model="chat", prompt="Once", stop=[stop], stream=True))
    assert "".join(each.choices[0].text for each in chunks) == one.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_seed_repeats_and_each_choice_has_its_own(client):
    first, second = ([x.message.content for x in chat(client, n=3, seed=1, temperature=2).choices] for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


def test_logprobs_are_those_of_transformers(client, greedy, peers):
    _, prompt, tokens = greedy(HELLO, 8)
    expected = torch.tensor(logits_of(peers[1]["chat"][0], prompt + tokens)[len(prompt) - 1 : -1]).log_softmax(1)
    found = chat(client, max_tokens=8, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    np.testing.assert_allclose(
        [[x.logprob for x in each.top_logprobs] for each in found], expected.topk(3)[0], atol=1e-4
    )
    assert [each.logprob for each in found] == [each.top_logprobs[0].logprob for each in found]
    parts = [each.choices[0].logprobs for each in chat(client, max_tokens=8, logprobs=True, stream=True)]
    assert [each.bytes for part in parts if part for each in part.content] == [each.bytes for each in found]
    old = client.completions.create(model="chat", prompt=prompt, max_tokens=8, logprobs=2).choices[0].logprobs
    np.testing.assert_allclose(old.token_logprobs, expected.amax(1), atol=1e-4)


def test_a_schema_is_followed_even_by_random_weights(client):
    class Trip(pydantic.BaseModel):
        city: Literal["Oslo", "東京"]
        stops: list[bool] = pydantic.Field(max_length=3)

    for seed in range(5):
        options = {"model": "chat", "messages": HELLO, "temperature": 1, "seed": seed}
        assert isinstance(
            client.chat.completions.parse(**options, response_format=Trip).choices[0].message.parsed, Trip
        )
    assert chat(client, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_tool_is_called_and_its_result_goes_back(client, choice):
    options = {"model": "chat", "messages": HELLO, "tools": TOOLS, "tool_choice": choice}
    [whole] = client.chat.completions.create(**options).choices
    with client.chat.completions.stream(**options) as stream:
        [streamed] = stream.get_final_completion().choices
    for each in (whole, streamed):
        [call] = each.message.tool_calls
        assert (each.finish_reason, each.message.content or None) == ("tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), CITY if call.function.name == "weather" else {})
        assert choice == "required" or call.function.name == "weather"
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    assert chat(client, [*HELLO, whole.message, result], tools=TOOLS).choices[0].message.tool_calls is None


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings_equal_transformers_among_other_callers(client, peers, encoding):
    peer, tokenizer = peers[1]["embed"]
    with torch.no_grad():
        expected = np.stack([peer(**tokenizer([each], return_tensors="pt"))[0][0].mean(0) for each in TEXTS])

    def embed(count):
        reply = client.embeddings.create(model="embed", input=(TEXTS * 100)[:count], encoding_format=encoding)
        np.testing.assert_allclose(
            [each.embedding for each in reply.data], np.tile(expected, (100, 1))[:count], atol=1e-5
        )
        return reply.usage.prompt_tokens

    with ThreadPoolExecutor(6) as pool:
        counts = list(pool.map(embed, [1, 300, 2, 5, 120, 3]))
    assert counts[0] == len(tokenizer(TEXTS[0]).input_ids)


def test_a_text_past_an_encoders_context_is_cut_only_if_asked(client):
    with pytest.raises(openai.BadRequestError, match="text 1 has 102 tokens, but the model's context is 40"):
        client.embeddings.create(model="embed", input=["a", "a" * 100])
    for text in ("a" * 100, "a" * 2**21):
        cut = client.embeddings.create(model="embed", input=text, extra_body={"truncate": True})
        assert cut.data == client.embeddings.create(model="embed", input="a" * 38).data


def test_reranking_gives_the_best_first(client, peers):
    peer, tokenizer = peers[1]["rank"]
    pairs = [tokenizer(["Pet?"], [each], return_tensors="pt") for each in TEXTS]
    scores = [peer(**each).logits.sigmoid().item() for each in pairs]
    results = client.post("/rerank", cast_to=object, body={"query": "Pet?", "documents": TEXTS, "top_n": 3})["results"]
    assert [each["index"] for each in results] == np.argsort(scores)[::-1][:3].tolist()
    assert results[0]["relevance_score"] == pytest.approx(max(scores), abs=1e-5)
    assert results[0]["document"] == {"text": TEXTS[results[0]["index"]]}


def schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "status", "parameter", "words"),
    [
        ({"model": "gpt-4"}, 404, "model", "This server has chat, streamer"),
        ({"model": "embed"}, 400, "model", "an embedding model"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort", "'reasoning_effort' is not supported"),
        ({"store": True}, 400, "store", "'store' is not supported"),
        ({"temperature": -1}, 400, "temperature", "from 0 up"),
        ({"n": 17}, 400, "n", "at most 16"),
        ({"logit_bias": {"260": 1}}, 400, "logit_bias", "from 0 to 259"),
        ({"messages": []}, 400, "messages", "a list of messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages", "must be text"),
        ({"messages": [{"role": "user", "content": "a" * 500}]}, 400, None, "518 tokens.* context is 400"),
        ({"messages": [{"role": "user", "content": "a" * 2**21}]}, 400, None, "bytes.* context is 400"),
        ({"tool_choice": "required"}, 400, "tool_choice", "with tools"),
        (schema({"type": "wheel"}), 400, "response_format", "wheel"),
        (schema({"$ref": "file:///schema.json"}), 400, "response_format", "cannot be followed"),
    ],
)
def test_a_refusal_has_openais_form(client, options, status, parameter, words, stream):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(client, stream=stream, **options)
    assert (caught.value.status_code, caught.value.param, caught.value.type) == (
        status,
        parameter,
        "invalid_request_error",
    )
    assert re.search(words, caught.value.body["message"])


def test_the_token_guards_these_paths_too(client):
    with pytest.raises(openai.AuthenticationError) as caught:
        client.with_options(api_key="wrong").models.list()
    assert caught.value.code == "invalid_api_key"


def test_the_metrics_count_tokens(client, texts):
    def read():
        lines = texts.call("GET", "/metrics", endpoint="metrics")[1].splitlines()
        return {line.partition("{")[0]: float(line.split()[-1]) for line in lines if '{model="chat",v' in line}

    before, usage, after = read(), chat(client).usage, read()
    grown = {name.removeprefix("netkiln_"): after[name] - before[name] for name in after}
    assert (grown["generated_tokens_total"], grown["prompt_tokens_total"]) == (30, usage.prompt_tokens)
    assert grown["time_to_first_token_seconds_count"] == 1
    assert after["netkiln_tokens_per_second"] > 0
    assert after["netkiln_kv_cache_running_bytes"] == 0 <= after["netkiln_kv_cache_idle_bytes"]


NAMES = ["model", "messages", "prompt", "input", "query", "documents", "n", "seed", "stream", "stream_options", "echo"]
NAMES += ["response_format", "logprobs", "top_n", "encoding_format", "store", "type", "role", "json_schema", "schema"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2**64) | st.text(max_size=2) | st.sampled_from(NAMES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2))
def test_any_body_is_read_or_refused(members):
    for read, needed in [
        (reading.read_chat, {"messages": HELLO}),
        (reading.read_completion, {"prompt": "a"}),
        (reading.read_embeddings, {"input": "a"}),
        (reading.read_rerank, {"query": "a", "documents": ["b"]}),
    ]:
        try:
            assert read(json.dumps(needed | members).encode()).inputs
        except ServeError as error:
            assert error.message
