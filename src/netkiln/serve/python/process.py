"""One process that runs a model, from its start to its end, as the server sees it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from netkiln.serve.host import Host
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.python import flags, wire
from netkiln.serve.python.direct.grants import Reception
from netkiln.serve.python.link import Link
from netkiln.serve.python.switchboard import Switchboard

FINALIZE_SECONDS = 30.0
PROBE_SECONDS = 5.0  # for the model's `is_ready`, as in Triton
_EXIT_SECONDS = 1.0  # for a process that has hung up to end by itself, so that its exit status is its own
# No working directory on the path, no __pycache__ in the repository, and no delay before a `print` shows.
_COMMAND = [sys.executable, "-P", "-B", "-u", "-m", "netkiln.serve.python.worker"]


class ModelProcess:
    def __init__(
        self,
        name: str,
        host: Host,
        on_replies: Callable[[list[wire.Reply], int | None], None],
        on_end: Callable[[str], None],
    ) -> None:
        self._on_replies, self._on_end = on_replies, on_end
        self._loop = asyncio.get_running_loop()
        self._answer: asyncio.Future[wire.Message] | None = None
        self._readiness: asyncio.Future[bool] | None = None  # the probe that the process has yet to answer
        self._ended = asyncio.Event()
        self._ending = ""

        # Sockets for direct calls pass through the doors. The lifeline closes when the server dies, however it dies.
        ours, theirs = zip(*(socket.socketpair() for _ in range(5)), strict=True)
        work, calls, callees_door, callers_door, self._lifeline = ours
        callees_door.setblocking(False)
        with ExitStack() as stack:
            descriptors = [stack.enter_context(each).fileno() for each in theirs]
            descriptors.append(flags.create_file())
            stack.callback(os.close, descriptors[-1])
            self.flags = flags.Flags(descriptors[-1])
            # In a session of its own, the terminal's Ctrl-C does not reach it while the server drains.
            self._process = subprocess.Popen(
                [*_COMMAND, name, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._log_settings = host.log_settings
        self._log_settings.watchers.append(self._pass_log_levels)
        self._pass_log_levels()
        self.work = Link(work, self._receive, self._on_hangup)
        self.reception = Reception(self.work, callees_door, self.flags)
        self.switchboard = Switchboard(host, calls, callers_door, self.reception)
        # A hang-up would not do as the only sign: the model's own children may keep its sockets open.
        threading.Thread(target=self._watch, name=f"watch {name}", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def _pass_log_levels(self) -> None:
        self.flags.numbers[flags.LOG_LEVELS] = self._log_settings.shown

    async def ask(self, *message: Any) -> Any:
        """Has the process take one step of loading, and returns the result."""
        kind, result = wire.FAILED, self._ending
        if not self.has_ended:
            self._answer = self._loop.create_future()
            self.work.send(message)
            kind, result = await self._answer
        if kind == wire.FAILED:
            raise ServeError(result, Status.INTERNAL)
        return result

    async def probe(self) -> bool:
        """Asks the model's `is_ready`. Those who ask meanwhile share its answer."""
        try:
            if not self._readiness:
                self._lifeline.send(wire.PROBE)
                self._readiness = self._loop.create_future()
        except OSError:  # it has ended
            return False
        answered, _ = await asyncio.wait([self._readiness], timeout=PROBE_SECONDS)
        return any(each.result() for each in answered)

    def _settle_probe(self, is_ready: bool) -> None:
        if self._readiness:
            self._readiness.set_result(is_ready)
            self._readiness = None

    async def finalize(self) -> None:
        self.work.send((wire.STOP,))
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), FINALIZE_SECONDS)
        finally:
            await self.kill()

    async def kill(self) -> None:
        self._kill_group()
        await self._ended.wait()

    def _kill_group(self) -> None:
        if not self.has_ended:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _receive(self, message: wire.Message) -> None:
        if message[0] == wire.REPLIES:
            self._on_replies(message[1], message[2])
        elif message[0] == wire.READINESS:
            self._settle_probe(message[1])
        elif self._answer and not self._answer.done():
            self._answer.set_result(message)

    def _on_hangup(self) -> None:
        self._loop.call_later(_EXIT_SECONDS, self._kill_group)

    def _watch(self) -> None:
        status = self._process.wait()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._end, status)

    def _end(self, status: int) -> None:
        self._kill_group()  # whatever the model started
        self.work.close()
        self.switchboard.close()
        self.reception.close()
        self._lifeline.close()
        self._settle_probe(False)
        cause = f"exited with status {status}" if status >= 0 else f"died of signal {-status}"
        self._ending = f"its process {cause}"
        self._ended.set()
        self._log_settings.watchers.remove(self._pass_log_levels)
        self._receive((wire.FAILED, self._ending))
        self._on_end(self._ending)
