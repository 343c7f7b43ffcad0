"""Sequence batching: each sequence keeps one slot of one instance, and its requests run in order."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.serve.backend import Instance
from netkiln.serve.completion import ConfigError, dtype_in
from netkiln.serve.messages import Request, Response, ServeError, Status
from netkiln.serve.scheduling import DEFAULT_QUEUE_SIZE, Scheduler, count_to_run, refuse, shapes_of
from netkiln.serve.statistics import Statistics

_ROUNDING = 1e-6  # of `minimum_slot_utilization`, which is a float32


@dataclass(eq=False)
class _Sequence:
    id: int | str
    queue: deque[Request] = field(default_factory=deque)
    state: dict[str, Array] = field(default_factory=dict)
    place: tuple[int, int] | None = None  # an instance and a slot
    is_running: bool = False
    has_ended: bool = False  # its last request has come, though it may not have run
    idle_timer: asyncio.TimerHandle | None = None
    ready_since: float = 0.0  # when its next request became free to run


def _flag_values(control: Any, name: str) -> Array:
    for kind, dtype in (("int32", np.int32), ("fp32", np.float32), ("bool", np.bool_)):
        if len(values := getattr(control, f"{kind}_false_true")) == 2:
            return np.array(values, dtype)
    raise ConfigError(f"the control input '{name}' needs a false and a true value", f'"{name}"')


class SequenceScheduler(Scheduler):
    def __init__(self, config: Any, instances: Sequence[Instance], statistics: Statistics) -> None:
        super().__init__(config, instances, statistics)
        self._settings = settings = config.sequence_batching
        self._is_direct = not settings.HasField("oldest")
        self._delay = (settings.direct if self._is_direct else settings.oldest).max_queue_delay_microseconds / 1e6
        self._most = max(config.max_batch_size, 1)
        self._slot_count = self._most if self._is_direct else settings.oldest.max_candidate_sequences or self._most
        self._slots: list[dict[int, _Sequence]] = [{} for _ in instances]
        self._open: dict[int | str, _Sequence] = {}
        self._backlog: deque[_Sequence] = deque()
        self._flags: list[tuple[str, str, Array]] = []
        self._id_inputs = {}
        for each in settings.control_input:
            for control in each.control:
                kind = control.Kind.Name(control.kind).removeprefix("CONTROL_SEQUENCE_")
                if kind == "CORRID":
                    self._id_inputs[each.name] = dtype_in(control, each.name)
                else:
                    self._flags.append((each.name, kind, _flag_values(control, each.name)))
        self._first_state = {state.input_name: self._initial(state) for state in settings.state}

    def _initial(self, state: Any) -> Array:
        if any(initial.data_file for initial in state.initial_state):
            raise ConfigError("an initial state from a data_file is not supported; zero_data is", "data_file")
        dims = state.initial_state[0].dims if state.initial_state else state.dims
        shape = [1] * bool(self.config.max_batch_size) + [1 if size == -1 else size for size in dims]
        return _blank(shape, dtype_in(state, state.input_name))

    def has_sequence(self, sequence_id: int | str | None = None) -> bool:
        return bool(self._open) if sequence_id is None else sequence_id in self._open

    def enqueue(self, request: Request) -> None:
        self._check(request)
        sequence = self._open.get(request.sequence_id)
        if sequence is None:
            sequence = self._open[request.sequence_id] = _Sequence(request.sequence_id)
            self._backlog.append(sequence)
        if request.sequence_end:
            sequence.has_ended = True
            del self._open[sequence.id]
        if sequence.idle_timer:
            sequence.idle_timer.cancel()
        if not sequence.queue:
            sequence.ready_since = time.monotonic()
        sequence.queue.append(request)
        self.statistics.pending += 1
        # The later requests would run on a state that lacks this one, so they go with it.
        request.on_cancel = lambda: self._abort(sequence, "the sequence was cancelled", Status.CANCELLED)
        self.dispatch()

    def _check(self, request: Request) -> None:
        subject = f"a request to model '{request.model}'"
        if not request.sequence_id:
            raise ServeError(f"{subject} must specify a non-zero or non-empty sequence_id (correlation ID)")
        if request.batch_size != 1:
            raise ServeError(f"{subject} must have a batch size of 1, as it belongs to a sequence")
        if not request.sequence_start and request.sequence_id not in self._open:
            raise ServeError(
                f"sequence {request.sequence_id} of model '{request.model}' has ended, expired or not begun: "
                "the first request of a sequence must specify the START flag (sequence_start)"
            )
        for dtype in self._id_inputs.values():
            number = request.sequence_id
            if isinstance(number, str) != (dtype.kind == "O") or (
                dtype.kind in "iu" and not np.iinfo(dtype).min <= int(number) <= np.iinfo(dtype).max
            ):
                raise ServeError(f"the sequence_id {number!r} does not fit the type that model '{request.model}' takes")
        if self.statistics.pending >= DEFAULT_QUEUE_SIZE:
            raise ServeError(f"model '{request.model}' exceeds its maximum queue size", Status.UNAVAILABLE)

    def _abort(self, sequence: _Sequence, message: str, status: Status) -> None:
        requests, sequence.queue, sequence.has_ended = sequence.queue, deque(), True
        self.statistics.pending -= len(requests)
        if self._open.get(sequence.id) is sequence:
            del self._open[sequence.id]
        if not sequence.is_running:
            self._release(sequence)
        for request in requests:
            request.on_cancel = None
            refuse(request, message, status)
        self.dispatch()

    def _release(self, sequence: _Sequence) -> None:
        if sequence.idle_timer:
            sequence.idle_timer.cancel()
        if sequence.place:
            del self._slots[sequence.place[0]][sequence.place[1]]
            sequence.place = None
        elif sequence in self._backlog:
            self._backlog.remove(sequence)

    def start_what_can_run(self) -> None:
        for instance, slots in zip(self.instances, self._slots, strict=True):
            for sequence in [] if instance.depth else list(slots.values()):
                if sequence.queue or not sequence.has_ended:
                    self._abort(sequence, "the model stopped, and lost the sequence's state", Status.UNAVAILABLE)
        running = [number for number, instance in enumerate(self.instances) if instance.depth]
        while self._backlog and running:
            number = min(running, key=lambda number: len(self._slots[number]))
            slot = next((slot for slot in range(self._slot_count) if slot not in self._slots[number]), None)
            if slot is None:
                break
            sequence = self._slots[number][slot] = self._backlog.popleft()
            sequence.place = number, slot
        for number in running:
            if not self.loads[number]:
                self._run_next(number)

    def _run_next(self, number: int) -> None:
        chosen = {slot: self._take(sequence) for slot, sequence in self._gather(number)}
        if not chosen:
            return
        # A model with direct scheduling may keep its state by position in the batch, so gaps are filled.
        example = next(iter(chosen.values()))
        slots = list(chosen)  # oldest first
        if self._is_direct:
            slots = list(range(max(chosen) + 1)) if self._has_ready_flag else sorted(chosen)
        batch = [chosen.get(slot) or self._filler(example) for slot in slots]
        for request in batch:
            self._add_controls(request)
        self.execute(number, batch)

    def _gather(self, number: int) -> list[tuple[int, _Sequence]]:
        """The slots and sequences of an instance's next batch, or none if it is worth waiting for more."""
        ready = [(slot, each) for slot, each in self._slots[number].items() if each.queue and not each.is_running]
        if not ready:
            return []
        ready.sort(key=lambda item: item[1].ready_since)
        for _, sequence in ready:
            request = sequence.queue[0]
            if request.sequence_start:
                sequence.state = dict(self._first_state)
            request.inputs.update(sequence.state)
        shapes = [shapes_of(sequence.queue[0], self.ragged) for _, sequence in ready]
        is_alike = [own == shapes[0] for own in shapes]
        if self._settings.oldest.preserve_ordering:  # so none may overtake one of another shape
            is_alike = list(itertools.takewhile(bool, is_alike))
        batch = list(itertools.compress(ready, is_alike))[: self._most]
        due = batch[0][1].ready_since + self._delay
        is_overdue = bool(self._delay) and due <= time.monotonic()
        is_closed = not self._delay or len(batch) < len(ready) or len(batch) == self._most
        if self._is_direct:
            is_full_enough = len(batch) / self._most >= self._settings.direct.minimum_slot_utilization - _ROUNDING
            count = len(batch) if is_overdue or is_closed or is_full_enough else 0
        else:
            preferred = self._settings.oldest.preferred_batch_size
            count = count_to_run([1] * len(batch), preferred, is_closed=is_closed, is_overdue=is_overdue)
        if not count:
            self.dispatch_at(due)
        return batch[:count]

    @property
    def _has_ready_flag(self) -> bool:
        return any(kind == "READY" for _, kind, _ in self._flags)

    def _take(self, sequence: _Sequence) -> Request:
        request = sequence.queue.popleft()
        self.statistics.pending -= 1
        sequence.is_running = True
        respond, outputs, states = request.respond, request.outputs, self._settings.state
        request.outputs = tuple(dict.fromkeys((*outputs, *(state.output_name for state in states))))

        def keep_state(response: Response) -> None:
            for state in states:
                if state.output_name in response.outputs:
                    sequence.state[state.input_name] = response.outputs[state.output_name]
                    if state.output_name not in outputs:
                        del response.outputs[state.output_name]
            respond(response)
            if response.error and response.error.status is Status.CANCELLED:  # the state lacks this request
                self._abort(sequence, "the sequence was cancelled", Status.CANCELLED)
            if response.final:
                self._finish(sequence)

        request.respond = keep_state
        return request

    def _finish(self, sequence: _Sequence) -> None:
        sequence.is_running, sequence.ready_since = False, time.monotonic()
        if not sequence.queue and sequence.has_ended:
            self._release(sequence)
        elif not sequence.queue:
            seconds = self._settings.max_sequence_idle_microseconds / 1e6
            sequence.idle_timer = self.loop.call_later(seconds, self._abort, sequence, "", Status.CANCELLED)
        self.dispatch()

    def _filler(self, example: Request) -> Request:
        inputs = {name: _blank(array.shape, array.dtype) for name, array in example.inputs.items()}
        return Request(example.model, example.version, "", inputs, example.outputs, respond=lambda response: None)

    def _add_controls(self, request: Request) -> None:
        shape = (1, 1) if self.config.max_batch_size else (1,)
        flags = {"START": request.sequence_start, "END": request.sequence_end, "READY": bool(request.sequence_id)}
        for name, kind, values in self._flags:
            request.inputs[name] = np.full(shape, values[int(flags[kind])])
        for name, dtype in self._id_inputs.items():
            sequence_id = request.sequence_id
            request.inputs[name] = np.full(
                shape, str(sequence_id or "").encode() if dtype.kind == "O" else sequence_id, dtype
            )


def _blank(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    return np.full(shape, b"" if dtype.kind == "O" else 0, dtype)
