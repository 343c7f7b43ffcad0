"""Prints the passages in order of how well they answer the question."""

import argparse
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from tokenizers import Tokenizer

FIELDS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}


def score(client: triton.InferenceServerClient, question: str, passages: list[str]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)
    encodings = tokenizer.encode_batch([(question, passage) for passage in passages])
    inputs = []
    for name, field in FIELDS.items():
        array = np.array([getattr(each, field) for each in encodings], np.int64)
        inputs.append(triton.InferInput(name, list(array.shape), "INT64").set_data_from_numpy(array))
    return client.infer("reranker", inputs).as_numpy("logits").ravel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("passages", nargs="+")
    parser.add_argument("--url", default="127.0.0.1:8000")
    arguments = parser.parse_args()
    with triton.InferenceServerClient(arguments.url) as client:
        scores = score(client, arguments.question, arguments.passages)
    for value, passage in sorted(zip(scores, arguments.passages, strict=True), reverse=True):
        print(f"{value:6.2f}  {passage}")
