"""Sessions: a model's state, kept from one call to the next."""

import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from netkiln.base.dtypes import INT64, Array
from netkiln.base.errors import InputError
from netkiln.base.state import PAGE_POSITIONS, SESSIONS
from netkiln.formats.kiln import TOKENS, Manifest
from netkiln.runtime.inputs import FailedCheck, as_native, check_inputs
from netkiln.runtime.pages import Allocator, Pages
from netkiln.runtime.state import first_shape, implied_input

_IN_USE = "the session is in use by another thread. Give each thread a session of its own, or take turns."
_HALF_WRITTEN = "an earlier run stopped while it was changing the session's buffers in place. Call session.reset()."


class Callee(Allocator, Protocol):
    """What runs a session's model."""

    @property
    def manifest(self) -> Manifest: ...

    @property
    def bound(self) -> Mapping[str, Array]:
        """The values of inputs that a run leaves out."""
        ...

    def call(self, inputs: Mapping[str, Array], reused: Mapping[str, Array]) -> dict[str, Array]:
        """With all the manifest's inputs. An output in `reused` may be written over that array, which is an input."""
        ...


class _State(NamedTuple):
    length: int = 0
    tensors: Mapping[str, Array] = {}  # by input, with their axes as they are stored
    pages: tuple[Pages, ...] = ()  # for each of the batch
    is_whole: bool = True


@dataclass
class _Step:
    """A session's next call. `state` becomes the session's only if that succeeds."""

    session: "Session"
    inputs: dict[str, Array]
    state: _State
    outputs: dict[str, Array] = field(default_factory=dict)


class Session:
    """What `model.session()` returns. It serves one thread at a time, and a run that fails leaves it as it was."""

    def __init__(self, callee: Callee) -> None:
        self._callee, self._manifest = callee, callee.manifest
        self._state, self._lock = _State(), threading.RLock()  # Ctrl-C could leave a plain one held

    @property
    def length(self) -> int:
        """The positions that it holds, such as a decoder's tokens. It is 0 if nothing in the state grows."""
        return self._state.length

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """As `model.run`, but it goes on from the earlier runs. To set a tensor of the state, give it as an input."""
        # A step has pushed the interpreter out of the CPU's caches, so each line here costs microseconds.
        if not self._lock.acquire(blocking=False):
            raise InputError(_IN_USE)
        try:
            step = self._prepare(inputs)
            _call(self._callee, [step], {})
            self._state = step.state
        finally:
            self._lock.release()
        return step.outputs

    def reset(self) -> None:
        """Starts again, and gives the state's memory back."""
        with self._turn():
            self._state = _State()

    def truncate(self, length: int) -> None:
        """Forgets the positions from `length` on."""
        with self._turn():
            state = self._whole_state()
            if not hasattr(length, "__index__") or not 0 <= length <= state.length:
                raise InputError(f"a session of length {state.length} cannot be cut back to {length!r}")
            if changed := [each.input for each in self._manifest.state if each.update not in ("appends", "keeps")]:
                raise InputError(
                    f"'{changed[0]}' is replaced at each run, so the session can be reset but not cut back"
                )
            growing = {each.input for each in self._manifest.state if each.update == "appends"}
            tensors = {name: array[:length] if name in growing else array for name, array in state.tensors.items()}
            self._state = _State(operator.index(length), tensors, state.pages)

    def copy(self) -> "Session":
        """A session that goes on from here by itself."""
        return self._copy(None)

    def _copy(self, length: int | None) -> "Session":
        """Of the first `length` positions, or of all."""
        other = Session(self._callee)
        with self._turn():
            state = self._whole_state()
            if length is not None:
                other._state = state
                other.truncate(length)
                state = other._state
            tensors = {name: array.copy() for name, array in state.tensors.items()}
            pages = tuple(each.copy(-(-state.length // PAGE_POSITIONS)) for each in state.pages)
            other._state = _State(state.length, tensors, pages)
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "Session":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a session belongs to native code, and cannot be pickled")

    def __repr__(self) -> str:
        return f"<netkiln session of length {self.length}>"

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise InputError(_IN_USE)
        try:
            yield
        finally:
            self._lock.release()

    def _whole_state(self) -> _State:
        if not self._state.is_whole:
            raise InputError(_HALF_WRITTEN)
        return self._state

    def _prepare(self, inputs: Mapping[str, Any]) -> _Step:
        manifest, state = self._manifest, self._whole_state()
        if self._callee.bound and isinstance(inputs, Mapping):
            inputs = {**self._callee.bound, **inputs}
        if manifest.state and isinstance(inputs, Mapping):
            state, arrays = self._with_tensors(state, dict(inputs))
        else:
            arrays = check_inputs(manifest.user_inputs, inputs)
        for name in manifest.implied:
            if name not in arrays:
                arrays[name] = implied_input(manifest.by_name[name], state.length, arrays[TOKENS])
        return _Step(self, arrays, self._with_room(state, arrays) if manifest.page_bytes else state)

    def _with_tensors(self, state: _State, given: dict[str, Any]) -> tuple[_State, dict[str, Array]]:
        """Each as it is given, or as it was, or zeros. Also gives the other inputs, checked."""
        manifest, tensors = self._manifest, dict(state.tensors)
        for each in manifest.state:
            if each.input in given:
                array, rank = as_native(manifest.by_name[each.input], given.pop(each.input)), len(each.order)
                if array.ndim != rank:
                    raise InputError(f"input '{each.input}' has rank {array.ndim}, but the model takes {rank}")
                tensors[each.input] = array.transpose(each.order).copy()
        arrays = check_inputs(manifest.user_inputs, given)
        for each in manifest.state:
            if each.input not in tensors and not manifest.by_name[each.input].optional:
                shape = first_shape(manifest, each, {name: array.shape for name, array in arrays.items()})
                tensors[each.input] = np.zeros(shape, manifest.by_name[each.input].dtype)
        length = state.length if manifest.page_bytes else _length_of(manifest, tensors)
        return _State(length, tensors, state.pages), arrays

    def _with_room(self, state: _State, arrays: Mapping[str, Array]) -> _State:
        manifest = self._manifest
        batch, count = arrays[manifest.sequence_input].shape[:2]
        if not batch or not count:
            raise InputError(f"input '{manifest.sequence_input}' is empty")
        if manifest.context and state.length + count > manifest.context:
            held = f" ({state.length:,} in the session and {count:,} new)" if state.length else ""
            problem = f"{state.length + count:,} tokens{held} do not fit the model's context of {manifest.context:,}"
            raise InputError(problem)
        if len(state.pages) != batch:
            if state.length:
                raise InputError(f"the inputs have a batch of {batch}, but the session has one of {len(state.pages)}")
            state = state._replace(pages=tuple(Pages(self._callee, manifest.page_bytes) for _ in range(batch)))
        for pages in state.pages:
            pages.reserve(-(-(state.length + count) // PAGE_POSITIONS))
        return state


def step_sessions(
    callee: Callee, sessions: Sequence[Session], inputs: Sequence[Mapping[str, Any]], **options: Any
) -> list[dict[str, Array]]:
    """All of them advance or none does, unless the model overwrites buffers in place."""
    manifest = callee.manifest
    if not all(isinstance(each, Session) and each._callee is callee for each in sessions):
        raise InputError("each session must come from this model's session()")
    if isinstance(inputs, Mapping) or len(inputs) != len(sessions) or len(set(sessions)) < len(sessions):
        raise InputError("give a list of different sessions, and a list with a dict of inputs for each")
    with ExitStack() as turns:
        for session in sessions:
            turns.enter_context(session._turn())
        steps = [session._prepare(given) for session, given in zip(sessions, inputs, strict=True)]
        batches: dict[Hashable, list[_Step]] = defaultdict(list)
        for step in steps:
            batches[_batch_key(manifest, step)].append(step)
        for batch in batches.values():
            _call(callee, batch, options)
        for step in steps:
            step.session._state = step.state
    return [step.outputs for step in steps]


def whole_inputs(session: Session, inputs: Mapping[str, Any]) -> tuple[dict[str, Array], object]:
    """What its next call would take, and the owner of the memory that they point to."""
    step = session._prepare(inputs)
    return _inputs_of(session._manifest, [step]), step


def _inputs_of(manifest: Manifest, steps: list[_Step]) -> dict[str, Array]:
    inputs = {**(steps[0].inputs if len(steps) == 1 else _joined(manifest, steps)), **steps[0].state.tensors}
    return {**inputs, SESSIONS: _table(manifest, steps)} if manifest.page_bytes else inputs


def _batch_key(manifest: Manifest, step: _Step) -> Hashable:
    """Equal for the steps that one call can take."""
    if not manifest.page_bytes or manifest.state:
        return id(step)
    if manifest.is_ragged:
        return None
    batch = manifest.by_name[manifest.sequence_input].shape[0]
    is_batched = isinstance(batch, str) and all(each.shape[:1] == (batch,) for each in manifest.user_inputs)
    if not is_batched or any(each.shape[:1] != (batch,) for each in manifest.outputs):
        return id(step)
    return frozenset((name, array.shape[1:]) for name, array in step.inputs.items() if name != "attention_mask")


def _call(callee: Callee, steps: list[_Step], options: Mapping[str, Any]) -> None:
    manifest, first = callee.manifest, steps[0]
    tensors = first.state.tensors
    reused = {each.output: tensors[each.input] for each in manifest.state if each.in_place and each.input in tensors}
    try:
        outputs = callee.call(_inputs_of(manifest, steps), reused, **options)
    except BaseException as error:
        _note_damage(manifest, first.session, error)
        raise
    tensors = dict(tensors)
    for each in manifest.state:
        present = outputs.pop(each.output)
        if present.size or "use_cache_branch" not in manifest.implied:  # that branch leaves empty what it keeps
            tensors[each.input] = present
    row = 0
    for step in steps:
        rows = len(step.state.pages)
        step.outputs = outputs if len(steps) == 1 else {name: each[row : row + rows] for name, each in outputs.items()}
        length = step.state.length + _count(manifest, step) if rows else _length_of(manifest, tensors)
        step.state, row = _State(length, tensors, step.state.pages), row + rows
    if manifest.checks_after_writes:  # there is no way back
        first.session._state = first.state


def _note_damage(manifest: Manifest, session: Session, error: BaseException) -> None:
    is_late = isinstance(error, FailedCheck) and error.check in range(*manifest.checks_after_writes or [0])
    is_early = isinstance(error, InputError) and not is_late
    if manifest.checks_after_writes and session._state.tensors and not is_early:
        session._state = session._state._replace(is_whole=False)


def _count(manifest: Manifest, step: _Step) -> int:
    return int(step.inputs[manifest.sequence_input].shape[1])


def _length_of(manifest: Manifest, tensors: Mapping[str, Array]) -> int:
    growing = (each for each in manifest.state if each.axis is not None and each.input in tensors)
    return next((int(tensors[each.input].shape[each.order.index(each.axis)]) for each in growing), 0)


def _joined(manifest: Manifest, steps: list[_Step]) -> dict[str, Array]:
    def widened(masks: list[Array]) -> list[Array]:
        longest = max(each.shape[1] for each in masks)
        return [np.pad(each, [(0, 0), (0, longest - each.shape[1])]) for each in masks]

    changes: dict[str, Callable[[list[Array]], list[Array]]] = {"attention_mask": widened}
    parts = {name: changes.get(name, list)([step.inputs[name] for step in steps]) for name in steps[0].inputs}
    return {name: np.concatenate(arrays, 1 if manifest.is_ragged else 0) for name, arrays in parts.items()}


def _table(manifest: Manifest, steps: list[_Step]) -> Array:
    rows, first = [], 0
    for step in steps:
        length, count = step.state.length, _count(manifest, step)
        for pages in step.state.pages:
            rows.append([first, length, *pages.addresses[: -(-(length + count) // PAGE_POSITIONS)]])
            first += count
    width = max(map(len, rows))
    return np.array([row + [0] * (width - len(row)) for row in rows], INT64)
