"""The back end for `model.onnx`, `model.pt2` and `model.kiln`."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from netkiln.api.model import Model
from netkiln.api.model import load as load_kiln
from netkiln.base import cpu
from netkiln.base.dtypes import Array
from netkiln.base.errors import Error, InputError
from netkiln.formats.kiln import TensorInfo, is_kiln
from netkiln.ir.types import format_shape
from netkiln.serve.backend import Instance, Setup
from netkiln.serve.completion import ConfigError, data_type_for
from netkiln.serve.messages import Request, Response, ServeError, Status
from netkiln.serve.signature import Port

_DEFAULT_BATCH = 32  # with dynamic batching
_ANY_BATCH = 2**20  # without it, there is no reason to refuse a large request


async def load(setup: Setup) -> list[Instance]:
    config = setup.config
    model = await asyncio.to_thread(_open, setup)
    _describe(config, model)
    signature = setup.complete()
    _check_ports("input", signature.inputs, model.inputs)
    _check_ports("output", signature.outputs, model.outputs)
    fed = {*signature.inputs, *_fed_by_scheduler(config)}
    if missing := [each.name for each in model.inputs if each.name not in fed and not each.optional]:
        raise ConfigError(f"the model's input '{missing[0]}' is not in its configuration", "input")
    return [_Runner(model) for _ in range(setup.instance_count)]


def _open(setup: Setup) -> Model:
    config = setup.config
    asked = (
        config.parameters["intra_op_thread_count"].string_value if "intra_op_thread_count" in config.parameters else ""
    )
    instances = sum(max(group.count, 1) for group in config.instance_group) or 1
    threads = setup.core.options.threads or max(cpu.default_threads() // instances, 1)
    threads = (int(asked) if asked.isdecimal() else 0) or threads
    if is_kiln(setup.file):
        return load_kiln(setup.file, threads=threads)
    from netkiln.api.compiling import compile  # a repository of compiled models starts without onnx

    return compile(setup.file, threads=threads)


def _fed_by_scheduler(config: Any) -> list[str]:
    sequences = config.sequence_batching
    return [*(each.name for each in sequences.control_input), *(each.input_name for each in sequences.state)]


def _describe(config: Any, model: Model) -> None:
    """Adds what the configuration leaves out."""
    if not config.input and not config.output and not config.max_batch_size:
        firsts = {each.shape[0] if len(each.shape) > 1 else 0 for each in (*model.inputs, *model.outputs)}
        if len(firsts) == 1 and isinstance(firsts.pop(), str):
            config.max_batch_size = _DEFAULT_BATCH if config.WhichOneof("scheduling_choice") else _ANY_BATCH
    hidden = {*_fed_by_scheduler(config), *(each.output_name for each in config.sequence_batching.state)}
    for declared, tensors in ((config.input, model.inputs), (config.output, model.outputs)):
        if not declared:
            for each in tensors:
                if each.name not in hidden:
                    declared.add(name=each.name, **({"optional": True} if each.optional else {}))
        by_name = {each.name: each for each in tensors}
        for entry in declared:
            if entry.name in by_name:
                _, dtype, shape, _ = by_name[entry.name]
                entry.data_type = entry.data_type or data_type_for(dtype)
                if not entry.dims:
                    entry.dims.extend(-1 if isinstance(n, str) else n for n in shape[bool(config.max_batch_size) :])
                if not entry.dims and config.max_batch_size:
                    entry.dims.append(1)
                    entry.reshape.SetInParent()


def _check_ports(role: str, ports: dict[str, Port], tensors: Sequence[TensorInfo]) -> None:
    by_name = {each.name: each for each in tensors}
    for name, port in ports.items():
        if name not in by_name:
            raise ConfigError(f"the model has no {role} '{name}'; it has {', '.join(by_name)}", f'"{name}"')
        _, dtype, shape, _ = by_name[name]
        stated = port.shape if port.reshape is None else port.reshape
        sizes = zip(stated, shape, strict=False)
        fits = len(stated) == len(shape) and all(isinstance(own, str) or size in (own, -1) for size, own in sizes)
        if dtype != port.dtype or not (fits or "..." in shape):
            both = f"{dtype} {format_shape(shape)} in the model, but {port.dtype} {format_shape(stated)}"
            raise ConfigError(f"{role} '{name}' is {both} in its configuration", f'"{name}"')


class _Runner:
    """An instance is a thread. The compiled code releases the GIL, and all instances share it and its weights."""

    depth = 8

    def __init__(self, model: Model) -> None:
        self._model, self._thread = model, ThreadPoolExecutor(1, "netkiln-model")
        self._loop = asyncio.get_running_loop()
        self._names = {each.name for each in model.inputs}

    def execute(self, batch: list[Request], done: Callable[[int], None]) -> None:
        def deliver(responses: list[Response], nanoseconds: int) -> None:
            done(nanoseconds)
            for request, response in zip(batch, responses, strict=True):
                request.respond(response)

        def work() -> None:
            start = time.monotonic_ns()
            # One request's bad data must not fail the others, so a batch that fails runs again, singly.
            responses = (self._run_together(batch) if len(batch) > 1 else None) or list(map(self._run_alone, batch))
            self._loop.call_soon_threadsafe(deliver, responses, time.monotonic_ns() - start)

        self._thread.submit(work)

    async def stop(self) -> None:
        self._thread.shutdown(wait=False)

    def _run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return self._model.run({name: array for name, array in inputs.items() if name in self._names})

    def _run_alone(self, request: Request) -> Response:
        if request.is_cancelled:
            return Response(error=ServeError("the request was cancelled", Status.CANCELLED))
        try:
            outputs = self._run(request.inputs)
            return Response({name: outputs[name] for name in request.outputs})
        except Exception as error:
            if not isinstance(error, Error):
                logging.getLogger("netkiln.serve").exception("model '%s' failed", request.model)
            status = Status.INVALID_ARG if isinstance(error, InputError) else Status.INTERNAL
            return Response(error=ServeError(str(error) or repr(error), status))

    def _run_together(self, batch: list[Request]) -> list[Response] | None:
        ends = np.cumsum([request.batch_size for request in batch])
        try:
            joined = {name: np.concatenate([each.inputs[name] for each in batch]) for name in batch[0].inputs}
            outputs = self._run(joined)
            wanted = {name for request in batch for name in request.outputs}
            if any(outputs[name].shape[:1] != (ends[-1],) for name in wanted):
                return None
        except Exception:
            return None
        return [
            Response({name: outputs[name][end - request.batch_size : end] for name in request.outputs})
            for request, end in zip(batch, ends, strict=True)
        ]
