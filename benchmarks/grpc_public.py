"""What grpcio's private interfaces are worth: `python -m benchmarks.grpc_public REPOSITORY`.

It serves `addsub_python` from `netkiln serve`, and from the same core behind each of grpcio's public servers.
"""

import argparse
import asyncio
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2

from benchmarks.servers import NETKILN, running
from benchmarks.serving import CONNECTIONS, compare, with_perf_analyzer
from netkiln.serve import main as server
from netkiln.serve.grpc.service import Service
from netkiln.serve.logs import LogSettings
from netkiln.serve.options import Options
from netkiln.serve.settings import Endpoint, Settings

MODEL = "addsub_python"
_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]


class _Call:
    """As much of `Call` as a unary method needs, with none of the limits."""

    metadata, is_over = (), False

    def __init__(self, data: bytes, finish) -> None:
        self._data, self.finish = data, finish

    def fail(self, error: Exception) -> None:
        raise error

    def receive(self, then) -> None:
        then(self._data)

    async def read(self) -> bytes:
        return self._data


def public_listener(kind: str) -> type:
    class Listener:
        def __init__(self, core, settings, bound, *_) -> None:
            self._service, self._address = Service(core, settings), f"127.0.0.1:{bound.getsockname()[1]}"
            self._loop = asyncio.get_running_loop()
            bound.close()

        async def _on_the_loop(self, path: str, data: bytes, context) -> bytes:
            future = self._loop.create_future()
            self._service.handle(path, _Call(data, future.set_result))
            return await future

        def _on_a_thread(self, path: str, data: bytes, context) -> bytes:
            replies = queue.SimpleQueue()
            self._loop.call_soon_threadsafe(self._service.handle, path, _Call(data, replies.put))
            return replies.get()

        async def start(self, _: int) -> None:
            answer = self._on_the_loop if kind == "aio" else self._on_a_thread
            methods = {name: partial(answer, f"/{_SERVICE.full_name}/{name}") for name in _SERVICE.methods_by_name}
            handlers = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
            self._server = grpc.aio.server() if kind == "aio" else grpc.server(ThreadPoolExecutor(CONNECTIONS))
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)])
            self._server.add_insecure_port(self._address)
            if started := self._server.start():
                await started

        async def stop(self) -> None:
            pass

    return Listener


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        kind, *ports = options.serve
        server.GrpcListener = public_listener(kind)
        settings = Settings(*(Endpoint("127.0.0.1", int(port)) for port in ports), None)
        server.run(Options([options.repository], control="explicit", load=[MODEL]), settings, LogSettings())
        return
    own = [sys.executable, "-m", __spec__.name, "{repository}", "--serve"]
    with ExitStack() as servers:
        ours = running([*NETKILN, "--model-control-mode=explicit", f"--load-model={MODEL}"], options.repository)
        load = partial(with_perf_analyzer, servers.enter_context(ours), MODEL)
        for kind in ("aio", "threads"):
            public = servers.enter_context(running([*own, kind, "{http}", "{grpc}"], options.repository))
            compare(f"over grpcio's {kind}", {"netkiln": load, kind: partial(with_perf_analyzer, public, MODEL)}, 5, 2)


if __name__ == "__main__":
    main()
