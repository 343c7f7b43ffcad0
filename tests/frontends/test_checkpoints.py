"""Checkpoints of several families match transformers, and those that cannot be trusted are refused."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import netkiln as nk
from tests.checkpoints import VOCABULARY, logits_of, save_random, worst_error

GROUPED = {"num_key_value_heads": 2}
PAGED = {
    "llama": {**GROUPED, "tie_word_embeddings": True, "dtype": torch.bfloat16},
    "qwen3": {**GROUPED, "head_dim": 32, "dtype": torch.float16},
    "gemma3_text": {
        **GROUPED,
        "head_dim": 16,
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": GROUPED,
    "gpt2": {"intermediate_size": None},
    "mixtral": {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1},
}
CARRIED = {"bloom": {"num_hidden_layers": 1}, "mamba": {"state_size": 4, "num_hidden_layers": 1}}


@pytest.mark.parametrize("family", PAGED | CARRIED)
def test_a_decoder_matches_over_prompts_and_steps(family, tmp_path):
    peer = save_random(tmp_path, family, **(PAGED | CARRIED)[family])
    model = nk.compile(tmp_path, cache=False)
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["input_ids", "logits"]
    assert bool(model.artifact.manifest.page_bytes) == (family in PAGED)
    assert worst_error(model.session(), peer) < 1e-5


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    return folder, save_random(folder, "llama", **GROUPED, **sizes, tie_word_embeddings=True)


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama[0], tmp_path / "checkpoint")


def test_quantized_weights_are_small_tied_and_near(llama):
    folder, peer = llama
    model, parameters = nk.compile(folder, weights="int8"), sum(each.numel() for each in peer.parameters())
    assert model.artifact.weights.nbytes < 1.12 * parameters
    assert 1e-4 < worst_error(model.session(), peer) < 0.08


def test_sessions_of_different_lengths_step_in_one_call(llama):
    model, rng = nk.compile(llama[0]), np.random.default_rng(0)
    texts = [rng.integers(0, VOCABULARY, length).tolist() for length in (9, 150, 70)]
    sessions = [model.session() for _ in texts]
    model.step(sessions, [{"input_ids": [text[:-new]]} for text, new in zip(texts, (1, 1, 30), strict=True)])
    results = model.step(
        sessions, [{"input_ids": [text[each.length :]]} for text, each in zip(texts, sessions, strict=True)]
    )
    for text, result in zip(texts, results, strict=True):
        np.testing.assert_allclose(result["logits"][0, 0], logits_of(llama[1], text)[-1], atol=1e-4)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1] * 398, r"401 tokens \(3 in the session and 398 new\).* 400"),
        ([VOCABULARY], "out of range"),
        ([-1], "range"),
        ([], "empty"),
    ],
)
def test_bad_tokens_leave_the_session_as_it_was(tokens, message, llama):
    session = nk.compile(llama[0]).session()
    session.run({"input_ids": [[5, 6, 7]]})
    with pytest.raises(nk.Error, match=message):
        session.run({"input_ids": np.array([tokens], np.int64)})
    np.testing.assert_allclose(
        session.run({"input_ids": [[8]]})["logits"][0, 0], logits_of(llama[1], [5, 6, 7, 8])[-1], atol=1e-4
    )


def test_a_second_start_loads_no_pytorch(llama):
    nk.compile(llama[0])
    script = (
        "import sys, netkiln; netkiln.compile(sys.argv[1]); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, llama[0]], check=True)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "novel.Novel"}}, "remote code"),
        ({"auto_map": {"AutoModelForCausalLM": "novel.Novel"}}, "remote code"),
        ({"model_type": "novel"}, "has no model_type 'novel'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized already"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "an encoder and a decoder"),
        ({"intermediate_size": 64}, "has the shape .* but config.json"),
        ({"num_hidden_layers": 2}, "lacks the weight 'model.layers.1"),
        ({"hidden_size": "wide"}, "cannot open the checkpoint"),
    ],
)
def test_a_configuration_is_refused(changes, message, folder):
    (folder / "novel.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    change_config(folder, **changes)
    with pytest.raises(nk.Error, match=message):
        nk.compile(folder)
    assert not (folder / "ran").exists()


def test_pickled_and_damaged_weights_are_refused(folder):
    weights = folder / "model.safetensors"
    torch.save(load_file(weights), folder / "pytorch_model.bin")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(nk.Error, match="cannot open the checkpoint"):
        nk.compile(folder)
    weights.unlink()
    with pytest.raises(nk.Error, match="Pickled ones"):
        nk.compile(folder)


def test_an_architecture_that_does_not_export_is_named(folder, monkeypatch, capfd):
    def depends_on_data(self, x):
        return x if x.sum() > 0 else -x

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", depends_on_data)
    with pytest.raises(nk.Error, match=r"LlamaForCausalLM does not export: .*data-dependent"):
        nk.compile(folder)
    assert capfd.readouterr() == ("", "")


def test_the_weights_own_types_count(llama, folder):
    tensors = load_file(folder / "model.safetensors")
    mixed = {name: each.bfloat16() if each.dim() == 2 else each for name, each in tensors.items()}
    save_file(mixed, folder / "model.safetensors", {"format": "pt"})
    change_config(folder, dtype="float16")
    assert worst_error(nk.compile(folder).session(), type(llama[1]).from_pretrained(folder, dtype=torch.float32)) < 1e-5
