"""A model's queue: priorities, time-outs, dynamic batching, and the choice of an instance."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from netkiln.serve.backend import Instance
from netkiln.serve.messages import OverloadError, Request, Response, ServeError, Status
from netkiln.serve.statistics import Statistics

DEFAULT_QUEUE_SIZE = 4096
_LOOK_AHEAD = 256  # how far down the queue a batch looks for requests of its shape
_DELAYED = 2**64  # the priority of requests that have timed out but may still run


def refuse(request: Request, message: str, status: Status = Status.UNAVAILABLE) -> None:
    request.respond(Response(error=ServeError(message, status)))


def shapes_of(request: Request, ragged: frozenset[str]) -> object:
    """Equal for requests that can share a batch."""
    if request.is_native:
        return request
    return {name: name in ragged or array.shape[1:] for name, array in request.inputs.items()}


def count_to_run(sizes: Sequence[int], preferred: Sequence[int], is_closed: bool, is_overdue: bool) -> int:
    """How many requests of these batch sizes to run now, by Triton's rule. 0 means that it is worth waiting for more.

    `is_closed`: no later request can join them. `is_overdue`: they have waited out a delay that is not 0.
    """
    if is_overdue:
        return len(sizes)
    totals, largest = list(itertools.accumulate(sizes)), max(preferred, default=0)
    if counts := [count for count, total in enumerate(totals, 1) if total in preferred]:
        return counts[-1]
    if totals[-1] > largest:
        return max(sum(total <= largest for total in totals), 1)
    return len(sizes) if is_closed else 0


class Scheduler:
    """Hands batches to instances, and keeps count of what each has."""

    def __init__(self, config: Any, instances: Sequence[Instance], statistics: Statistics) -> None:
        self.config, self.instances, self.statistics = config, instances, statistics
        self.loads = [0] * len(instances)
        self.ragged = frozenset(each.name for each in config.input if each.allow_ragged_batch)
        self.loop = asyncio.get_running_loop()
        self._is_dispatching = self._is_stale = False
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_due = 0.0

    def enqueue(self, request: Request) -> None:
        """Raises `ServeError` if the request is not accepted."""
        raise NotImplementedError

    def has_sequence(self, sequence_id: int | str | None = None) -> bool:
        """Whether that sequence, or any, is under way."""
        return False

    def start_what_can_run(self) -> None:
        raise NotImplementedError

    def dispatch(self) -> None:
        """An instance may finish at once, and so call this from within."""
        self._is_stale = True
        if self._is_dispatching:
            return
        self._is_dispatching = True
        try:
            while self._is_stale:
                self._is_stale = False
                self.start_what_can_run()
        finally:
            self._is_dispatching = False

    def dispatch_at(self, due: float) -> None:
        """Unless it is to happen sooner. `due` is by `time.monotonic`."""
        if self._alarm and self._alarm_due <= due:
            return
        if self._alarm:
            self._alarm.cancel()
        self._alarm, self._alarm_due = self.loop.call_later(due - time.monotonic(), self._ring), due

    def _ring(self) -> None:
        self._alarm = None
        self.dispatch()

    def execute(self, number: int, batch: list[Request]) -> None:
        now, size = time.monotonic_ns(), 0
        for request in batch:
            request.started_ns, request.on_cancel = now, None
            size += request.batch_size

        def done(nanoseconds: int) -> None:
            self.loads[number] -= 1
            self.statistics.add_execution(size, nanoseconds)
            self.statistics.compute.add(nanoseconds * len(batch), len(batch))
            self.dispatch()

        self.loads[number] += 1
        self.instances[number].execute(batch, done)


class DirectScheduler(Scheduler):
    """For one instance that has a queue of its own, and does its own batching."""

    def enqueue(self, request: Request) -> None:
        if self.loads[0] >= self.instances[0].depth:
            raise OverloadError(f"model '{request.model}' has its limit of {self.loads[0]} requests; try again shortly")
        self.execute(0, [request])

    def start_what_can_run(self) -> None:
        pass


@dataclass(slots=True)
class _Entry:
    level: int
    due: float  # when it stops waiting for others to join its batch
    timer: asyncio.TimerHandle | None = None


class QueueScheduler(Scheduler):
    def __init__(self, config: Any, instances: Sequence[Instance], statistics: Statistics, may_join: bool) -> None:
        super().__init__(config, instances, statistics)
        self._batching = config.dynamic_batching if may_join and config.HasField("dynamic_batching") else None
        self._most = config.max_batch_size if self._batching is not None else 0
        self._delay = config.dynamic_batching.max_queue_delay_microseconds / 1e6
        self._levels: dict[int, OrderedDict[Request, _Entry]] = {}
        # Lining work up at an instance hides its latency, but takes the work away from batching and other instances.
        self._lines_up = self._batching is None and len(instances) == 1

    def enqueue(self, request: Request) -> None:
        timeout, level, room, delays = 0, 0, DEFAULT_QUEUE_SIZE, False
        if self._lines_up and not self._levels and self.loads[0] < self.instances[0].depth:
            self.execute(0, [request])
            return
        if (batching := self._batching) is not None:
            level = request.priority if 1 <= request.priority <= batching.priority_levels else 0
            level = level or batching.default_priority_level
            policy = batching.priority_queue_policy.get(level, batching.default_queue_policy)
            timeout = policy.default_timeout_microseconds
            if policy.allow_timeout_override and request.timeout_microseconds:
                timeout = min(timeout, request.timeout_microseconds)  # so with no default there is none, as in Triton
            room, delays = policy.max_queue_size or room, policy.timeout_action == policy.DELAY
        if len(self._levels.get(level, ())) >= room:
            raise ServeError(f"model '{request.model}' exceeds its maximum queue size of {room}", Status.UNAVAILABLE)
        entry = _Entry(level, time.monotonic() + self._delay)
        self._add(request, entry)
        request.on_cancel = lambda: self._drop(request, entry, "the request was cancelled", Status.CANCELLED)
        if timeout:
            entry.timer = self.loop.call_later(timeout / 1e6, self._expire, request, entry, delays)
        self.dispatch()

    def _add(self, request: Request, entry: _Entry) -> None:
        self._levels.setdefault(entry.level, OrderedDict())[request] = entry
        self.statistics.pending += 1

    def _remove(self, request: Request, entry: _Entry) -> None:
        del self._levels[entry.level][request]
        self.statistics.pending -= 1
        if not self._levels[entry.level]:
            del self._levels[entry.level]
        if entry.timer:
            entry.timer.cancel()

    def _drop(self, request: Request, entry: _Entry, message: str, status: Status) -> None:
        self._remove(request, entry)
        request.on_cancel = None
        refuse(request, message, status)
        self.dispatch()

    def _expire(self, request: Request, entry: _Entry, delays: bool) -> None:
        if not delays:
            self._drop(request, entry, "the request's timeout expired in the queue", Status.UNAVAILABLE)
            return
        self._remove(request, entry)
        entry.level = _DELAYED
        self._add(request, entry)

    def _in_order(self) -> Iterator[tuple[Request, _Entry]]:
        return itertools.chain.from_iterable(self._levels[level].items() for level in sorted(self._levels))

    def start_what_can_run(self) -> None:
        while self._levels:
            first, entry = next(self._in_order())
            most = 2**62 if self._lines_up else 1
            free = (n for n, each in enumerate(self.instances) if self.loads[n] < min(each.depth, most))
            number = next(free, None)
            batch = [] if number is None else self._gather() if self._most else [(first, entry)]
            if number is None or not batch:
                return
            for request, entry in batch:
                self._remove(request, entry)
            self.execute(number, [request for request, _ in batch])

    def _gather(self) -> list[tuple[Request, _Entry]]:
        """The next batch, or none if it is worth waiting for more requests."""
        assert self._batching is not None
        batch: list[tuple[Request, _Entry]] = []
        size, is_closed, shapes = 0, False, None
        for request, entry in itertools.islice(self._in_order(), _LOOK_AHEAD + self._most):
            own = shapes_of(request, self.ragged)
            shapes = own if shapes is None else shapes
            is_too_large = bool(batch) and size + request.batch_size > self._most
            if is_too_large or (own != shapes and self._batching.preserve_ordering):
                is_closed = True
                break
            if own == shapes:
                batch.append((request, entry))
                size += request.batch_size
        due = min(entry.due for _, entry in batch)
        count = count_to_run(
            [request.batch_size for request, _ in batch],
            self._batching.preferred_batch_size,
            is_closed=is_closed or not self._delay or batch[0][0].is_native,
            is_overdue=bool(self._delay) and due <= time.monotonic(),
        )
        if not count:
            self.dispatch_at(due)
        return batch[:count]
