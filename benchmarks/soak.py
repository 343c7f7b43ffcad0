"""A long run under abuse: `python -m benchmarks.soak [--requests N]`. Linux only.

While clients call four models over HTTP and gRPC, others reload the models, have their processes killed, and hang up.
Every reply must be right, or an error that a kill explains, and the server's memory must stay flat.
"""

import argparse
import asyncio
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import grpc
import numpy as np
import onnx
import uvloop
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.servers import NETKILN, Client, Server, running

HTTP_CLIENTS, GRPC_CLIENTS = 12, 4
REPLY_SECONDS = 30  # after which a reply counts as missing
FLAT_MB = 8

_CONFIG = """max_batch_size: 8
input { name: "x" data_type: TYPE_INT64 dims: 1 } output { name: "y" data_type: TYPE_INT64 dims: 1 }"""
_PYTHON = """
import os, signal
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([self.answer(request.inputs()[0])]) for request in requests]

    def answer(self, x):
        if x.as_numpy().item() < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return {}
"""
_DOUBLE = 'pb.Tensor("y", 2 * x.as_numpy())'
_CALL = 'pb.InferenceRequest(model_name="steady", requested_output_names=["y"], inputs=[x]).exec().output_tensors()[0]'
_GRAPH = '<ir_version: 9, opset_import: ["" : 18]> g (int64[b, 1] x) => (int64[b, 1] y) { y = Add(x, x) }'
MODELS = ["steady", "caller", "compiled", "victim"]  # each doubles its input. Only the last is ever killed

Call = partial[Awaitable[int | str]]  # takes a model and a number, and gives the output or the error


def write_repository(folder: Path) -> None:
    for name in MODELS:
        (folder / name / "1").mkdir(parents=True)
        is_batched = name in ("compiled", "victim")
        (folder / name / "config.pbtxt").write_text(_CONFIG + " dynamic_batching {}" * is_batched)
        if name == "compiled":
            onnx.save(onnx.parser.parse_model(_GRAPH), folder / name / "1/model.onnx")
        else:
            (folder / name / "1/model.py").write_text(_PYTHON.format(_CALL if name == "caller" else _DOUBLE))


def body_for(number: int) -> bytes:
    return b'{"inputs":[{"name":"x","datatype":"INT64","shape":[1,1],"data":[%d]}]}' % number


async def over_http(client: Client, model: str, number: int) -> int | str:
    status, body = await client.post(f"/v2/models/{model}/infer", body_for(number))
    reply = json.loads(body)
    return reply["outputs"][0]["data"][0] if status == 200 else reply["error"]


async def over_grpc(stub: service_pb2_grpc.GRPCInferenceServiceStub, model: str, number: int) -> int | str:
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[np.int64(number).tobytes()])
    request.inputs.add(name="x", datatype="INT64", shape=[1, 1])
    try:
        return int.from_bytes((await stub.ModelInfer(request)).raw_output_contents[0], "little")
    except grpc.aio.AioRpcError as error:
        return error.details()


def resident_mb(pid: int) -> float:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 2**20
    return 0


def children_of(pid: int) -> list[int]:
    children = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_text().rpartition(")")[2].split()[1]) == pid:
                children.append(int(status.parent.name))
    return children


class Soak:
    def __init__(self, server: Server, repository: Path, requests: int) -> None:
        self.server, self.repository, self.requests = server, repository, requests
        self.counts: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.memory: list[tuple[float, float]] = []  # the server's, and its largest model process's
        self._numbers, self._random = itertools.count(1), random.Random(0)
        self._is_done = False

    async def run(self) -> None:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{self.server.grpc}") as channel:
            self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            clients = [await Client.connect(self.server.http) for _ in range(HTTP_CLIENTS)]
            calls = [partial(over_http, each) for each in clients] + [partial(over_grpc, self._stub)] * GRPC_CLIENTS
            abuses = [(self._reload, 1), (self._kill, 3), (self._hang_up, 0.02), (self._note_memory, 0.5)]
            abusing = asyncio.gather(*(self._repeat(abuse, pause) for abuse, pause in abuses))
            await asyncio.gather(*map(self._call_repeatedly, calls))
            self._is_done = True
            await abusing
            for client in clients:
                client.close()

    async def _call_repeatedly(self, call: Call) -> None:
        while (number := next(self._numbers)) <= self.requests:
            model = self._random.choice(MODELS)
            try:
                async with asyncio.timeout(REPLY_SECONDS):
                    result = await call(model, number)
            except (OSError, EOFError) as error:
                self.faults[f"missing reply from {model}, {call.func.__name__}: {error!r}"] += 1
                return
            if result == 2 * number:
                self.counts["right replies"] += 1
            elif isinstance(result, int):
                self.faults[f"wrong reply from {model}"] += 1
            elif model == "victim" and ("signal 9" in result or "not ready" in result):
                self.counts["errors from the killed model"] += 1
            else:
                self.faults[f"error from {model}: {result}"] += 1

    async def _repeat(self, action: Callable[[Client], Awaitable[None]], pause: float) -> None:
        client = await Client.connect(self.server.http)
        while not self._is_done:
            await asyncio.wait_for(action(client), REPLY_SECONDS)
            await asyncio.sleep(pause)
        client.close()

    async def _reload(self, client: Client) -> None:
        model = MODELS[self.counts["reloads"] % len(MODELS)]
        (self.repository / model / "changed").write_text(str(self.counts["reloads"]))  # or loading would do nothing
        status, body = await client.post(f"/v2/repository/models/{model}/load")
        self.counts["reloads"] += 1
        if status != 200:
            self.faults[f"reloading {model}: {body!r}"] += 1

    async def _kill(self, client: Client) -> None:
        await over_http(client, "victim", -1)
        self.counts["kills"] += 1
        while await over_http(client, "victim", 1) != 2:
            await asyncio.sleep(0.05)

    async def _hang_up(self, _: Client) -> None:
        model = self._random.choice(MODELS)
        leaver = await Client.connect(self.server.http)
        leaver.send(f"/v2/models/{model}/infer", body_for(0), missing_bytes=self._random.choice([0, 0, 5]))
        call = asyncio.create_task(over_grpc(self._stub, model, 0))
        await asyncio.sleep(self._random.choice([0, 0.001]))
        leaver.close()
        call.cancel()
        self.counts["hang-ups"] += 2

    async def _note_memory(self, _: Client) -> None:
        largest = max(map(resident_mb, children_of(self.server.pid)), default=0)
        self.memory.append((resident_mb(self.server.pid), largest))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_repository(Path(folder))
        with running([*NETKILN, "--model-control-mode=explicit", "--load-model=*"], Path(folder)) as server:
            soak, began = Soak(server, Path(folder), options.requests), time.perf_counter()
            uvloop.run(soak.run())
    print(f"{options.requests:,} requests in {time.perf_counter() - began:.0f} s")
    for what, count in soak.counts.items():
        print(f"  {count:9,} {what}")
    for process, samples in zip(["server", "largest model process"], zip(*soak.memory, strict=True), strict=True):
        quarters = [median(part) for part in np.array_split(samples, min(4, len(samples)))]
        print(f"  MB in the {process}, by quarter of the run: {', '.join(f'{mb:.1f}' for mb in quarters)}")
        if quarters[-1] - quarters[min(1, len(quarters) - 1)] > FLAT_MB:  # the first quarter is warm-up
            soak.faults[f"the memory of the {process} grew"] += 1
    for fault, count in soak.faults.items():
        print(f"FAULT, {count} times: {fault}")
    print("It failed." if soak.faults else "No reply was wrong or missing, and memory was flat.")
    sys.exit(bool(soak.faults))


if __name__ == "__main__":
    main()
