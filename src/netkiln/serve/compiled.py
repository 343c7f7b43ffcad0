"""The back end for `model.onnx`, `model.pt2` and `model.kiln`."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from netkiln.api.model import Model
from netkiln.api.model import load as load_kiln
from netkiln.base import cpu
from netkiln.base.dtypes import Array
from netkiln.base.errors import Error, InputError
from netkiln.formats.kiln import is_kiln
from netkiln.serve.backend import Instance, Setup
from netkiln.serve.compiled_config import configure
from netkiln.serve.messages import Request, Response, ServeError, Status


async def load(setup: Setup) -> list[Instance]:
    model = await asyncio.to_thread(_open, setup)
    configure(setup, model)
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
