"""Carries out what a model's process asks of the server: inference on other models, loading and unloading."""

import asyncio
import socket
from collections.abc import Coroutine
from functools import partial
from typing import Any

from netkiln.base.errors import Error
from netkiln.serve.host import Host
from netkiln.serve.memory import describe_shortage
from netkiln.serve.messages import Request, Response, ServeError, Status
from netkiln.serve.python import wire
from netkiln.serve.python.direct.grants import Reception
from netkiln.serve.python.link import Link


class Switchboard:
    def __init__(self, host: Host, connection: socket.socket, door: socket.socket, reception: Reception) -> None:
        self._host, self._door, self._reception = host, door, reception
        self._link = Link(connection, self._receive, on_hangup=lambda: None)
        self._open: dict[int, Request] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        self._link.close()
        self._door.close()
        for request in list(self._open.values()):
            request.cancel()

    def cancel_calls(self) -> None:
        """But for the steps of sequences, whose state needs every one."""
        for request in list(self._open.values()):
            if not request.sequence_id:
                request.cancel()

    def _receive(self, message: wire.Message) -> None:
        kind, key, arguments = message
        try:
            match kind:
                case wire.INFER:
                    self._reception.is_open = False
                    self._infer(key, arguments)
                case wire.CONNECT:
                    self._reception.is_open = False
                    self._connect(key, *arguments)
                case wire.CANCEL if key in self._open:
                    self._open[key].cancel()
                case wire.IS_READY:
                    self._start(key, self._host.catalog.probe_model(*arguments))
                case wire.READ_METRIC:
                    self._respond(key, Response(parameters={"value": self._host.custom_metrics.find(*arguments).value}))
                case wire.UPDATE_METRIC:
                    identity, action, amount = arguments
                    self._host.custom_metrics.find(*identity).update(action, amount)
                case wire.WARN:
                    self._reception.warn_of_output(*arguments)
                case wire.LOAD:
                    self._start(key, self._host.control.load(*arguments))
                case wire.UNLOAD:
                    self._start(key, self._host.control.unload(*arguments))
        except Exception as error:  # the model would wait for ever
            self._refuse(key, error)

    def _infer(self, key: int, arguments: wire.Message) -> None:
        model, version, is_stream, callers, name, inputs, outputs, parameters, *details = arguments
        sequence, flags, timeout, trace = details
        if not is_stream and self._host.catalog.find(model, version).is_decoupled:
            raise ServeError(f"model '{model}' is decoupled: call it with decoupled=True")
        request = Request(model, version, name, wire.unpack_arrays(inputs), outputs, parameters, sequence)
        request.callers, request.timeout_microseconds, request.trace = callers, timeout, trace
        if flags:
            request.sequence_start = bool(flags & wire.SEQUENCE_START)
            request.sequence_end = bool(flags & wire.SEQUENCE_END)
        self._open[key] = request
        self._host.submit(request, partial(self._respond, key), is_stream)

    def _connect(self, key: int, name: str, version: str) -> None:
        model = self._host.catalog.find(name, version)
        reception = getattr(model.active[0], "reception", None) if len(model.active) == 1 else None
        if not (reception and model.is_ready and reception.connect(model, self._door)):
            raise ServeError(f"model '{name}' takes no direct calls", Status.UNSUPPORTED)
        self._respond(key, Response())

    def _start(self, key: int, action: Coroutine[Any, Any, bool | None]) -> None:
        async def run() -> None:
            try:
                outcome = await action
            except Exception as error:
                self._refuse(key, error)
            else:
                self._respond(key, Response(parameters={"value": bool(outcome)}))

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _refuse(self, key: int, error: Exception) -> None:
        if not isinstance(error, ServeError):
            error = ServeError(str(error) if isinstance(error, Error) else repr(error), Status.INTERNAL)
        self._respond(key, Response(error=error))

    def _respond(self, key: int, response: Response) -> None:
        if response.final:
            self._open.pop(key, None)
        error = response.error and (response.error.message, response.error.status.value)
        try:
            self._link.send_now((key, wire.pack_arrays(response.outputs), error, response.parameters, response.final))
        except MemoryError as shortage:
            self._link.send_now((key, {}, (describe_shortage(shortage), Status.INTERNAL.value), {}, response.final))
