"""The whole path, as the example's README has it: PyTorch, int8, an emulated board, the server and tritonclient."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.serve.transports.servers import serving

EXAMPLE = Path(__file__).parents[2] / "examples/reranker"
NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What do bees eat?"  # none of these is among the calibration samples
PASSAGES = [
    "Bees eat nectar and pollen, which they collect from flowers.",
    "A colony of bees has one queen.",
    "The ferry leaves at nine, unless the wind is too strong, in which case a bus goes round by the coast road.",
]


def run(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pytorchs_scores():
    inputs = AutoTokenizer.from_pretrained(NAME)([QUESTION] * 3, PASSAGES, padding=True, return_tensors="pt")
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(NAME)(**inputs).logits.numpy().ravel()


def test_the_client_gets_pytorchs_ranking_from_an_int8_model(tmp_path):
    example = shutil.copytree(EXAMPLE, tmp_path / "example")
    report = run(example / "build.py")
    print(report)
    here, there = (np.array(each.split(), float) for each in re.findall(r"^In int8.*\[(.*)\]", report, re.MULTILINE))
    np.testing.assert_allclose(there, here, atol=0.1)
    assert (example / "models/reranker/1/model.kiln").stat().st_size < 30e6  # 91 MB in float32

    with serving(tmp_path / "log", "--model-repository", example / "models") as server:
        url = f"--url={server.addresses['HTTP']}"
        lines = run(example / "client.py", url, QUESTION, *reversed(PASSAGES)).splitlines()
        alone = run(example / "client.py", url, QUESTION, PASSAGES[0])
    scores, passages = zip(*(line.split(maxsplit=1) for line in [*lines, alone.strip()]), strict=True)
    assert list(passages[:3]) == PASSAGES
    np.testing.assert_allclose(np.array(scores, float), pytorchs_scores()[[0, 1, 2, 0]], atol=0.5)
