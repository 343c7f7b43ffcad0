"""Real models, each compiled once, against ONNX Runtime. They are downloaded or exported on first use."""

import numpy as np
import pytest

import netkiln as nk
from benchmarks import agreement, engines, inputs, models

# Rounding a value to 8 bits turns a difference in its last bit into a whole step. ONNX Runtime differs from itself
# about as much, with its optimisations on and off.
QUANTIZED = "minilm-quantized"
LIKE_ANOTHER = ("resnet18-batched", "resnet50-batched", "distilbert", "vit")  # for timing; a twin checks their graphs


def both(name):
    path = models.path(name)
    return nk.compile(path, cache=False).run, engines.load_onnxruntime(path, 2)


@pytest.mark.parametrize("name", [name for name in models.MODELS if name not in (QUANTIZED, *LIKE_ANOTHER)])
def test_agrees_with_onnx_runtime(name):
    ours, theirs = both(name)
    for feed in models.examples(name):
        assert agreement.difference(ours(feed), theirs(feed)) <= agreement.TOLERANCE


def test_the_quantized_file_is_within_quantization_noise():
    ours, theirs = both(QUANTIZED)
    unquantized = engines.load_onnxruntime(models.path("minilm"), 2)
    for feed in models.examples(QUANTIZED):
        actual, expected, exact = (run(feed)["last_hidden_state"] for run in (ours, theirs, unquantized))
        noise = np.linalg.norm(expected - exact)
        assert np.linalg.norm(actual - expected) <= noise
        assert np.linalg.norm(actual - exact) <= 1.1 * noise


@pytest.mark.parametrize("name", ["distilgpt2-dynamo", "distilgpt2-torchscript"])
def test_generates_the_same_greedy_tokens(name):
    def generate(run):
        feed, tokens = inputs.gpt2_prompt(), []
        for _ in range(30):
            feed = inputs.gpt2_next(feed, run(feed))
            tokens.append(feed["input_ids"].item())
        return tokens

    ours, theirs = map(generate, both(name))
    assert ours == theirs
    assert len(set(ours)) > 10
