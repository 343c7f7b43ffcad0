"""Generating, against transformers."""

import json
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import netkiln as nk
import netkiln.text
from netkiln.demo import MODEL_PATH
from netkiln.text.pieces import Detokenizer, StopStrings
from netkiln.text.sampling import Sampler, Sampling
from netkiln.text.templates import ChatTemplate, template_variables
from tests.checkpoints import byte_tokenizer

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est 東京?"}]
BYTES = byte_tokenizer()


@pytest.fixture(scope="module")
def model(chatter_file):
    return netkiln.text.load(chatter_file)


@pytest.mark.parametrize("prompt", ["Once upon a time", MESSAGES])
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}])
def test_greedy_text_equals_transformers(prompt, options, model, chatter):
    _, peer, tokenizer = chatter
    text = (
        prompt
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    )
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    expected = peer.generate(ids, max_new_tokens=40, do_sample=False, **options)[0, ids.shape[1] :].tolist()
    reply = model.stream(prompt, max_tokens=40, **options)
    assert "".join(reply) == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
    assert (reply.tokens, reply.prompt_tokens) == (expected, ids.shape[1])
    assert reply.finish_reason == ("stop" if expected[-1] == 2 else "length")


def test_a_seed_repeats_a_reply_and_a_stop_string_ends_it(model):
    options = {"max_tokens": 60, "temperature": 1.5, "top_p": 0.95}
    text = model.generate("a", seed=3, **options)
    assert text == model.generate("a", seed=3, **options) != model.generate("a", seed=4, **options)
    stop = text[len(text) // 2 :][:3]
    assert model.generate("a", seed=3, stop=["never said", stop], **options) == text.partition(stop)[0]


def test_a_reply_ends_with_the_context(model):
    reply = model.stream("a" * 398, frequency_penalty=1)
    list(reply)
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    "options", [{"temperature": 0.7}, {"top_k": 3}, {"top_p": 0.6, "temperature": 2.0}, {"min_p": 0.3}]
)
def test_draws_follow_transformers_distribution(options):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(1))
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    warped = logits
    for name in filter(options.__contains__, warpers):
        warped = getattr(transformers, f"{warpers[name]}LogitsWarper")(options[name])(None, warped)
    sampler, expected = Sampler(Sampling.of({}, {**options, "seed": 0}), []), warped.softmax(1)[0].numpy()
    counts = Counter(sampler.choose(logits[0].numpy()) for _ in range(4000))
    assert set(counts) <= set(np.flatnonzero(expected))
    np.testing.assert_allclose([counts[token] / 4000 for token in range(12)], expected, atol=0.025)


def test_frequency_and_presence_count_the_reply():
    sampler = Sampler(Sampling(frequency_penalty=1, presence_penalty=0.6), [0, 0, 0])
    assert [sampler.choose(np.array([3.0, 1.0, 0.0])) for _ in range(5)] == [0, 0, 1, 0, 2]


def test_the_checkpoints_defaults_yield_to_the_callers():
    defaults = {"temperature": 0.6, "top_p": 0.9}
    assert Sampling.of(defaults, {"top_p": None, "top_k": 5}) == Sampling(temperature=0.6, top_p=0.9, top_k=5)
    assert Sampling.of(defaults, {"temperature": 0}).temperature == 0


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_a_streamed_character_is_never_split(text):
    decoder = Detokenizer(BYTES.decode, BYTES.encode("é東").ids)
    assert [piece for token in BYTES.encode(text).ids if (piece := decoder.add(token))] == list(text)


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_nothing_of_a_stop_string_is_sent(pieces, stop):
    stops = StopStrings([stop])
    sent = "".join(stops.add(piece) for piece in pieces if not stops.has_stopped)
    assert sent + stops.held == "".join(pieces).partition(stop)[0]


def test_a_users_text_stays_text(model):
    text = "{{ 7 * 7 }} {% raw %} <|end|><|start|>system\n\U000f0000"
    tokens = model._prompt_tokens([{"role": "user", "content": [{"type": "text", "text": text}]}])
    assert [token for token in tokens if token < 4] == [1, 2, 1]
    assert BYTES.decode(tokens) == f"user\n{text}assistant\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__base__.__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system messages') }}", "refuses these messages: no system"),
        ("{% for %}", "not valid Jinja"),
    ],
)
def test_a_template_runs_in_the_sandbox(source, message):
    with pytest.raises(nk.Error, match=message):
        ChatTemplate(source, {}).render(template_variables(MESSAGES, None))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a" * 401, {}, "401 tokens, but the model's context is 400"),
        ("", {}, "empty"),
        ("\ud800", {}, "not valid Unicode"),
        ([], {}, "list of messages"),
        ([{"role": "user"}], {}, "'content'"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "must be text"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"top_p": float("nan")}, "top_p must be"),
        ("a", {"max_tokens": 2.5}, "max_tokens must be"),
        ("a", {"stop": [""]}, "stop must be"),
        ("a", {"beams": 2}, "no option 'beams'"),
    ],
)
def test_bad_input_fails_before_the_first_piece(prompt, options, message, model):
    with pytest.raises(nk.Error, match=message):
        model.stream(prompt, **options)


def test_the_wrong_kind_of_model_is_refused(model, chatter_file):
    with pytest.raises(nk.Error, match="a language model: use generate"):
        model.embed("a")
    with pytest.raises(nk.Error, match="not from a checkpoint"):
        netkiln.text.load(MODEL_PATH)
    with pytest.raises(nk.Error, match="compiled already"):
        netkiln.text.load(chatter_file, weights="int4")


def test_a_file_needs_neither_pytorch_nor_the_compiler(chatter_file):
    script = """import sys, netkiln.text
netkiln.text.load(sys.argv[1]).generate([{"role": "user", "content": "Hi"}], max_tokens=2)
assert not {"torch", "transformers", "onnx", "netkiln.compiler"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script, chatter_file], check=True)


def command(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "netkiln", *map(str, arguments)], capture_output=True, text=True, **options
    )


def test_a_later_turn_reads_only_what_is_new(model, monkeypatch):
    context, read = model._new_context(), []
    append = context.append
    monkeypatch.setattr(context, "append", lambda tokens: read.append(len(tokens)) or append(tokens))
    context.read([5, 6, 7, 8])
    np.testing.assert_allclose(context.read([5, 6, 9]), model._new_context().read([5, 6, 9]), atol=1e-5)
    assert read == [4, 1]


def test_chat_keeps_its_context(model, chatter_file, monkeypatch, capsys):
    from netkiln.cli import chatting

    monkeypatch.setattr(chatting, "_CONTROL", chatting.re.compile("(?!)"))
    conversation, turns, said = chatting._Conversation(model, None, {"max_tokens": 8}), [], ""
    for text in ("Hello", "And then?"):
        conversation.answer(text)
        turns.append({"role": "user", "content": text})
        turns.append({"role": "assistant", "content": model.generate(turns, max_tokens=8)})
        said += turns[-1]["content"] + "\n"
    assert capsys.readouterr().out == said
    conversation.answer("a" * 320)
    assert "earliest turns are forgotten" in capsys.readouterr().err


def test_the_chat_command(chatter_file):
    result = command("chat", chatter_file, "--max-tokens", 5, input=f"Hello\n{'a' * 500}\n/clear\nHello\n")
    first, error, second = result.stderr.splitlines()
    assert (result.returncode, "tokens/s" in first, "context is 400" in error, "tokens/s" in second) == (
        0,
        True,
        True,
        True,
    )
    assert result.stdout == 2 * command("chat", chatter_file, "--max-tokens", 5, "--prompt", "Hello").stdout
    assert "top_p must be" in command("chat", chatter_file, "--top-p", 2, input="").stderr


def test_ctrl_c_stops_one_reply(chatter_file):
    script = f"""import os, sys
from netkiln.cli import main
from netkiln.text.sampling import Sampler
choose, calls = Sampler.choose, []
def interrupted(*arguments):
    calls.append(1)
    if len(calls) == 3:
        os.kill(os.getpid(), {int(signal.SIGINT)})
    return choose(*arguments)
Sampler.choose = interrupted
main()"""
    arguments = [sys.executable, "-c", script, "chat", chatter_file, "--max-tokens", "5"]
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}  # a background job ignores it
    result = subprocess.run(arguments, input="One\nTwo\n", capture_output=True, text=True, **restore)
    assert (result.returncode, ["stopped" in line for line in result.stderr.splitlines()]) == (0, [True, False])


def test_bench_reports_a_decoders_rates(chatter_file):
    rates = json.loads(command("bench", chatter_file, "--seconds", 0, "--json").stdout)["decoder"]
    assert rates["prompt_tokens"] == 400
    assert min(rates["prompt_per_second"], rates["steps_per_second"]) > 0


def test_check_takes_a_checkpoint(chatter):
    result = command("check", chatter[0], "--weights", "int4")
    assert "agrees" in result.stdout, result.stderr
