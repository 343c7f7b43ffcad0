"""The thread pool, as an object file of its own. `formats.abi` has its functions' signatures.

The caller is worker 0. Each worker starts on its own stretch of the tasks, so that it meets the same data in
every call, and then steals what is left of the others' (work stealing).
The caller waits only for workers that have joined the job, so one that is asleep or descheduled costs nothing.
If another call has the pool, the caller works alone.
"""

from enum import IntEnum
from functools import cache

from netkiln.base import system
from netkiln.base.dtypes import BOOL, INT32, INT64, UINT8
from netkiln.base.limits import MAX_THREADS
from netkiln.formats import abi
from netkiln.lang import Expr, Function, Kernel, Module, Pointer, PointerTo, Target, codegen, lesser_of

_SPIN_NANOSECONDS = 300_000  # long enough to bridge the gaps within a call
_SPINS_PER_LOOK = 256


class _Shared(IntEnum):
    """Byte offsets in the pool. Words that different threads write lie on different cache lines."""

    TAKEN = 0
    STARTED = 8  # workers, the caller aside
    GATE = 128  # 1 while a job is open, plus 2 for each worker inside
    FUNCTION = 136
    ARGUMENTS = 144
    THREADS = 152
    WORKERS = 256


class _Own(IntEnum):
    """Byte offsets in a worker's record."""

    NEXT = 0
    STOP = 8
    SIGNAL = 128  # changes for each job
    ASLEEP = 136
    POOL = 144
    NUMBER = 152
    MUTEX = 256
    CONDITION = 384
    SIZE = 512


def _word(record: Pointer, offset: int) -> Pointer:
    return (record + int(offset)).to(record.k.target.word)


def _worker(pool: Pointer, number: Expr) -> Pointer:
    return pool + (number.to(INT64) * int(_Own.SIZE) + int(_Shared.WORKERS))


def _libc(k: Kernel, name: str, *arguments: Expr | Pointer) -> Expr:
    return k.call(name, *arguments, returns=INT32)


def _clock(module: Module) -> Function:
    def write(k: Kernel) -> None:
        time, monotonic = k.stack(k.target.word, 4), system.monotonic_clock(k.target.triple)
        _libc(k, "clock_gettime", k.constant(monotonic, INT32), time)
        k.leave(time[0].to(INT64) * 10**9 + time[1].to(INT64))

    return module.function(abi.CLOCK, [], write, returns=INT64, exported=True)


def _take_tasks(k: Kernel, pool: Pointer, number: Expr) -> None:
    function, arguments = (k.pointer(_word(pool, each).load()) for each in (_Shared.FUNCTION, _Shared.ARGUMENTS))
    threads = _word(pool, _Shared.THREADS).load().to(INT64)
    with k.loop(threads) as distance:
        owner = _worker(pool, (number.to(INT64) + distance) % threads)
        stop, task = _word(owner, _Own.STOP).load(), k.variable(_word(owner, _Own.NEXT).atomic("add", 1))
        with k.loop_while(lambda: task.value < stop):
            k.call(function, arguments, task.value, number)
            task.value = _word(owner, _Own.NEXT).atomic("add", 1)


def _await_signal(k: Kernel, own: Pointer, seen: Expr) -> None:
    def is_quiet() -> Expr:
        return _word(own, _Own.SIGNAL).atomic_load().equals(seen)

    clock, spins, spinning = _clock(k.module), k.variable(0), k.variable(k.constant(True, BOOL))
    deadline = k.call(clock, returns=INT64) + _SPIN_NANOSECONDS
    with k.loop_while(lambda: spinning.value & is_quiet()):
        k.pause()
        spins.value += 1
        with k.when((spins.value % _SPINS_PER_LOOK).equals(0)):
            spinning.value = k.call(clock, returns=INT64) < deadline
    with k.when(~spinning.value):
        _libc(k, "pthread_mutex_lock", own + _Own.MUTEX)
        _word(own, _Own.ASLEEP).atomic("xchg", 1)
        with k.loop_while(is_quiet):
            _libc(k, "pthread_cond_wait", own + _Own.CONDITION, own + _Own.MUTEX)
        _word(own, _Own.ASLEEP).atomic("xchg", 0)
        _libc(k, "pthread_mutex_unlock", own + _Own.MUTEX)


def _serve(k: Kernel, own: Pointer) -> None:
    pool, number = k.pointer(_word(own, _Own.POOL).load()), _word(own, _Own.NUMBER).load()
    seen, gate = k.variable(k.constant(0, k.target.word)), _word(pool, _Shared.GATE)
    with k.loop_while(lambda: k.constant(True, BOOL)):
        _await_signal(k, own, seen.value)
        seen.value = _word(own, _Own.SIGNAL).atomic_load()
        # The job that is open now may be a later one, for fewer threads.
        with k.when((gate.atomic("add", 2) & 1).equals(1)), k.when(number < _word(pool, _Shared.THREADS).load()):
            _take_tasks(k, pool, number)
        gate.atomic("sub", 2)
    k.leave(number)


def _start_workers(k: Kernel, pool: Pointer, wanted: Expr) -> Expr:
    """Gives how many threads there are to use, which is fewer if the system refuses one."""
    word, started, refused = k.target.word, _word(pool, _Shared.STARTED), k.variable(k.constant(False, BOOL))
    serve = k.global_pointer(k.module.function("serve", [PointerTo(UINT8)], _serve, returns=word).value)
    null = k.pointer(k.constant(0))
    with k.loop_while(lambda: (started.load() + 1 < wanted) & ~refused.value):
        number = started.load() + 1
        own = _worker(pool, number)
        _word(own, _Own.POOL).store(pool.address.to(word))
        _word(own, _Own.NUMBER).store(number)
        _libc(k, "pthread_mutex_init", own + _Own.MUTEX, null)
        _libc(k, "pthread_cond_init", own + _Own.CONDITION, null)
        refused.value = _libc(k, "pthread_create", k.stack(INT64, 1), null, serve, own).differs(0)
        with k.when(~refused.value):
            started.store(number)
    return lesser_of(wanted, started.load() + 1)


def _parallel(k: Kernel, pool: Pointer, function: Pointer, arguments: Pointer, tasks: Expr, threads: Expr) -> None:
    word, gate = k.target.word, _word(pool, _Shared.GATE)
    caller = k.constant(0, word)
    with k.when(~_word(pool, _Shared.TAKEN).replace_if(0, 1)):
        with k.loop(tasks.to(INT64)) as task:
            k.call(function, arguments, task.to(word), caller)
        k.leave()
    threads = _start_workers(k, pool, lesser_of(lesser_of(threads, tasks), MAX_THREADS))
    _word(pool, _Shared.FUNCTION).store(function.address.to(word))
    _word(pool, _Shared.ARGUMENTS).store(arguments.address.to(word))
    _word(pool, _Shared.THREADS).store(threads)
    with k.loop(threads.to(INT64)) as number:
        _word(_worker(pool, number), _Own.NEXT).store(tasks * number.to(word) // threads)
        _word(_worker(pool, number), _Own.STOP).store(tasks * (number.to(word) + 1) // threads)
    gate.atomic("or", 1)
    with k.loop(threads.to(INT64), start=1) as number:
        own = _worker(pool, number)
        _word(own, _Own.SIGNAL).atomic("add", 1)
        with k.when(_word(own, _Own.ASLEEP).atomic_load().differs(0)):
            _libc(k, "pthread_mutex_lock", own + _Own.MUTEX)
            _libc(k, "pthread_cond_signal", own + _Own.CONDITION)
            _libc(k, "pthread_mutex_unlock", own + _Own.MUTEX)
    _take_tasks(k, pool, caller)
    gate.atomic("and", -2)
    spins = k.variable(0)
    with k.loop_while(lambda: gate.atomic_load().differs(0)):
        k.pause()
        spins.value += 1
        with k.when(spins.value > 8 * _SPINS_PER_LOOK):  # the worker may be waiting for this very core
            _libc(k, "sched_yield")
    _word(pool, _Shared.TAKEN).atomic("xchg", 0)


@cache
def pool_object(target: Target) -> bytes:
    module, word, size = Module(target), target.word, _Shared.WORKERS + MAX_THREADS * _Own.SIZE
    module.function(abi.POOL_SIZE, [], lambda k: k.leave(k.constant(size, word)), returns=word, exported=True)
    module.function(abi.PARALLEL, [*[PointerTo(UINT8)] * 3, word, word], _parallel, exported=True)
    return codegen.object_code(module)
