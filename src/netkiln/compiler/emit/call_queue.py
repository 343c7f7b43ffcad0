"""A queue of calls of entry functions, which one more thread runs in order while their submitter goes on.

    void netkiln_submit(void *queue, word *call, word *values);   // from one thread only
    void netkiln_finish(void *queue);                             // from any

Whoever holds the queue's turn runs the next call. A thread that must wait takes the turn and does the work itself, so
nothing depends on the queue's own thread being awake, or there at all.
"""

from enum import IntEnum

from netkiln.base.dtypes import BOOL, UINT8
from netkiln.compiler.emit.threads import (
    Sleeper,
    back_off,
    is_within,
    microseconds,
    read_word,
    sleep_if,
    start_thread,
    wake,
    word_at,
    write_word,
)
from netkiln.formats.abi import Buffer, Context
from netkiln.lang import Expr, Function, Kernel, Module, Pointer, PointerTo, Target, codegen

SUBMIT, FINISH = "netkiln_submit", "netkiln_finish"
DEPTH = 64  # calls that may wait
MOST_BUFFERS = 20
_SPIN_MICROSECONDS = 2000  # waking a thread costs its waker as much as several operators


class Call(IntEnum):
    """Words. `values` has `THREADS`, and then the addresses of `COUNT` buffers from `FIRST`."""

    ENTRY = 0
    WEIGHTS = 1
    LENGTH = 2  # of this record
    FIRST = 3
    COUNT = 4
    THREADS = 5
    BUFFERS = 6
    SIZE = BUFFERS + MOST_BUFFERS * len(Buffer)


class Queue(IntEnum):
    """Byte offsets, after a `Sleeper`. Words that different threads write lie on different cache lines."""

    CONTEXT = 8  # the only one that is not 0 at first
    IS_STARTED = 16
    HAS_FAILED = 24
    SUBMITTED = Sleeper.SIZE
    DONE = SUBMITTED + 128
    TURN = DONE + 8
    WAITERS = DONE + 128
    WAITED_AT = WAITERS + 8  # the count of calls then
    CALLS = WAITERS + 128
    SIZE = CALLS + DEPTH * Call.SIZE * 8


def _slot(k: Kernel, queue: Pointer, number: Expr) -> Pointer:
    return (queue + int(Queue.CALLS)).to(k.target.word) + number % DEPTH * int(Call.SIZE)


def _has_work(queue: Pointer) -> Expr:
    return read_word(queue, Queue.DONE) < read_word(queue, Queue.SUBMITTED)


def _run_next(k: Kernel, queue: Pointer, busy_threads: int) -> None:
    """Unless another thread has the turn."""
    turn, word = word_at(queue, Queue.TURN), k.target.word
    with k.when(turn.atomic_load().equals(0)), k.when(turn.replace_if(0, 1)):
        with k.when(_has_work(queue)):
            number, context = read_word(queue, Queue.DONE), k.pointer(word_at(queue, Queue.CONTEXT).load()).to(word)
            call = _slot(k, queue, number)
            context[Context.WEIGHTS] = call[Call.WEIGHTS]
            context[Context.BUFFERS] = (call + int(Call.BUFFERS)).address
            context[Context.THREADS] = call[Call.THREADS] - busy_threads
            with k.when(k.call(k.pointer(call[Call.ENTRY]), context, returns=word).differs(0)):
                write_word(queue, Queue.HAS_FAILED, 1)
            write_word(queue, Queue.DONE, number + 1)
        turn.release(0)


def _serve(k: Kernel, queue: Pointer) -> None:
    """It sleeps as soon as another thread has waited, whose own kernels will want this core."""
    needed_at = k.variable(microseconds(k))
    with k.loop_while(lambda: k.constant(True, BOOL)):
        submitted = read_word(queue, Queue.SUBMITTED)
        is_free = read_word(queue, Queue.WAITERS).equals(0) & read_word(queue, Queue.WAITED_AT).differs(submitted)
        is_working = is_free & _has_work(queue)
        with k.when(is_working):
            _run_next(k, queue, busy_threads=1)
            needed_at.value = microseconds(k)
        with k.when(~is_working):
            k.pause()
            with k.when(~(is_free & is_within(microseconds(k), needed_at.value, _SPIN_MICROSECONDS))):
                sleep_if(k, queue, lambda: read_word(queue, Queue.SUBMITTED).equals(submitted))
                needed_at.value = microseconds(k)
    k.leave(k.constant(0, k.target.word))


def _finish(k: Kernel, queue: Pointer) -> None:
    submitted, spins = read_word(queue, Queue.SUBMITTED), k.variable(0)
    word_at(queue, Queue.WAITERS).atomic("add", 1)
    write_word(queue, Queue.WAITED_AT, submitted)
    with k.loop_while(lambda: read_word(queue, Queue.DONE) < submitted):
        _run_next(k, queue, busy_threads=0)
        back_off(k, spins)
    word_at(queue, Queue.WAITERS).atomic("sub", 1)


def _finishing(module: Module) -> Function:
    return module.function(FINISH, [PointerTo(UINT8)], _finish, exported=True)


def _submit(k: Kernel, queue: Pointer, call: Pointer, values: Pointer) -> None:
    number = read_word(queue, Queue.SUBMITTED)
    with k.when(number - read_word(queue, Queue.DONE) >= DEPTH):
        k.call(_finishing(k.module), queue)
    slot = _slot(k, queue, number)
    with k.loop(call[Call.LENGTH]) as position:
        slot[position] = call[position]
    slot[Call.THREADS] = values[0]
    with k.loop(call[Call.COUNT]) as buffer:
        slot[(call[Call.FIRST] + buffer) * len(Buffer) + (Call.BUFFERS + Buffer.DATA)] = values[buffer + 1]
    word_at(queue, Queue.SUBMITTED).atomic("add", 1)
    with k.when(read_word(queue, Queue.IS_STARTED).equals(0)):
        write_word(queue, Queue.IS_STARTED, 1)
        start_thread(k, k.module.function("serve", [PointerTo(UINT8)], _serve, returns=k.target.word), queue)
    wake(k, queue)


def queue_object(target: Target) -> bytes:
    module, words = Module(target), PointerTo(target.word)
    _finishing(module)
    module.function(SUBMIT, [PointerTo(UINT8), words, words], _submit, exported=True)
    return codegen.object_code(module)
