"""Encoders and classifiers, against transformers with the pooling written out."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import netkiln as nk
import netkiln.text
from tests.checkpoints import save_random, save_tokenizer

TEXTS = ["A cat.", "", "東京 is large", "a" * 100, "A dog.", "A bird"]


def run_alone(peer, tokenizer, *parts):
    with torch.no_grad():
        return peer(**tokenizer(*([each] for each in parts), truncation=True, return_tensors="pt"))[0][0]


def write_modules(folder, **configs):
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in configs.items():
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(config))
        modules.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
    (folder / "modules.json").write_text(json.dumps(modules))


def test_embeddings_follow_the_checkpoints_modules(tmp_path):
    peer = save_random(tmp_path, "bert", transformers.AutoModel, num_hidden_layers=1)
    tokenizer, dense = save_tokenizer(tmp_path, pairs=True), torch.nn.Linear(6 * 64, 10).requires_grad_(False)
    flags = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    write_modules(tmp_path, Pooling={f"pooling_mode_{flag}": True for flag in flags}, Dense={}, Normalize={})
    save_file({"linear.weight": dense.weight, "linear.bias": dense.bias}, tmp_path / "Dense/model.safetensors")
    (tmp_path / "config_sentence_transformers.json").write_text('{"prompts": {"query": "Q: "}}')

    def expected(text):
        x = run_alone(peer, tokenizer, text)
        ramp = torch.arange(1.0, len(x) + 1)
        pooled = torch.cat([x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, ramp @ x / ramp.sum(), x[-1]])
        return torch.nn.functional.normalize(dense(pooled).tanh(), dim=0)

    model = netkiln.text.load(tmp_path)
    np.testing.assert_allclose(model.embed(TEXTS), torch.stack(list(map(expected, TEXTS))), atol=1e-5)
    np.testing.assert_allclose(model.embed("Why?", prompt_name="query"), expected("Q: Why?"), atol=1e-5)
    assert model.embed([]).shape == (0, 10)
    with pytest.raises(nk.Error, match="must be a string, not int"):
        model.embed(["a", 1])
    with pytest.raises(nk.Error, match="no prompt named 'other'"):
        model.embed("a", prompt_name="other")
    with pytest.raises(nk.Error, match="401"):
        model.model.run({each.name: np.ones((1, 401), np.int64) for each in model.model.inputs})


@pytest.mark.parametrize(("family", "labels"), [("bert", 1), ("roberta", 3)])
def test_scores_and_labels(family, labels, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    peer = save_random(tmp_path, family, kind, num_labels=labels, num_hidden_layers=1)
    tokenizer, model = save_tokenizer(tmp_path, pairs=True), netkiln.text.load(tmp_path)
    if labels == 1:
        expected = [run_alone(peer, tokenizer, "Which pet?", text).sigmoid().item() for text in TEXTS]
        np.testing.assert_allclose(model.rerank("Which pet?", TEXTS), expected, atol=1e-5)
        return
    for text, found in zip(TEXTS, model.classify(TEXTS), strict=True):
        assert list(found) == ["LABEL_0", "LABEL_1", "LABEL_2"]
        np.testing.assert_allclose(list(found.values()), run_alone(peer, tokenizer, text).softmax(0), atol=1e-5)
    with pytest.raises(nk.Error, match="3 labels"):
        model.rerank("Which pet?", TEXTS)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ({"type": "mine.Pooling", "path": "1"}, "own code"),
        ({"type": "sentence_transformers.X", "path": "../1"}, "outside"),
    ],
)
def test_a_module_is_refused(module, message, tmp_path):
    (tmp_path / "modules.json").write_text(json.dumps([module]))
    with pytest.raises(nk.Error, match=message):
        netkiln.text.load(tmp_path)
