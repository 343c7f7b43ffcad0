"""The program of a model's process: it imports `model.py`, then runs the batches that the server sends."""

import importlib.machinery
import importlib.util
import inspect
import json
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from netkiln.serve.python import API_NAME, api, caller, wire
from netkiln.serve.python.channel import Channel, inherited_socket
from netkiln.serve.python.direct.serving import Peers
from netkiln.serve.python.execution import Executor, ServerRoute, describe
from netkiln.serve.python.flags import BATCHES_STARTED, Flags

_BINDINGS_NAME = "c_python_backend_utils"  # where Triton defines the classes, and some models import them from
_probes: queue.SimpleQueue[bytes] = queue.SimpleQueue()


def import_model(file: Path, source: bytes) -> Any:
    """The version's folder is a package, and is on the path too, so both ways to import a neighbour work."""
    folder = file.parent
    sys.path += [str(folder), str(folder.parent)]
    package = sys.modules[folder.name] = ModuleType(folder.name)
    package.__path__ = [str(folder)]
    name = f"{folder.name}.{file.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    if not hasattr(module, "TritonPythonModel"):
        raise api.TritonModelException(f"{file} has no class TritonPythonModel")
    if not hasattr(module.TritonPythonModel, "execute"):
        raise api.TritonModelException(f"TritonPythonModel in {file} has no method `execute`")
    return module.TritonPythonModel


def complete_config(model_class: Any, config: str | None) -> str | None:
    if config is None or not hasattr(model_class, "auto_complete_config"):
        return None
    is_method = inspect.isfunction(inspect.getattr_static(model_class, "auto_complete_config"))
    takes_self = is_method and len(inspect.signature(model_class.auto_complete_config).parameters) > 1
    completed = (model_class() if takes_self else model_class).auto_complete_config(api.ModelConfig(config))
    if not isinstance(completed, api.ModelConfig):
        raise api.TritonModelException("`auto_complete_config` must return the ModelConfig that it was given")
    return json.dumps(completed.as_dict())


def run(work: Channel, calls: Channel, callees_door: socket.socket, callers_door: socket.socket, flags: Flags) -> None:
    peers = Peers(work, callees_door, flags)
    try:
        _, name, label, file, source, config = work.receive()[0]
        caller.current = caller.Caller(calls, callers_door, peers.dismiss_all, name, label, Path(file).parent, flags)
        model_class = import_model(Path(file), source)
        work.send((wire.READY, complete_config(model_class, config)))

        _, arguments, is_decoupled = work.receive()[0]
        model = model_class()
        executor = Executor(model, is_decoupled, caller.current, peers.lock)
        if hasattr(model, "initialize"):
            executor.finish(model.initialize(arguments))
        work.send((wire.READY, executor.has_probe))
    except Exception as error:
        work.send((wire.FAILED, describe(error)))
        return

    if executor.has_probe:
        threading.Thread(target=answer_probes, args=(executor, work), daemon=True).start()
    route = ServerRoute(work, flags)
    for message in peers.serve_between_messages(executor):
        if message[0] == wire.EXECUTE:
            flags.numbers[BATCHES_STARTED] += 1
            executor.execute(message[1], route)
        elif message[0] == wire.PEER:
            peers.admit(message[1])
        else:
            break
    peers.dismiss_all()
    if hasattr(model, "finalize"):
        executor.finish(model.finalize())


def answer_probes(executor: Executor, work: Channel) -> None:
    while _probes.get():
        work.send((wire.READINESS, executor.probe()))


def end_with_server(lifeline: int) -> None:
    while probe := os.read(lifeline, 1):
        _probes.put(probe)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    work, calls, callees_door, callers_door, lifeline, shared = map(int, sys.argv[2:])
    del sys.argv[1:]  # a model may parse them
    threading.Thread(target=end_with_server, args=(lifeline,), daemon=True).start()
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.modules[API_NAME] = sys.modules[_BINDINGS_NAME] = api
    try:
        run(
            Channel(work), Channel(calls), inherited_socket(callees_door), inherited_socket(callers_door), Flags(shared)
        )
    except SystemExit as request:
        os._exit(request.code if isinstance(request.code, int) else 1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    # A thread that the model left running must not keep the process alive.
    if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread()):
        os._exit(0)


if __name__ == "__main__":
    main()
