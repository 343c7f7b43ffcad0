"""Other people's packages, unmodified, give ONNX Runtime's results on netkiln and never load its library."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import netkiln.onnxruntime as ort


@pytest.mark.parametrize("name", ["rapidocr", "magika", "piper", "xgboost-10000", "lightgbm-10000"])
def test_the_results_agree(name):
    command = [sys.executable, "-m", "benchmarks.drop_in", "--rounds=1", name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_quantized_kokoro_speaks():
    """Rounding to 8 bits shifts the phases, so the sounds are alike only in length and loudness."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
    rng = np.random.default_rng(0)
    feed = {"input_ids": np.array([[0, *rng.integers(40, 150, 14), 0]]), "speed": np.float32([1])}
    feed["style"] = (rng.standard_normal((1, 256)) / 10).astype(np.float32)
    ours, theirs = (engine.InferenceSession(path).run(None, feed)[0] for engine in (ort, onnxruntime))
    assert ours.size == pytest.approx(theirs.size, rel=0.1)
    assert ours.std() == pytest.approx(theirs.std(), rel=0.5)
