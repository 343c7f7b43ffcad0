"""Calls a model's `execute`, and turns whatever comes of it into replies."""

from __future__ import annotations

import inspect
import os
import threading
import traceback
from functools import cached_property
from pathlib import Path
from time import perf_counter_ns
from types import CoroutineType
from typing import TYPE_CHECKING, Any, Protocol

from netkiln.serve.messages import Status
from netkiln.serve.python import wire
from netkiln.serve.python.api.errors import TritonModelException
from netkiln.serve.python.api.requests import InferenceRequest
from netkiln.serve.python.api.responses import InferenceResponse, Outlet
from netkiln.serve.python.caller import Caller, task_callers
from netkiln.serve.python.channel import Channel
from netkiln.serve.python.flags import Flags

if TYPE_CHECKING:
    import asyncio


def describe(error: BaseException) -> str:
    """The exception, and the last line of the model's own code that it passed."""
    text = f"{type(error).__name__}: {error}"
    places = [
        f"{Path(frame.f_code.co_filename).name}, line {line}, in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0].isdigit()  # the version's package
    ]
    return f"{text} ({places[-1]})" if places else text


class Route(Protocol):
    """Where a batch came from."""

    cancelled: memoryview  # by the request's key

    def reply(self, replies: list[wire.Reply], batch_ns: int | None = None) -> None: ...

    def reply_from_finalizer(self, reply: wire.Reply) -> None: ...


class ServerRoute:
    def __init__(self, channel: Channel, flags: Flags) -> None:
        self._channel, self.cancelled = channel, flags.cancelled

    def reply(self, replies: list[wire.Reply], batch_ns: int | None = None) -> None:
        self._channel.send((wire.REPLIES, replies, batch_ns))

    def reply_from_finalizer(self, reply: wire.Reply) -> None:
        self._channel.send_from_finalizer((wire.REPLIES, [reply], None))


class ServerOutlet(Outlet):
    """The way back to the client of one request."""

    def __init__(self, executor: Executor, route: Route, key: int) -> None:
        self._executor, self._route, self.key = executor, route, key
        self.is_closed = self.has_sender = False

    def is_cancelled(self) -> bool:
        return not self.is_closed and bool(self._route.cancelled[self.key])

    def send(self, response: InferenceResponse | None, final: bool) -> None:
        executor = self._executor
        # The server reuses the key after the final reply, so nothing may overtake that or follow it.
        with executor.closing:
            if not executor.is_decoupled:
                if response is None and self.is_closed:
                    return
                if response is None:
                    raise TritonModelException("a model that is not decoupled must send one response to each request")
                final = True
            if self.is_closed:
                raise TritonModelException("the request has already had its final response")
            reply = response.pack(self.key, final) if response else (self.key, None, None, None, True)
            self._route.reply([reply])
            self.is_closed = final

    def close_with_error(self, message: str, status: Status = Status.INTERNAL) -> wire.Reply:
        self.is_closed = True
        return self.key, None, (message, status.value), None, True

    def __del__(self) -> None:
        if not self.is_closed:
            problem = f"model '{self._executor.caller.model}' dropped the request without a final response"
            self._route.reply_from_finalizer(self.close_with_error(problem))


class Executor:
    def __init__(self, model: Any, is_decoupled: bool, caller: Caller, closing: threading.RLock) -> None:
        self.is_decoupled, self.caller, self.closing = is_decoupled, caller, closing
        self._model, self._alone = model, (caller.label,)
        # A decoupled coroutine does not hold up the next batch while it waits.
        self._overlaps = is_decoupled and inspect.iscoroutinefunction(model.execute)
        self.has_probe = callable(getattr(model, "is_ready", None))
        # The model's coroutines share one loop, which needs a thread if they may run at any time.
        self._has_loop_thread = self._overlaps or (self.has_probe and inspect.iscoroutinefunction(model.is_ready))
        threads = {threading.current_thread().ident}
        if self._has_loop_thread:
            loop_thread = threading.Thread(target=self._run_loop, args=(self._loop,), daemon=True)
            loop_thread.start()
            threads.add(loop_thread.ident)
        if is_decoupled:
            caller.executing_threads = threads

    def probe(self) -> bool:
        """What the model's `is_ready` says. It may be asked while a batch runs."""
        try:
            if not isinstance(answer := self.finish(self._model.is_ready()), bool):
                raise TypeError(f"`is_ready` must return True or False, not {type(answer).__name__}")
        except BaseException:
            traceback.print_exc()
            return False
        return answer

    def finish(self, result: Any) -> Any:
        """The value of a call to one of the model's methods, which may be a coroutine."""
        if not isinstance(result, CoroutineType):
            return result
        return self._schedule(result).result() if self._has_loop_thread else self._loop.run_until_complete(result)

    def execute(self, batch: list[wire.Message], route: Route) -> None:
        started = perf_counter_ns()
        name = self.caller.model
        requests, outlets, replies = [], [], []
        callers: tuple[str, ...] = ()
        for packed in batch:
            key, its_callers = packed[0], packed[1]
            outlet = ServerOutlet(self, route, key)
            request = InferenceRequest.unpack(packed, name, outlet)
            if route.cancelled[key] and not request.correlation_id():  # a sequence's state needs every step
                replies.append(outlet.close_with_error("the request was cancelled", Status.CANCELLED))
                continue
            if its_callers:
                callers = tuple(dict.fromkeys(callers + its_callers)) if callers else its_callers
            requests.append(request)
            outlets.append(outlet)

        result = None
        if requests and self._overlaps:
            self._schedule(self._execute_aside(requests, outlets, callers + self._alone, route))
            outlets = []
        elif requests:
            self.caller.callers = callers + self._alone
            try:
                result = self._model.execute(requests)
                if type(result) is not list:
                    result = self.finish(result)
            except SystemExit:
                raise
            except BaseException as error:  # a cancelled coroutine's is no Exception
                result = error
            self.caller.callers = self._alone
        with self.closing:
            replies += self._conclude(outlets, result)
            route.reply(replies, perf_counter_ns() - started)

    async def _execute_aside(
        self, requests: list[InferenceRequest], outlets: list[ServerOutlet], callers: tuple[str, ...], route: Route
    ) -> None:
        task_callers.set(callers)
        try:
            result = await self._model.execute(requests)
        except SystemExit:
            raise
        except BaseException as error:
            result = error
        with self.closing:
            if replies := self._conclude(outlets, result):
                route.reply(replies)

    def _conclude(self, outlets: list[ServerOutlet], result: Any) -> list[wire.Reply]:
        """The replies that follow from what `execute` returned or raised."""
        if type(result) is not list or len(result) != len(outlets) or self.is_decoupled:
            if problem := self._problem_with(result, len(outlets)):
                return [outlet.close_with_error(problem) for outlet in outlets if not outlet.is_closed]
            result = result or [None] * len(outlets)
        replies: list[wire.Reply] = []
        for number, outlet in enumerate(outlets):
            response = result[number]
            if outlet.is_closed or (response is None and (outlet.has_sender or self.is_decoupled)):
                continue
            try:
                if not isinstance(response, InferenceResponse):
                    raise TypeError(f"`execute` gave {type(response).__name__} in place of an InferenceResponse")
                replies.append(response.pack(outlet.key, True))
                outlet.is_closed = True
            except Exception as error:
                replies.append(outlet.close_with_error(f"model '{self.caller.model}' failed: {error}"))
        return replies

    def _problem_with(self, result: Any, count: int) -> str | None:
        if result is None:
            return None
        if isinstance(result, BaseException):
            traceback.print_exception(result)
            problem = describe(result)
            result.__traceback__ = None  # its frames hold the batch
        elif self.is_decoupled:
            problem = "it is decoupled, so `execute` must use the response senders and return None"
        elif not isinstance(result, list | tuple):
            problem = f"`execute` must return a list of InferenceResponse, not {type(result).__name__}"
        elif len(result) != count:
            problem = f"`execute` returned {len(result)} responses to {count} requests"
        else:
            return None
        return f"model '{self.caller.model}' failed: {problem}"

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        import asyncio  # most models never need it

        return asyncio.new_event_loop()

    @staticmethod
    def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
        try:
            loop.run_forever()
        finally:  # only `sys.exit` and the like get here
            os._exit(1)

    def _schedule(self, coroutine: Any) -> Any:
        import asyncio

        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
