"""What quantizing real models may cost in accuracy, and what it must save in size."""

import os
from pathlib import Path

import pytest

import netkiln as nk
from benchmarks import int8_models, int8_tasks, models
from netkiln.lang.targets import host

DATA = Path(os.environ["NETKILN_REFERENCE"]) / "data"
# x86-64-v3 has AVX2 but no VNNI.
TARGETS = ["host", "x86-64-v3"] if {"avxvnni", "avx512f"} & set(host().features) else ["host"]


@pytest.fixture(scope="module")
def resnet_graph():
    return int8_models.by_netkiln("resnet50", DATA)


@pytest.fixture(scope="module")
def float_resnet():
    return nk.compile(models.path("resnet50"))


@pytest.fixture(scope="module")
def float_top1(float_resnet):
    return int8_tasks.top1(float_resnet.run, DATA)


@pytest.fixture(scope="module", params=TARGETS)
def int8_resnet(request, resnet_graph):
    return nk.compile(resnet_graph, target=request.param)


def test_resnet_loses_at_most_a_point(int8_resnet, float_top1):
    assert float_top1 > 75
    assert round(float_top1 - int8_tasks.top1(int8_resnet.run, DATA), 6) <= 1


def test_resnets_file_is_under_30_percent_of_the_float_one(int8_resnet, float_resnet, tmp_path):
    int8_resnet.save(tmp_path / "int8.kiln")
    float_resnet.save(tmp_path / "float.kiln")
    assert (tmp_path / "int8.kiln").stat().st_size < 0.3 * (tmp_path / "float.kiln").stat().st_size


def test_minilm_keeps_its_similarities():
    exact, quantized = (
        int8_tasks.embeddings(nk.compile(source).run, DATA)
        for source in (models.path("minilm"), int8_models.by_netkiln("minilm", DATA))
    )
    assert int8_tasks.spearman(exact, DATA) > 0.85
    assert int8_tasks.spearman(exact, DATA) - int8_tasks.spearman(quantized, DATA) <= 0.005
    assert int8_tasks.mean_cosine(exact, quantized) >= 0.99
