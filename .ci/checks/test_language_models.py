"""Checkpoints from the Hub, against transformers, sentence-transformers and ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import openai
import pydantic
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer

import netkiln as nk
import netkiln.text
from netkiln.api.compiling import make_request
from netkiln.api.sources import graph_of, open_source
from tests.serve.transports.servers import serving

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "How many people live in Berlin?",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Café, naïve, 東京 🙂",
    "",
    "A text that is longer than any of these models takes. " * 60,
]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NETKILN_CACHE_DIR", str(tmp_path))


def test_greedy_text_equals_transformers_and_int4_steps_on_other_cpus():
    """One test, so that the checkpoint is exported once."""
    source, messages = open_source(f"hf://{SMOL}"), [{"role": "user", "content": "Tell me a long story about a kiln."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = peer.generate(prompt, max_new_tokens=100, do_sample=False)[0, prompt.shape[1] :]
    model = netkiln.text.load(nk.compile(graph_of(source, make_request(None))))
    assert len(expected) == 100
    assert model.generate(messages, max_tokens=100) == tokenizer.decode(expected)

    def steps(model):
        session = model.session()
        calls = [tokenizer.encode(text) for text in ("The capital of", " France", " is")]
        return np.concatenate([session.run({"input_ids": [ids]})["logits"][0] for ids in calls])

    int4 = graph_of(source, make_request(None, weights="int4"))
    here = steps(nk.compile(int4))
    for target in ("aarch64", "powerpc"):
        with nk.connect(f"qemu://{target}") as board:
            there = steps(board.load(nk.compile(int4, target=target)))
        assert there.argmax(1).tolist() == here.argmax(1).tolist()
        assert np.linalg.norm(there - here) < 0.05 * np.linalg.norm(here)  # activations are rounded to int8


def client_of(server):
    return openai.OpenAI(base_url=f"http://{server.addresses['HTTP']}/v1", api_key="none")


def test_served_text_equals_transformers_among_other_callers(tmp_path):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=30)
        is_capital: bool

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    questions = ["What is a kiln?", "Name 3 rivers.", "Write a poem about clay.", f"Shorten this: {TEXTS[1] * 9}"]
    chats, expected = [[{"role": "user", "content": each}] for each in questions], []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        reply = peer.generate(prompt, max_new_tokens=50, do_sample=False)[0, prompt.shape[1] :]
        expected.append(tokenizer.decode(reply, skip_special_tokens=True))
    with serving(tmp_path / "log", f"hf://{SMOL}") as server, client_of(server) as client:

        def answer(chat):
            chunks = client.chat.completions.create(
                model=SMOL, messages=chat, temperature=0, max_tokens=50, stream=True
            )
            return "".join(each.choices[0].delta.content or "" for each in chunks)

        assert answer(chats[0]) == expected[0]
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(answer, chats * 2)) == expected * 2
        question = [{"role": "user", "content": "Describe Paris in JSON."}]
        reply = client.chat.completions.parse(model=SMOL, messages=question, response_format=City)
        assert reply.choices[0].message.parsed.name == "Paris"


def test_embeddings_equal_sentence_transformers(tmp_path):
    name = "intfloat/e5-small-v2"
    expected = SentenceTransformer(name).encode(TEXTS)
    np.testing.assert_allclose(netkiln.text.load(f"hf://{name}").embed(TEXTS), expected, atol=1e-5)
    with serving(tmp_path / "log", f"hf://{name}") as server, client_of(server) as client:
        served = client.embeddings.create(model=name, input=TEXTS, extra_body={"truncate": True}).data
    np.testing.assert_allclose([each.embedding for each in served], expected, atol=1e-5)


def test_scores_equal_sentence_transformers():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", TEXTS[0]
    expected = CrossEncoder(name).predict([(query, text) for text in TEXTS])
    np.testing.assert_allclose(netkiln.text.load(f"hf://{name}").rerank(query, TEXTS), expected, atol=1e-4)


def test_whispers_decoder_runs_on_a_session():
    merged = hf_hub_download("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx")
    peer = onnxruntime.InferenceSession(merged)
    no_past = {each.name: np.zeros((1, 6, 0, 64), np.float32) for each in peer.get_inputs() if "past" in each.name}
    heard = {"encoder_hidden_states": np.random.default_rng(0).standard_normal((1, 1500, 384), np.float32)}
    tokens = np.array([[50258, 50259, 50359, 50363, 400, 370, 452, 7177]])
    (expected,) = peer.run(["logits"], {"input_ids": tokens, "use_cache_branch": [False], **heard, **no_past})
    session = nk.compile(merged, state="auto").session()
    found = [session.run({"input_ids": ids, **heard})["logits"] for ids in np.split(tokens, [4, 5, 6, 7], 1)]
    assert session.length == 8
    np.testing.assert_allclose(np.concatenate(found, 1), expected, atol=1e-4 * np.abs(expected).max())
