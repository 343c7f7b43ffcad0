"""A real model, by its address on the Hub."""

from huggingface_hub import hf_hub_download

import netkiln as nk
from benchmarks import agreement, engines, models


def test_minilm_by_its_address():
    feed = next(iter(models.examples("minilm")))
    shapes = {name: array.shape for name, array in feed.items()}
    ours = nk.compile("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", shapes=shapes, cache=False)
    theirs = engines.load_onnxruntime(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), 2)
    assert agreement.difference(ours.run(feed), theirs(feed)) <= agreement.TOLERANCE
