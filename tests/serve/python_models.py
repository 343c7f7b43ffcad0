"""Small Python models for the back end's tests, and ways to call them."""

import asyncio
import functools
import os
import textwrap
from contextlib import asynccontextmanager

import numpy as np
import uvloop

from netkiln.serve.core import Core
from netkiln.serve.messages import Request
from netkiln.serve.options import Options

# The request carries the code to run, so that one process serves many tests.
SCRIPTED = """
import asyncio, json, os, signal, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def text(value) -> pb_utils.Tensor:
    return pb_utils.Tensor("y", np.array([value], dtype=object))


def reply(value) -> pb_utils.InferenceResponse:
    return pb_utils.InferenceResponse([text(value)])


def read(response):
    if response.has_error():
        return f"{response.error().code().name}: {response.error().message()}"
    return response.output_tensors()[0].as_numpy()[0].decode() if response.output_tensors() else None


def to(model, code, **options):
    inputs = [pb_utils.Tensor("code", np.array([code], dtype=object))]
    return pb_utils.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=[], **options)


def call(model, code, **options):
    return read(to(model, code, **options).exec())


def path(name):
    return os.path.join(pb_utils.get_model_dir(), "..", "..", name)


def mark(name):
    open(path(name), "w").close()


def wait_for(name):
    while not os.path.exists(path(name)):
        time.sleep(0.002)


def run(model, request):
    *statements, last = pb_utils.get_input_tensor_by_name(request, "code").as_numpy()[0].decode().split("\\n")
    names = {**globals(), "self": model, "request": request}
    exec("\\n".join(statements), names)
    return eval(last, names)


class TritonPythonModel:
    def initialize(self, args):
        self.args, self.seen = args, []

    def execute(self, requests):
        result = run(self, requests[0])
        return [reply(result)] if isinstance(result, str | int) else result
"""
CONFIG = """
input { name: "code" data_type: TYPE_STRING dims: 1 }
output { name: "y" data_type: TYPE_STRING dims: 1 }
"""
DECOUPLED = CONFIG + "model_transaction_policy { decoupled: true }"


def write(repository, name, methods="", config=CONFIG, source=SCRIPTED):
    """`methods` are added to the model's class."""
    folder = repository / name / "1"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(source + textwrap.indent(textwrap.dedent(methods), "    "))
    (repository / name / "config.pbtxt").write_text(config)
    return folder


@asynccontextmanager
async def serving(repository, **options):
    core = Core(Options([repository], **{"control": "explicit", "load": ["*"], "exit_timeout_seconds": 5, **options}))
    await core.start()
    try:
        async with asyncio.timeout(120):
            yield core
    finally:
        await core.stop()


def request_for(model, code, **fields):
    return Request(model, inputs={"code": np.array([code.encode()], dtype=object)}, **fields)


def text_of(response):
    if response.error:
        return f"{response.error.status.name}: {response.error.message}"
    return None if response.is_empty else response.outputs["y"][0].decode()


def submit(core, request):
    """A future of the texts of all its responses."""
    texts, future = [], asyncio.get_running_loop().create_future()

    def respond(response):
        texts.append(text_of(response))
        if response.final:
            future.set_result(texts)

    core.submit(request, respond)
    return future


async def infer(core, request):
    future = asyncio.get_running_loop().create_future()
    core.submit(request, future.set_result, is_stream=False)
    if error := (await future).error:
        raise error
    return future.result()


async def run(core, model, code, **fields):
    [text] = await submit(core, request_for(model, code, **fields))
    return text


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def is_alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


def in_event_loop(test):
    @functools.wraps(test)
    def run_test(*arguments, **keywords):
        uvloop.run(test(*arguments, **keywords))

    return run_test
