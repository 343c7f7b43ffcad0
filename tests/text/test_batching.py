"""Replies that are stepped together must be those that each gives alone."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netkiln.text
from netkiln.base.errors import CancelledError
from netkiln.text import batching
from netkiln.text.batching import Batcher, Job
from netkiln.text.generating import Generation, Reply
from netkiln.text.pieces import Detokenizer
from netkiln.text.sampling import Sampling
from tests.checkpoints import save_random, save_tokenizer

STORIES = [[(7 * n + start) % 250 + 4 for n in range(260)] for start in range(2)]


@pytest.fixture(scope="module")
def model(chatter_file):
    return netkiln.text.load(chatter_file)


def generation(model, prompt, count, limit=400):
    return Generation(prompt, Sampling(max_tokens=count), Detokenizer(model._tokens.decode), (), limit)


def alone(model, prompt, count):
    reply = Reply(model._new_context(), generation(model, prompt, count))
    list(reply)
    return reply.tokens


def finish(batcher, *jobs):
    batcher.waiting += jobs
    while batcher.waiting or batcher.running:
        assert all(isinstance(outcome, str) for _, outcome in batcher.step())
        assert batcher.running_bytes + batcher.prefixes.nbytes <= batcher.cache_bytes


@settings(max_examples=25)
@given(
    pages=st.integers(5, 30),
    arrivals=st.lists(
        st.tuples(st.sampled_from(STORIES), st.integers(1, 260), st.integers(1, 60), st.integers(0, 12)), max_size=8
    ),
)
def test_any_mix_within_any_limit(model, pages, arrivals):
    batcher, jobs = Batcher(model.model, pages * model.model.artifact.manifest.page_bytes), []
    for story, length, count, pause in arrivals:
        jobs.append((Job(generation(model, story[:length], count, batcher.limit)), story[:length], count))
        batcher.waiting.append(jobs[-1][0])
        for _ in range(pause):
            batcher.step()
            assert batcher.running_bytes + batcher.prefixes.nbytes <= batcher.cache_bytes
    finish(batcher)
    for job, prompt, count in jobs:
        assert job.generation.tokens == alone(model, prompt, count)


def test_a_reply_that_loses_its_cache_goes_on_later(model):
    batcher = Batcher(model.model, 5 * model.model.artifact.manifest.page_bytes)
    jobs = [Job(generation(model, story[:20], 200, batcher.limit)) for story in STORIES]
    finish(batcher, *jobs)
    assert batcher.preemptions
    assert [job.generation.tokens for job in jobs] == [alone(model, story[:20], 200) for story in STORIES]


def test_a_long_prompt_goes_in_pieces_between_the_others_tokens(model, monkeypatch):
    monkeypatch.setattr(batching, "STEP_SECONDS", 0)
    batcher, is_gone = Batcher(model.model, 2**30), False
    stream = Job(generation(model, [5], 300), is_cancelled=lambda: is_gone)
    long, short = (Job(generation(model, STORIES[0][:length], 1)) for length in (260, 10))
    batcher.waiting += [stream, long, short]
    assert [job for job, _ in batcher.step()] == [stream, short]
    while not long.generation.tokens:
        assert stream in dict(batcher.step())
    assert len(stream.generation.tokens) > 10
    is_gone = True
    [(job, outcome)] = batcher.step()
    assert (job, type(outcome), batcher.running_bytes) == (stream, CancelledError, 0)


def test_what_is_reused_tells_nothing_of_anothers_next_token(model):
    batcher, secret = Batcher(model.model, 2**30), STORIES[0][:200]
    finish(batcher, first := Job(generation(model, secret, 5)))
    finish(batcher, turn := Job(generation(model, [*first.tokens, 9], 1)))
    assert turn.cached_tokens == 204
    for known in (64, 70, 71, 79):
        finish(batcher, guess := Job(generation(model, [*secret[:known], 3, 3], 1)))
        assert guess.cached_tokens == 64


@pytest.mark.parametrize(("family", "changes"), [("opt", {"ffn_dim": 96}), ("mamba", {"num_attention_heads": None})])
def test_models_whose_state_is_not_in_pages(family, changes, tmp_path):
    save_random(tmp_path, family, num_hidden_layers=1, **changes)
    save_tokenizer(tmp_path)
    model = netkiln.text.load(tmp_path)
    batcher = Batcher(model.model, 2**30)
    jobs = [Job(generation(model, STORIES[0][:length], 10)) for length in (70, 3, 200)]
    finish(batcher, *jobs)
    jobs += [Job(generation(model, prompt, 10)) for prompt in ([*jobs[0].tokens, 9], STORIES[0][:66])]
    finish(batcher, *jobs[3:])
    assert jobs[3].cached_tokens == 79
    for job in jobs:
        assert job.generation.tokens == alone(model, job.generation.prompt, 10)
