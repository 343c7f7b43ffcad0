"""Which instances are waiting for which models, so that a call that could never be answered is refused.

An instance that can make calls has a label, `MODEL/NUMBER`. A request's `callers` are the labels of those that wait for
it, with the names of any ensembles between them.

A decoupled model's threads and coroutines call *aside*: the instance takes other requests meanwhile. But `execute` may
be waiting for such a thread, and nothing tells that. So those calls count only once their callee has come to a stop.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable

from netkiln.serve.messages import ASIDE, Request, Response, ServeError, Status
from netkiln.serve.served import ServedModel

STALL_SECONDS = 5.0  # in one batch, after which a model that is in a cycle of calls aside is taken to be stuck


class Waits:
    def __init__(self) -> None:
        self._callees: dict[str, Counter[ServedModel]] = {}  # by the caller's label
        self._alarms: dict[Request, asyncio.Handle] = {}  # for the calls aside that have had no response

    def submit(self, model: ServedModel, request: Request, respond: Callable[[Response], None]) -> None:
        """Raises `ServeError` if every instance of the model is itself waiting, however indirectly, for this call."""
        callers = request.callers

        def answer(response: Response) -> None:
            if self._alarms:
                self._stop_watching(request)
            if response.final:
                self._remove(callers, model)
            respond(response)

        for caller in callers:
            self._callees.setdefault(caller, Counter())[model] += 1
        try:
            if not self._can_answer(model, frozenset(), counts_aside=False):
                raise _cycle_error(callers, model)
            if ASIDE in "".join(callers):
                self._alarms[request] = asyncio.get_running_loop().call_soon(self._watch, model, request, None)
            model.submit(request, answer)
        except ServeError:
            self._stop_watching(request)
            self._remove(callers, model)
            raise

    def _watch(self, model: ServedModel, request: Request, batch_before: int | None) -> None:
        batch = model.statistics.execution_count if any(model.scheduler.loads) else None
        if batch is None or batch != batch_before or self._can_answer(model, frozenset(), counts_aside=True):
            self._alarms[request] = asyncio.get_running_loop().call_later(
                STALL_SECONDS, self._watch, model, request, batch
            )
            return
        request.respond(Response(error=_cycle_error(request.callers, model)))
        request.cancel()

    def _stop_watching(self, request: Request) -> None:
        if alarm := self._alarms.pop(request, None):
            alarm.cancel()

    def _remove(self, callers: tuple[str, ...], model: ServedModel) -> None:
        for caller in callers:
            self._callees[caller] -= Counter([model])
            if not self._callees[caller]:
                del self._callees[caller]

    def _can_answer(self, model: ServedModel, waiting: frozenset[ServedModel], counts_aside: bool) -> bool:
        if model in waiting:
            return False
        will_be_free = (
            all(self._can_answer(each, waiting | {model}, counts_aside) for each in self._awaited(label, counts_aside))
            for label in _labels(model)
        )
        # A sequence is tied to one instance, which may be any.
        is_tied = model.config.HasField("sequence_batching")
        return all(will_be_free) if is_tied or not model.active else any(will_be_free)

    def _awaited(self, label: str, counts_aside: bool) -> Iterable[ServedModel]:
        callees = self._callees.get(label, ())
        return [*callees, *self._callees.get(label + ASIDE, ())] if counts_aside else callees


def _cycle_error(callers: tuple[str, ...], model: ServedModel) -> ServeError:
    chain = " -> ".join((*(caller.partition("/")[0] for caller in callers), model.name))
    is_certain = all(label in callers for label in _labels(model))  # and not the doing of other requests
    return ServeError(
        f"models call each other in a cycle: {chain}, and no instance of '{model.name}' can become free",
        Status.INVALID_ARG if is_certain else Status.UNAVAILABLE,
    )


def _labels(model: ServedModel) -> list[str]:
    return [getattr(instance, "label", "") for instance in model.active]
