"""`model_warmup`: requests that each instance runs before its model serves."""

import asyncio
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import FileError, ModelError
from netkiln.serve.backend import Instance, Setup
from netkiln.serve.completion import ConfigError, dtype_in
from netkiln.serve.memory import require_memory
from netkiln.serve.messages import Request, Response, ServeError
from netkiln.serve.protocol.tensors import element_count, from_bytes


async def warm_up(setup: Setup, instances: Sequence[Instance]) -> None:
    """They count in no statistics. One that fails fails the load."""
    for sample in setup.config.model_warmup:
        try:
            inputs = {name: _tensor(setup, name, each) for name, each in sample.inputs.items()}
            if not setup.config.max_batch_size and sample.batch_size > 1:
                raise ServeError("its batch_size is above 1, but the model has no max_batch_size")
            for instance in instances:
                for _ in range(sample.count or 1 if sample.batch_size else 0):  # Triton skips a batch_size of 0
                    await _run(instance, [_request(setup, inputs) for _ in range(sample.batch_size)], setup.task)
        except (ServeError, MemoryError) as error:
            raise ModelError(f"the warm-up sample '{sample.name}' failed: {error}") from None


def _tensor(setup: Setup, name: str, described: Any) -> Array:
    dtype, shape = dtype_in(described, name), [1] * bool(setup.config.max_batch_size) + list(described.dims)
    nbytes = element_count(shape) * dtype.itemsize
    require_memory(nbytes)
    match described.WhichOneof("input_data_type"):
        case "input_data_file":
            data = _read(setup.folder / "warmup", described.input_data_file)
            return from_bytes(data if dtype.hasobject else data[:nbytes], dtype, shape)
        case None:
            raise ConfigError(f"warm-up input '{name}' needs zero_data, random_data or input_data_file", f'"{name}"')
        case "random_data" if not dtype.hasobject:
            # Small numbers, which also suit an input that indexes a table.
            values = np.random.default_rng(0).random(math.prod(shape), np.float32).reshape(shape)
            return (values.round() if dtype.kind in "biu" else values).astype(dtype)
    return np.full(shape, b"" if dtype.hasobject else 0, dtype)


def _read(folder: Path, name: str) -> bytes:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ConfigError(f"the warm-up file '{name}' must lie in the model's folder 'warmup'", name)
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise FileError(f"cannot read '{folder / name}': {error.strerror}") from None


def _request(setup: Setup, inputs: dict[str, Array]) -> Request:
    """A sample also gives the inputs that the sequence batcher would."""
    sequences = setup.config.sequence_batching
    fed = {*(each.name for each in sequences.control_input), *(each.input_name for each in sequences.state)}
    request = Request(setup.name, str(setup.version), inputs={x: inputs[x] for x in inputs if x not in fed})
    setup.complete().admit(request)
    request.inputs = {**inputs, **request.inputs}
    return request


async def _run(instance: Instance, batch: list[Request], task: str) -> None:
    events: asyncio.Queue[Response] = asyncio.Queue()
    for request in batch:
        request.respond = events.put_nowait
    batches = [[each] for each in batch] if task else [batch]  # a text model joins them itself
    for each in batches:
        instance.execute(each, lambda _: events.put_nowait(Response()))
    unfinished = len(batch) + len(batches)
    while unfinished:
        response = await events.get()
        if response.error:
            raise response.error
        unfinished -= response.final
