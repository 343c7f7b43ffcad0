"""Joins and splits a compiled model's batches, with Triton's `allow_ragged_batch`, `batch_input` and `batch_output`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tritonclient.grpc import model_config_pb2

from netkiln.base.dtypes import Array
from netkiln.base.errors import ModelError
from netkiln.formats.kiln import TensorInfo
from netkiln.serve.completion import ConfigError, dtype_in
from netkiln.serve.messages import Request

_KIND = model_config_pb2.BatchInput


def flattened_inputs(config: Any, inputs: Sequence[TensorInfo]) -> set[str]:
    """The ragged inputs that the model takes as one run of all the requests' elements."""
    flat = {each.name for each in inputs if len(each.shape) == 1}
    return {
        each.name for each in config.input if each.allow_ragged_batch and each.name in flat and config.max_batch_size
    }


def made_inputs(config: Any) -> dict[str, Any]:
    return {name: each for each in config.batch_input for name in each.target_name}


def scattered_outputs(config: Any) -> dict[str, Any]:
    return {name: each for each in config.batch_output for name in each.target_name}


class Ragged:
    def __init__(self, config: Any, inputs: Sequence[TensorInfo]) -> None:
        self._flat, self._made = flattened_inputs(config, inputs), made_inputs(config)
        self._is_batched = config.max_batch_size > 0
        _check(config, {each.name: each for each in inputs})
        dims = {each.name: (-1,) * self._is_batched + tuple(each.dims) for each in config.output}
        self._scattered = {name: (dims[name], each.source_input[0]) for name, each in scattered_outputs(config).items()}

    def join(self, batch: Sequence[Request]) -> dict[str, Array]:
        joined = {}
        for name in batch[0].inputs:
            arrays = [each.inputs[name].ravel() if name in self._flat else each.inputs[name] for each in batch]
            joined[name] = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        for name, entry in self._made.items():
            shapes = [each.inputs[entry.source_input[0]].shape for each in batch]
            joined[name] = _describe(entry.kind, shapes).astype(dtype_in(entry, name))
        return joined

    def split(self, batch: Sequence[Request], name: str, output: Array) -> list[Array]:
        if name in self._scattered:
            return self._scatter(batch, name, output.ravel())
        if len(batch) == 1:
            return [output]
        ends = list(itertools.accumulate(each.batch_size for each in batch))
        if output.shape[:1] != (ends[-1],):
            raise ModelError(f"output '{name}' has shape {list(output.shape)}, but the batch's size is {ends[-1]}")
        return np.split(output, ends[:-1])

    def _scatter(self, batch: Sequence[Request], name: str, flat: Array) -> list[Array]:
        dims, source = self._scattered[name]
        shapes = [
            [own if size == -1 else size for size, own in zip(dims, (*each.inputs[source].shape, *dims), strict=False)]
            for each in batch
        ]
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        if flat.size != ends[-1]:
            raise ModelError(f"output '{name}' has {flat.size} elements, but the shapes of '{source}' make {ends[-1]}")
        return [part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True)]


def _describe(kind: int, shapes: list[tuple[int, ...]]) -> Array:
    counts = np.array([math.prod(shape) for shape in shapes])
    match kind:
        case _KIND.BATCH_ELEMENT_COUNT:
            return counts
        case _KIND.BATCH_ACCUMULATED_ELEMENT_COUNT:
            return counts.cumsum()
        case _KIND.BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO:
            return np.insert(counts.cumsum(), 0, 0)
        case _KIND.BATCH_MAX_ELEMENT_COUNT_AS_SHAPE:
            return np.zeros(counts.max())
    items = np.array([shape[1:] for shape in shapes for _ in range(shape[0])])
    return items if kind == _KIND.BATCH_ITEM_SHAPE else items.ravel()


def _check(config: Any, inputs: dict[str, TensorInfo]) -> None:
    sources = {each.name: each for each in config.input if not each.optional}
    outputs = {each.name: each for each in config.output}
    for role, targets in (("batch_input", inputs), ("batch_output", outputs)):
        for entry in getattr(config, role):
            if len(entry.source_input) != 1 or entry.source_input[0] not in sources:
                raise ConfigError(f"a {role} needs one source_input, of {', '.join(sources)}", role)
            if unknown := [name for name in entry.target_name if name not in targets]:
                raise ConfigError(f"the target_name '{unknown[0]}' is not one of {', '.join(targets)}", role)
    for name, entry in made_inputs(config).items():
        if (dtype := dtype_in(entry, name)) != inputs[name].dtype:
            raise ConfigError(f"'{name}' is {inputs[name].dtype} in the model, but {dtype} in batch_input", f'"{name}"')
    for name, entry in scattered_outputs(config).items():
        if -1 in outputs[name].dims[len(sources[entry.source_input[0]].dims) :]:
            raise ConfigError(f"output '{name}' has a free size where its source_input has no axis", f'"{name}"')
