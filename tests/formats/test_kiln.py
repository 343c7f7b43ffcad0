import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.base.errors import CheckKind
from netkiln.formats import kiln
from netkiln.runtime import loader
from tests.decoders import calls_of, grouped_decoder, logits_of, peer_logits
from tests.frontends.onnx_models import assert_same

STORED = Path(__file__).with_name("stored")
WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


def stored_graph():
    """What the stored files were compiled from. It uses threads, a check, a default and a size from data."""
    x, rows = ops.placeholder("x", ["batch", 3]), ops.placeholder("rows", [2], "int64")
    y = x @ WEIGHTS
    outputs = {"y": y, "picked": ops.take(y, rows, 0), "negative": ops.flat_nonzero(x < 0)}
    return nk.Graph([x, rows], outputs, defaults={"rows": np.array([0, -1])})


def assert_works(model):
    x = np.random.default_rng(0).integers(-9, 9, (50_000, 3)).astype(np.float32)
    outputs = model.run({"x": x})
    assert [(each.name, each.shape, each.optional) for each in model.inputs] == [
        ("x", ("batch", 3), False),
        ("rows", (2,), True),
    ]
    np.testing.assert_array_equal(outputs["y"], x @ WEIGHTS)
    np.testing.assert_array_equal(outputs["picked"], x[[0, -1]] @ WEIGHTS)
    np.testing.assert_array_equal(outputs["negative"], np.flatnonzero(x < 0))
    with pytest.raises(nk.Error, match="index 5 is out of range"):
        model.run({"x": x[:2], "rows": np.array([0, 5])})


@pytest.fixture(scope="module")
def model():
    return nk.compile(stored_graph())


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.kiln")
    return tmp_path / "model.kiln"


def test_checks_keep_their_kinds(path):
    manifest = kiln.read(path).manifest
    pairs = list(zip(manifest.checks, manifest.check_kinds, strict=True))
    expected = {"out of range": CheckKind.INDEX, "fit in memory": CheckKind.MEMORY, "has size": CheckKind.OTHER}
    for words, kind in expected.items():
        assert {found for message, found in pairs if words in message} == {kind}


@pytest.mark.parametrize("version", range(1, kiln.VERSION + 1))
def test_a_file_of_each_format_version_runs(version, model):
    architecture = model.artifact.manifest.triple.split("-")[0]
    assert_works(nk.load(STORED / f"version{version}-{architecture}.kiln", threads=2))


def test_a_stored_kv_cache_and_its_texts_work(model):
    """It was compiled from `grouped_decoder`, with the attachment below."""
    architecture = model.artifact.manifest.triple.split("-")[0]
    stored, calls = nk.load(STORED / f"version2-state-{architecture}.kiln"), calls_of(70, 1, 2)
    assert_same(logits_of(stored.session(), calls), peer_logits(grouped_decoder(), calls), atol=1e-4)
    assert stored.artifact.attachments() == {"settings": "é"}


def test_a_loaded_model_saves_to_the_same_bytes_even_over_itself(path):
    before, loaded = path.read_bytes(), nk.load(path)
    loaded.save(path)
    assert path.read_bytes() == before
    assert_works(loaded)


def test_any_flipped_byte_or_truncation_is_refused(path):
    whole = path.read_bytes()
    for position in [*range(64), *range(64, len(whole), 97), len(whole) - 1]:
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(nk.Error, match=r"empty|truncated|damaged|not a \.kiln"):
                nk.load(path)


def test_a_file_named_as_onnx_is_never_taken_for_code(path):
    disguised = path.rename(path.with_suffix(".ONNX"))
    with pytest.raises(nk.Error, match="not an ONNX model: it holds native code"):
        kiln.is_kiln(disguised)
    disguised.write_bytes(b"PK\3\4, as a .pt2 file starts")
    with pytest.raises(nk.Error, match="not an ONNX model; it looks like a zip archive"):
        nk.compile(disguised)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, words in (("pointer", "Git LFS"), ("missing", "No such file"), (".", "folder")):
        with pytest.raises(nk.Error, match=words):
            nk.load(tmp_path / name)


def test_a_file_for_another_cpu_names_what_is_lacking_and_what_would_work(model, path, monkeypatch):
    newer = replace(model.artifact.manifest, features=("sse3", "avx512f", "avx512vl"))
    kiln.write(replace(model.artifact, manifest=newer), path)
    monkeypatch.setattr(loader, "host_features", lambda: frozenset({"sse3"}))
    with pytest.raises(nk.Error, match=r"lacks avx512f, avx512vl.*target '(x86-64|host)'"):
        nk.load(path)
    kiln.write(replace(model.artifact, manifest=replace(newer, triple="s390x-unknown-linux-gnu")), path)
    with pytest.raises(nk.Error, match="compiled for s390x"):
        nk.load(path)


def test_a_failed_save_leaves_the_old_file_whole(model, path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(nk.Error, match="No space left"):
        model.save(path)
    assert [(each, each.read_bytes()) for each in path.parent.iterdir()] == [(path, b"old")]
