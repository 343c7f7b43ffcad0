"""Sessions, against ONNX Runtime and PyTorch with the state passed by hand."""

import copy
import threading
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import netkiln as nk
from tests import decoders
from tests.decoders import VOCABULARY, calls_of, logits_of, peer_logits
from tests.frontends.onnx_models import assert_same
from tests.support import each_width, kinds_in, target_of

PROTOS = {
    "grouped": decoders.grouped_decoder(),
    "windowed": decoders.grouped_decoder(window=70),
    "concatenating": decoders.concatenating_decoder(),
    "recurrent": decoders.recurrent(),
}
growing = pytest.mark.parametrize("name", ["grouped", "windowed", "concatenating"])


@cache
def compiled(name, width=None, threads=2):
    return nk.compile(PROTOS[name], state="auto", target=target_of(width), threads=threads)


def assert_close(actual, expected):
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)


@growing
@settings(max_examples=12)
@given(st.lists(st.sampled_from([1, 1, 1, 2, 7, 63, 64, 65]), min_size=1, max_size=10))
def test_prompts_and_steps_in_any_mix(name, counts):
    session, calls = compiled(name).session(), calls_of(*counts)
    assert_close(logits_of(session, calls), peer_logits(PROTOS[name], calls))
    assert session.length == sum(counts)


@each_width
def test_a_long_context_is_split_and_merged(width):
    calls = calls_of(600, 1, 3, 1)
    assert "PagedAttention" in kinds_in(compiled("grouped", width))
    assert_close(logits_of(compiled("grouped", width).session(), calls), peer_logits(PROTOS["grouped"], calls))


def test_results_do_not_depend_on_the_threads():
    calls = calls_of(600, 1)
    alone, many = (logits_of(compiled("grouped", threads=threads).session(), calls) for threads in (1, 5))
    assert_same(alone, many, rtol=0, atol=0)


@pytest.mark.parametrize("name", PROTOS)
def test_a_batch_and_a_reset(name):
    model, calls = compiled(name), calls_of(1, 1, 1, batch=3)
    session, expected = model.session(), peer_logits(PROTOS[name], calls)
    assert [each.name for each in model.outputs] == ["logits"]
    assert [each.name for each in model.inputs if not each.optional] == ["input_ids"]
    assert_close(logits_of(session, calls), expected)
    session.reset()
    assert_close(logits_of(session, calls), expected)
    assert_close(logits_of(model, calls[:1] * 2), expected[:1] * 2)


@growing
def test_cutting_back_and_copying(name):
    first, dropped, one, other = calls_of(60, 30, 9, 5)
    session = compiled(name).session()
    logits_of(session, [first, dropped])
    session.truncate(60)
    twin = copy.copy(session)
    results = logits_of(session, [one]), logits_of(twin, [other]), logits_of(session, [other])
    assert_close([*results[0], *results[2]], peer_logits(PROTOS[name], [first, one, other])[1:])
    assert_close(results[1], peer_logits(PROTOS[name], [first, other])[1:])
    with pytest.raises(nk.Error, match="length 65 cannot be cut back to 66"):
        twin.truncate(66)


def test_a_replaced_state_is_copied_but_not_cut_back():
    session, calls = compiled("recurrent").session(), calls_of(1, 1, 1)
    logits_of(session, calls[:2])
    twin = session.copy()
    assert_close(
        logits_of(session, calls[2:]) + logits_of(twin, calls[2:]), peer_logits(PROTOS["recurrent"], calls)[2:] * 2
    )
    with pytest.raises(nk.Error, match="'h_in' is replaced at each run"):
        session.truncate(0)


@growing
def test_several_sessions_step_together(name, monkeypatch):
    model, histories = compiled(name), [calls_of(count, 1, seed=count) for count in (3, 200, 64)]
    sessions, made = [model.session() for _ in histories], []
    for session, history in zip(sessions, histories, strict=True):
        session.run({"input_ids": history[0]})
    call = model.executable.call
    monkeypatch.setattr(model.executable, "call", lambda *arguments: made.append(1) or call(*arguments))
    results = model.step(sessions, [{"input_ids": history[1]} for history in histories])
    assert_close([each["logits"] for each in results], [peer_logits(PROTOS[name], each)[1] for each in histories])
    assert len(made) == (3 if name == "concatenating" else 1)


def test_the_cache_grows_in_place():
    session, places = compiled("concatenating").session(), set()
    for ids in calls_of(*[1] * 200):
        session.run({"input_ids": ids})
        places.add(session._state.tensors["past_keys"].ctypes.data)
    assert len(places) < 30


@growing
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": [[1, VOCABULARY]]}, "out of range"),
        ({"input_ids": [[1] * 700]}, "out of range"),
        ({"input_ids": [[1], [2]]}, "batch"),
        ({"input_ids": [1.5]}, "float64"),
        ({"input_ids": [[1]], "netkiln.sessions": [[0, 0, 8]]}, "no input named"),
    ],
)
def test_bad_input_leaves_the_session_as_it_was(name, inputs, message):
    session, calls = compiled(name).session(), calls_of(5, 2)
    logits_of(session, calls[:1])
    with pytest.raises(nk.Error, match=message):
        session.run(inputs)
    assert session.length == 5
    assert_close(logits_of(session, calls[1:]), peer_logits(PROTOS[name], calls)[1:])


def test_a_second_thread_is_refused():
    session, errors = compiled("grouped").session(), []

    def intrude():
        try:
            session.run({"input_ids": [[1]]})
        except nk.Error as error:
            errors.append(str(error))

    class Tokens:
        def __array__(self, *arguments, **options):
            (thread := threading.Thread(target=intrude)).start()
            thread.join()
            return np.array([[1, 2]])

    session.run({"input_ids": Tokens()})
    assert session.length == 2
    assert "in use by another thread" in errors[0]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"h": "nothing"}, "no output named"),
        ({"x": "h_out"}, "no input named 'x'"),
        ({"input_ids": "h_out"}, "cannot feed"),
        ("all", "state must be 'auto'"),
    ],
)
def test_state_that_does_not_fit_is_refused(state, message):
    with pytest.raises(nk.Error, match=message):
        nk.compile(PROTOS["recurrent"], state=state)


class StaticCache(torch.nn.Module):
    def __init__(self, capacity):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, capacity, 16))
        self.register_buffer("calls", torch.ones(()))

    def forward(self, x, places):
        self.cache.index_copy_(1, places, x)
        self.calls += 1
        return self.cache.sum(1) * self.calls


@pytest.mark.parametrize("capacity", [20, 2000])
def test_mutated_buffers_are_state(capacity, tmp_path):
    module, tokens = StaticCache(capacity), torch.export.Dim("tokens", max=capacity)
    program = torch.export.export(
        StaticCache(capacity), (torch.ones(2, 3, 16), torch.arange(3)), dynamic_shapes=[{1: tokens}, {0: tokens}]
    )
    nk.compile(program).save(tmp_path / "model.kiln")
    session = (model := nk.load(tmp_path / "model.kiln")).session()
    assert [each.name for each in model.inputs] == ["x", "places"]
    for places in ([0, 1, 2], [3], [1, 19]):
        x = torch.randn(2, len(places), 16)
        with pytest.raises(nk.Error, match="out of range"):
            session.run({"x": x.numpy(), "places": [*places[:-1], capacity]})
        (result,) = session.run({"x": x.numpy(), "places": places}).values()
        np.testing.assert_allclose(result, module(x, torch.tensor(places)), atol=1e-5)
