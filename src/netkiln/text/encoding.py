"""Runs an encoder on many texts, in batches of like length."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netkiln.api.model import Model
from netkiln.base.dtypes import Array

_BATCH_TOKENS = 1024
_MOST_PADDING = 1.15  # the longest text of a batch, over its shortest
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def encode(model: Model, encodings: Sequence[Any], output: str) -> Array:
    """A row of that output for each of the tokenizer's encodings."""
    width = next(each.shape[1] for each in model.outputs if each.name == output)
    results = np.empty((len(encodings), int(width)), np.float32)
    for batch in _batches([len(each) for each in encodings]):
        shape = len(batch), max(len(encodings[batch[0]]), 1)
        inputs = {each.name: np.zeros(shape, np.int64) for each in model.inputs}
        for name, array in inputs.items():
            for row, number in enumerate(batch):
                array[row, : len(encodings[number])] = getattr(encodings[number], FIELDS[name])
        results[batch] = model.run(inputs)[output]
    return results


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """The positions of their texts, the longest first."""
    batch: list[int] = []
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        longest = lengths[batch[0]] if batch else 0
        if (len(batch) + 1) * longest > _BATCH_TOKENS or longest > _MOST_PADDING * lengths[number] + 1:
            yield batch
            batch = []
        batch.append(number)
    if batch:
        yield batch
