"""The back end for `model.onnx`, `model.pt2`, `model.kiln` and checkpoints."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from netkiln.api.model import Model
from netkiln.api.model import load as load_kiln
from netkiln.base import system
from netkiln.base.dtypes import Array
from netkiln.base.errors import CancelledError, Error, InputError, UnsupportedError
from netkiln.formats.edges import as_bytes
from netkiln.formats.kiln import is_kiln
from netkiln.runtime.cancellation import Cancellation
from netkiln.serve.backend import Instance, Setup
from netkiln.serve.compiled_config import configure
from netkiln.serve.messages import Request, Response, ServeError, Status
from netkiln.serve.options import Options
from netkiln.serve.ragged import Ragged
from netkiln.serve.text import loading as text_loading
from netkiln.serve.tidying import tidy_soon


async def load(setup: Setup, options: Options) -> list[Instance]:
    try:
        model = await asyncio.to_thread(_open, setup, options.threads)
        setup.task = text_loading.task_of(model, setup.config)
        if setup.task:
            return await text_loading.load(setup, model, options)
    finally:
        tidy_soon(asyncio.get_running_loop())
    configure(setup, model)
    ragged = Ragged(setup.config, model.inputs)
    return [_Runner(model, ragged) for group in setup.config.instance_group for _ in range(group.count)]


def _open(setup: Setup, threads: int | None) -> Model:
    config = setup.config
    instances = sum(max(group.count, 1) for group in config.instance_group) or 1
    weights = config.parameters["weights"].string_value if "weights" in config.parameters else setup.weights
    threads = threads or max(system.default_threads() // instances, 1)
    asked = config.parameters.get("intra_op_thread_count")
    if asked and asked.string_value.isdecimal():
        threads = int(asked.string_value) or threads
    if not setup.file.is_dir() and is_kiln(setup.file):
        if weights:
            raise InputError(f"'{setup.file}' is compiled already, so its weights cannot change. Give the original.")
        return load_kiln(setup.file, threads=threads)
    from netkiln.api.compiling import compile  # a repository of compiled models starts without onnx

    return compile(setup.file, threads=threads, weights=weights)


def _as_tensor(name: str, result: Any) -> Array:
    """Strings go as BYTES, and so do dictionaries, each as JSON."""
    if isinstance(result, np.ndarray) and not result.dtype.hasobject:
        return result
    if isinstance(result, np.ndarray):
        return np.fromiter(map(as_bytes, result.flat), object, result.size).reshape(result.shape)
    if result is None or not all(isinstance(row, dict) for row in result):
        raise UnsupportedError(f"output '{name}' is a sequence or an optional, which the protocol cannot carry")
    return np.fromiter((json.dumps(row).encode() for row in result), object, len(result))


class _Batch:
    """Requests that are lined up or running. A run is cancelled once no client waits for it."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self._run: tuple[list[Request], Cancellation] | None = None
        for request in requests:
            request.on_cancel = self._cancel_if_unwanted

    def begin(self, requests: list[Request]) -> Cancellation:
        """For a run on behalf of these. Those that only fill gaps between sequences have no client."""
        cancellation = Cancellation()
        self._run = [each for each in requests if each.sequence_id] or requests, cancellation
        self._cancel_if_unwanted()
        return cancellation

    def _cancel_if_unwanted(self) -> None:
        if (run := self._run) and all(request.is_cancelled for request in run[0]):
            run[1].cancel()


class _Runner:
    """An instance is a thread. The compiled code releases the GIL, and all instances share it and its weights."""

    depth = 8

    def __init__(self, model: Model, ragged: Ragged) -> None:
        self._model, self._ragged, self._thread = model, ragged, ThreadPoolExecutor(1, "netkiln-model")
        self._loop = asyncio.get_running_loop()
        self._names = {each.name for each in model.inputs}

    def execute(self, batch: list[Request], done: Callable[[int], None]) -> None:
        def deliver(responses: list[Response], nanoseconds: int) -> None:
            done(nanoseconds)
            for request, response in zip(batch, responses, strict=True):
                request.on_cancel = None
                request.respond(response)

        def work(watched: _Batch) -> None:
            start = time.monotonic_ns()
            # One request's bad data must not fail the others, so a batch that fails runs again, singly.
            responses = self._run_together(watched) if len(batch) > 1 else None
            responses = responses or [self._run_alone(request, watched.begin([request])) for request in batch]
            self._loop.call_soon_threadsafe(deliver, responses, time.monotonic_ns() - start)

        self._thread.submit(work, _Batch(batch))

    async def stop(self) -> None:
        self._thread.submit(self._let_go)
        self._thread.shutdown(wait=False)

    def _let_go(self) -> None:
        """After the last run. Whatever still refers to this instance must not keep the weights."""
        del self._model
        self._loop.call_soon_threadsafe(tidy_soon, self._loop)

    def _run(self, inputs: dict[str, Array], cancellation: Cancellation) -> dict[str, Array]:
        if cancellation.is_cancelled:  # finding the code may take a compile
            raise CancelledError
        own = {name: array for name, array in inputs.items() if name in self._names}
        results = self._model._run(own, cancellation=cancellation)
        return {name: _as_tensor(name, result) for name, result in results.items()}

    def _run_alone(self, request: Request, cancellation: Cancellation) -> Response:
        try:
            return self._answer([request], cancellation)[0]
        except CancelledError:
            return Response(error=ServeError("the request was cancelled", Status.CANCELLED))
        except Exception as error:
            if not isinstance(error, Error):
                logging.getLogger("netkiln.serve").exception("model '%s' failed", request.model)
            status = Status.INVALID_ARG if isinstance(error, InputError) else Status.INTERNAL
            return Response(error=ServeError(str(error) or repr(error), status))

    def _run_together(self, watched: _Batch) -> list[Response] | None:
        batch = watched.requests
        try:
            return self._answer(batch, watched.begin(batch))
        except Exception:
            return None

    def _answer(self, batch: list[Request], cancellation: Cancellation) -> list[Response]:
        outputs = self._run(self._ragged.join(batch), cancellation)
        wanted = {name for request in batch for name in request.outputs}
        parts = {name: self._ragged.split(batch, name, outputs[name]) for name in wanted}
        return [Response({name: parts[name][at] for name in request.outputs}) for at, request in enumerate(batch)]
