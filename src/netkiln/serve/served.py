"""One loaded version of a model."""

import asyncio
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from netkiln.serve.backend import Instance, Setup
from netkiln.serve.completion import passive_flags
from netkiln.serve.messages import Request, Response, ServeError, Status
from netkiln.serve.response_cache import ResponseCache
from netkiln.serve.scheduling import DirectScheduler, QueueScheduler, Scheduler
from netkiln.serve.sequences import SequenceScheduler

log = logging.getLogger("netkiln.serve")

_POLL_SECONDS = 0.01
_LOADS = itertools.count()


def _ignore(response: Response) -> None:
    """For what comes after the final response."""


def _scheduler(setup: Setup, instances: Sequence[Instance]) -> Scheduler:
    if setup.task:
        return DirectScheduler(setup.config, instances, setup.statistics)
    if setup.config.HasField("sequence_batching"):
        return SequenceScheduler(setup.config, instances, setup.statistics)
    return QueueScheduler(setup.config, instances, setup.statistics, setup.may_join)


class ServedModel:
    def __init__(
        self, setup: Setup, instances: Sequence[Instance], labels: dict[str, list[str]], cache: ResponseCache | None
    ) -> None:
        config, statistics = setup.config, setup.statistics
        self.name, self.version, self.config, self.signature = setup.name, setup.version, config, setup.complete()
        self.instances, self.statistics, self.labels = instances, statistics, labels
        passive = [False] if config.platform == "ensemble" else passive_flags(config)
        self.active = [each for each, is_passive in zip(instances, passive, strict=True) if not is_passive]
        self.platform: str = config.platform or config.backend
        self.is_decoupled: bool = config.model_transaction_policy.decoupled
        self.task, self.loaded_at = setup.task, int(time.time())
        self.may_stream = self.is_decoupled or self.task == "generate"
        is_cached = config.response_cache.enable and not self.may_stream and not config.HasField("sequence_batching")
        self.cache, self._load_number = cache if is_cached else None, next(_LOADS)
        self.is_plain = not (self.is_decoupled or config.WhichOneof("scheduling_choice") or self.cache)
        self.scheduler = _scheduler(setup, self.active)
        self.origin: object = None  # what it was loaded from. A load that finds the same again keeps it
        self.keeps: object = None  # what must live as long as this does, such as a folder of uploaded files
        self.on_retire: list[Callable[[], None]] = []  # called at the moment it stops taking new requests
        self.is_retired = False
        self.deadline = math.inf  # for its requests, once it has been unloaded
        self._warned_of: set[str] = set()
        self._version_text = str(self.version)
        if cache:
            self.on_retire.append(cache.start_epoch)
            cache.start_epoch()
        self._open: dict[Request, Callable[[Response], None]] = {}
        self._order = _InOrder() if config.dynamic_batching.preserve_ordering else None

    @property
    def is_ready(self) -> bool:
        for instance in self.active or self.instances:  # noqa: SIM110, as `any` takes a microsecond of each request
            if getattr(instance, "is_ready", instance.depth > 0):
                return True
        return False

    def submit(self, request: Request, respond: Callable[[Response], None]) -> None:
        arrived = time.monotonic_ns()
        request.version = self._version_text
        try:
            self.signature.admit(request)
            if not self.is_ready:
                raise ServeError(f"model '{self.name}' is not ready; try again shortly", Status.UNAVAILABLE)
            if not self.active:
                raise ServeError(f"model '{self.name}' has only passive instances", Status.UNAVAILABLE)
            self._open[request] = self._order.hold(request, respond) if self._order else respond
            if self.cache and self._answer_from(self.cache, request, arrived):
                return
            request.respond = partial(self._respond, request, arrived)
            self.scheduler.enqueue(request)
        except ServeError as error:
            request.respond = _ignore
            if self._open.pop(request, None) and self._order:
                self._order.forget(request)
            self._count_failure(arrived, "REJECTED" if error.status is Status.UNAVAILABLE else "OTHER")
            raise

    def _answer_from(self, cache: ResponseCache, request: Request, arrived: int) -> bool:
        """If it cannot, it sees to it that the response will be stored."""
        # An ensemble's answers are out of date once a step has been reloaded.
        key = cache.key((self._load_number, self.platform == "ensemble" and cache.epoch), request)
        found, statistics = cache.find(key), self.statistics
        looking_ns = time.monotonic_ns() - arrived
        if found:
            statistics.last_inference_ms = time.time_ns() // 10**6
            for duration in (statistics.cache_hit, statistics.success):
                duration.add(looking_ns)
            statistics.queue.add(0)
            self._open.pop(request)(found)
            return True
        respond = self._open[request]

        def store(response: Response) -> None:
            if not response.error:
                began = time.monotonic_ns()
                cache.store(key, response)
                statistics.cache_miss.add(looking_ns + time.monotonic_ns() - began)
            respond(response)

        self._open[request] = store
        return False

    def _respond(self, request: Request, arrived: int, response: Response) -> None:
        respond = self._open.pop(request, None) if response.final else self._open.get(request)
        if respond is None:
            return  # it was given up on when the model stopped
        if response.error is None and not response.is_empty:
            response.outputs = self.signature.release(request, response.outputs, self.warn_of_output)
        if response.final:
            request.respond = _ignore  # it refers to the request, whose inputs would wait for the garbage collector
            self._count(request, arrived, response.error)
        try:
            respond(response)
        except Exception:  # the rest of the batch still needs its answers
            log.exception("a response from model '%s' was lost", self.name)

    def warn_of_output(self, name: str, contradiction: str) -> None:
        if name not in self._warned_of:
            self._warned_of.add(name)
            log.warning("%s; it is sent all the same", contradiction)

    def _count(self, request: Request, arrived: int, error: ServeError | None) -> None:
        statistics = self.statistics
        if error is None:
            statistics.last_inference_ms = time.time_ns() // 10**6
            statistics.inference_count += request.batch_size
            statistics.success.add(time.monotonic_ns() - arrived)
            statistics.queue.add(request.started_ns - arrived)
        elif error.status is Status.CANCELLED:
            self._count_failure(arrived, "CANCELED")
        else:
            self._count_failure(arrived, "BACKEND" if request.started_ns else "REJECTED")

    def _count_failure(self, arrived: int, reason: str) -> None:
        self.statistics.add_failure(reason, time.monotonic_ns() - arrived)

    @property
    def is_busy(self) -> bool:
        return bool(self._open) or any(getattr(instance, "is_busy", False) for instance in self.instances)

    async def retire(self, may_wait: Callable[[], bool], for_sequences: Callable[[], bool]) -> None:
        """Finishes the accepted requests, and any open sequences if asked to, then stops the instances."""
        while may_wait() and (self.is_busy or (for_sequences() and self.scheduler.has_sequence())):
            if time.monotonic() > self.deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)
        problem = f"model '{self.name}' was unloaded or stopped before it could answer"
        for request in list(self._open):
            request.respond(Response(error=ServeError(problem, Status.UNAVAILABLE)))
            request.cancel()
        await asyncio.gather(*(instance.stop() for instance in self.instances))


async def probe(models: Sequence[ServedModel]) -> bool:
    """Whether all are ready, by their own word too. That is for those who ask: it turns no request away."""
    if not all(model.is_ready for model in models):
        return False
    probes = [getattr(instance, "probe", None) for model in models for instance in model.instances]
    return all(await asyncio.gather(*(ask() for ask in probes if ask)))


class _InOrder:
    """Holds back responses until the earlier requests have had theirs."""

    def __init__(self) -> None:
        self._held: dict[Request, tuple[Callable[[Response], None], deque[Response]]] = {}

    def hold(self, request: Request, respond: Callable[[Response], None]) -> Callable[[Response], None]:
        self._held[request] = respond, deque()
        return partial(self._receive, request)

    def forget(self, request: Request) -> None:
        del self._held[request]

    def _receive(self, request: Request, response: Response) -> None:
        self._held[request][1].append(response)
        while self._held:
            first, (respond, responses) = next(iter(self._held.items()))
            if not responses:
                return
            if responses[0].final:
                del self._held[first]
            respond(responses.popleft())
