"""Takes a reranker from PyTorch to int8, checks it on a board, and writes a model repository."""

import argparse
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import netkiln as nk

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
FOLDER = Path(__file__).parent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--on", default="qemu://aarch64", metavar="URL", help="the board")
url = parser.parse_args().on

# 1. Export the module, with the batch and the length left free.
tokenizer = AutoTokenizer.from_pretrained(NAME)
module = AutoModelForSequenceClassification.from_pretrained(NAME).eval()
answers = json.loads((FOLDER / "samples.json").read_text())
example = dict(tokenizer(list(answers)[:2], list(answers.values())[:2], padding=True, return_tensors="pt"))
free = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
program = torch.export.export(module, (), example, dynamic_shapes=dict.fromkeys(example, free))

# 2. Quantize it on every question with every answer.
pairs = itertools.product(answers, answers.values())
graph = nk.quantize(program, (dict(tokenizer(*pair, return_tensors="np")) for pair in pairs))
print(graph.report)

# 3. Run it on the board, and compare with this machine and with PyTorch.
model = nk.compile(graph)
inputs = {name: tensor.numpy() for name, tensor in example.items()}
with nk.connect(url) as board:
    there = board.load(nk.compile(graph, target=board.target)).run(inputs)["logits"].ravel()
here = model.run(inputs)["logits"].ravel()
with torch.no_grad():
    original = module(**example).logits.numpy().ravel()
print(f"Scores from PyTorch: {original}\nIn int8, here: {here}\nIn int8, on {url}: {there}")
if not np.allclose(there, original, rtol=0, atol=0.5):  # scores run from about -11 to 11
    sys.exit("The board's scores are too far from PyTorch's.")

# 4. Write the repository. Neither the server nor the client needs PyTorch.
version = FOLDER / "models/reranker/1"
version.mkdir(parents=True, exist_ok=True)
model.save(version / "model.kiln")
tokenizer.backend_tokenizer.save(str(FOLDER / "tokenizer.json"))
