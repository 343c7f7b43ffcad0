"""An instance of a Python model: it lines batches up for its process, and replaces the process if it dies."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from netkiln.base.errors import Error, FileError
from netkiln.serve.backend import Setup
from netkiln.serve.completion import fill_defaults, passive_flags
from netkiln.serve.config import as_json, merge_json
from netkiln.serve.host import Host
from netkiln.serve.memory import describe_shortage
from netkiln.serve.messages import Request, Response, ServeError, Status
from netkiln.serve.python import wire
from netkiln.serve.python.direct.grants import Reception
from netkiln.serve.python.flags import BATCHES_STARTED, MAX_OPEN_REQUESTS
from netkiln.serve.python.process import ModelProcess

log = logging.getLogger("netkiln.serve")

PIPELINE_DEPTH = 16
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 4.0
ABANDONED_CALL_SECONDS = 0.1  # between looks for calls that a model makes on behalf of clients who have gone
STABLE_SECONDS = 5.0  # a process that lived this long is replaced without a pause

_PROCESS_NUMBERS = itertools.count()

Batch = tuple[list[Request], Callable[[int], None]]


class PythonInstance:
    def __init__(self, setup: Setup, host: Host, source: bytes, siblings: list[PythonInstance]) -> None:
        self.depth, self.label = 0, ""
        self._setup, self._host, self._siblings = setup, host, siblings
        self._source = source  # a restart runs the code that was loaded, whatever has become of the file
        self._arguments: dict[str, str] = {}
        self._has_probe = False
        self._process: ModelProcess
        self._batches: deque[Batch] = deque()  # unfinished, oldest first
        self._batches_finished = 0  # by this process
        self._open: dict[int, Request] = {}  # sent, and without a final response, by key
        self._free_keys: list[int] = []
        self._refusal: ServeError | None = None
        self._restart: asyncio.Task[None] | None = None
        self._pause_seconds = self._up_since = 0.0
        self._abandonment_check: asyncio.TimerHandle | None = None

    @property
    def reception(self) -> Reception:
        return self._process.reception

    @property
    def is_busy(self) -> bool:
        """With a call that the core does not know of."""
        return self.reception.is_busy

    @property
    def probe(self) -> Callable[[], Awaitable[bool]] | None:
        """Asks the model's own `is_ready`, if it has one and is up."""
        return self._process.probe if self._has_probe and self.depth else None

    async def spawn(self, config_to_complete: str | None = None) -> str | None:
        """Starts a process and imports the model. Returns what `auto_complete_config` made of the configuration."""
        setup = self._setup
        self._process = ModelProcess(setup.name, self._host, self._receive, self._on_end)
        self._batches_finished = 0
        self.label = f"{setup.name}/{next(_PROCESS_NUMBERS)}"
        model = setup.name, self.label, str(setup.file.absolute()), self._source
        completed: str | None = await self._process.ask(wire.IMPORT, *model, config_to_complete)
        return completed

    async def initialize(self, name: str, kind: str) -> None:
        setup, config = self._setup, self._setup.config
        self._arguments = {
            "model_config": json.dumps(as_json(config)),
            "model_instance_kind": kind,
            "model_instance_name": name,
            "model_instance_device_id": "0",
            "model_repository": str(setup.folder.absolute()),
            "model_version": str(setup.version),
            "model_name": setup.name,
        }
        await self._initialize()

    def execute(self, batch: list[Request], done: Callable[[int], None]) -> None:
        if self._refusal:
            self._fail(self._refusal, batch, [(batch, done)])
            return
        self._batches.append((batch, done))
        if self.depth:
            self._send(batch)

    async def stop(self) -> None:
        is_idle = self.depth and not self._batches and not self.is_busy
        self.depth = 0
        if self._restart:
            self._restart.cancel()
            await asyncio.wait([self._restart])
        if hasattr(self, "_process"):
            await (self._process.finalize() if is_idle else self._process.kill())
        error = ServeError(f"model '{self._setup.name}' was stopped before it answered", Status.UNAVAILABLE)
        self._fail(error, *self._take_started())
        self._fail_lined_up(error)

    async def _initialize(self) -> None:
        is_decoupled = self._setup.config.model_transaction_policy.decoupled
        self._has_probe = await self._process.ask(wire.INITIALIZE, self._arguments, is_decoupled)
        if self._process.has_ended:
            raise ServeError("its process ended right after `initialize`", Status.INTERNAL)
        self.depth, self._up_since = PIPELINE_DEPTH, time.monotonic()

    def _send(self, batch: list[Request]) -> None:
        packed = []
        for request in batch:
            try:
                inputs = wire.pack_arrays(request.inputs)
            except MemoryError as shortage:
                request.respond(Response(error=ServeError(describe_shortage(shortage), Status.INTERNAL)))
                continue
            key = self._free_keys.pop() if self._free_keys else len(self._open)
            if key >= MAX_OPEN_REQUESTS:
                problem = f"model '{self._setup.name}' has {key} requests that it has not finished"
                request.respond(Response(error=ServeError(problem, Status.UNAVAILABLE)))
                continue
            self._open[key] = request
            self._process.flags.cancelled[key] = request.is_cancelled
            request.on_cancel = partial(self._cancel, key)
            flags = request.sequence_start * wire.SEQUENCE_START + request.sequence_end * wire.SEQUENCE_END
            details = request.parameters, request.sequence_id, flags, request.timeout_microseconds, request.trace
            packed.append((key, request.callers, request.id, inputs, request.outputs, *details))
        if batch and batch[0].callers and len(self._batches) == 1:  # another model's process stands still meanwhile
            self._process.work.send_now((wire.EXECUTE, packed))
        else:
            self._process.work.send((wire.EXECUTE, packed))

    def _cancel(self, key: int) -> None:
        self._process.flags.cancelled[key] = True
        if not self._abandonment_check:
            self._check_abandonment_later()

    def _check_abandonment_later(self) -> None:
        loop = asyncio.get_running_loop()
        self._abandonment_check = loop.call_later(ABANDONED_CALL_SECONDS, self._end_abandoned_calls)

    def _end_abandoned_calls(self) -> None:
        """A call does not say which request it serves, so the calls end when all that have begun are cancelled."""
        self._abandonment_check = None
        if not any(request.is_cancelled for request in self._open.values()):
            return
        self._check_abandonment_later()
        running = self._process.flags.numbers[BATCHES_STARTED] - self._batches_finished
        lined_up = {request for batch, _ in list(self._batches)[running:] for request in batch}
        begun = [request for request in self._open.values() if request not in lined_up]
        if begun and not self.is_busy and all(each.is_cancelled and not each.sequence_id for each in begun):
            self._process.switchboard.cancel_calls()

    def _receive(self, replies: list[wire.Reply], batch_ns: int | None) -> None:
        for key, outputs, error, parameters, final in replies:
            request = self._open[key]
            if final:
                del self._open[key]
                self._free_keys.append(key)
                request.on_cancel = None
            if error:
                response = Response(error=ServeError(error[0], Status(error[1])), final=final)
            elif outputs is None:
                response = Response(is_empty=True)
            else:
                try:
                    response = Response(wire.unpack_arrays(outputs), None, parameters or {}, final)
                except MemoryError as shortage:
                    response = Response(error=ServeError(describe_shortage(shortage), Status.INTERNAL), final=final)
            request.respond(response)
        if batch_ns is not None:
            self._batches_finished += 1
            self._batches.popleft()[1](batch_ns)

    def _on_end(self, cause: str) -> None:
        if not self.depth:  # whoever is starting or stopping it deals with this
            return
        self.depth = 0
        log.error("model '%s' is being restarted: %s", self._setup.name, cause)
        started = self._take_started()
        self._restart = asyncio.create_task(self._replace_process())
        self._setup.wake()
        self._fail(ServeError(f"model '{self._setup.name}' did not answer: {cause}", Status.INTERNAL), *started)

    def _take_started(self) -> tuple[list[Request], list[Batch]]:
        """Forgets the ended process's work. Returns what it had begun, and leaves the rest lined up."""
        if not self._open and not self._batches:
            return [], []
        running = self._process.flags.numbers[BATCHES_STARTED] - self._batches_finished
        self._batches_finished += running
        batches = [self._batches.popleft() for _ in range(running)]
        lined_up = {request for batch, _ in self._batches for request in batch}
        requests = [request for request in self._open.values() if request not in lined_up]
        self._open.clear()
        self._free_keys.clear()
        return requests, batches

    def _fail_lined_up(self, error: ServeError) -> None:
        batches = list(self._batches)
        self._batches.clear()
        self._fail(error, [request for batch, _ in batches for request in batch], batches)

    def _refuse_waiting(self, error: ServeError) -> None:
        """The model may never come back, so nothing is left waiting for it, here or in its queue."""
        self._fail_lined_up(error)
        passive = passive_flags(self._setup.config)
        if not any(each.depth for each, is_passive in zip(self._siblings, passive, strict=True) if not is_passive):
            self.depth, self._refusal = 1, error
            self._setup.wake()
            self.depth, self._refusal = 0, None

    def _fail(self, error: ServeError, requests: list[Request], batches: list[Batch]) -> None:
        for request in requests:
            request.on_cancel = None
            request.respond(Response(error=error))
        for _, done in batches:
            done(0)

    async def _replace_process(self) -> None:
        if time.monotonic() - self._up_since > STABLE_SECONDS:
            self._pause_seconds = 0.0
        while not self.depth:
            await asyncio.sleep(self._pause_seconds)
            self._pause_seconds = min(max(2 * self._pause_seconds, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
            try:
                await self.spawn()
                await self._initialize()
            except (Error, OSError) as error:
                problem = f"model '{self._setup.name}' could not be restarted: {error}"
                log.error("%s", problem)
                await self._process.kill()
                self._refuse_waiting(ServeError(problem, Status.UNAVAILABLE))
        for batch, _ in list(self._batches):
            self._send(batch)
        self._setup.wake()


async def start_instances(setup: Setup, host: Host) -> list[PythonInstance]:
    try:
        source = setup.file.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {setup.file}: {error.strerror}") from error

    instances: list[PythonInstance] = []
    instances.append(PythonInstance(setup, host, source, instances))

    async def start(instance: PythonInstance, place: tuple[str, str]) -> None:
        if instance is not instances[0]:
            await instance.spawn()
        await instance.initialize(*place)

    try:
        fill_defaults(setup.config)
        if completed := await instances[0].spawn(json.dumps(as_json(setup.config))):
            merge_json(setup.config, json.loads(completed))
        setup.complete()
        places = [
            (f"{group.name}_{index}", group.Kind.Name(group.kind).removeprefix("KIND_"))
            for group in setup.config.instance_group
            for index in range(group.count)
        ]
        instances += [PythonInstance(setup, host, source, instances) for _ in places[1:]]
        for outcome in await asyncio.gather(*map(start, instances, places), return_exceptions=True):
            if outcome:
                raise outcome
    except BaseException:
        await asyncio.gather(*(instance.stop() for instance in instances))
        raise
    return instances
