"""The text-embeddings example, fetched as its README says, against ONNX Runtime."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks import engines
from netkiln.serve.core import Core
from netkiln.serve.messages import Request
from netkiln.serve.options import Options
from tests.serve.python_models import infer

EXAMPLE = Path(__file__).parents[2] / "examples/embeddings"
TEXTS = ["How do I bake bread?", "A recipe for a sourdough loaf", "The train to Oslo is late", "", "très long " * 200]
TEXTS += [f"There are {count} apples" for count in range(27)]


def expected_embeddings(models):
    """One text at a time, unpadded."""
    tokenizer = Tokenizer.from_file(str(models / "tokenizer/1/tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    run = engines.load_onnxruntime(models / "minilm/1/model.onnx", 2)
    for text in TEXTS:
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = run(feed)["last_hidden_state"][0].mean(axis=0)
        yield mean / np.linalg.norm(mean)


async def served_embeddings(models):
    """Each text as a request of its own, all at once, and then all in one request."""
    core = Core(Options([models]))
    await core.start()

    async def embed(texts):
        inputs = {"text": np.array([[text.encode()] for text in texts], dtype=object)}
        return (await infer(core, Request("embed", inputs=inputs))).outputs["embedding"]

    try:
        apart = np.concatenate(await asyncio.gather(*(embed([text]) for text in TEXTS)))
        assert core.catalog.find("minilm").statistics.execution_count < len(TEXTS)
        return apart, await embed(TEXTS)
    finally:
        await core.stop()


def test_each_text_gets_its_own_embedding(tmp_path):
    example = shutil.copytree(EXAMPLE, tmp_path / "example")
    subprocess.run([sys.executable, example / "fetch.py"], check=True)
    expected = np.stack(list(expected_embeddings(example / "models")))
    for embeddings in asyncio.run(served_embeddings(example / "models")):
        np.testing.assert_allclose(embeddings, expected, atol=1e-4)
    bread, sourdough, train = expected[:3]
    assert bread @ sourdough > bread @ train + 0.3
