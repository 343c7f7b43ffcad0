"""What native threads need to share memory, to sleep and to wake each other."""

from collections.abc import Callable
from enum import IntEnum

from netkiln.base import system
from netkiln.base.dtypes import INT32, INT64
from netkiln.formats import abi
from netkiln.lang import Expr, Function, Kernel, Module, Pointer, Variable

SPIN_MICROSECONDS = 300  # long enough to bridge the gaps within a call
SPINS_PER_LOOK = 256
_LOOKS_BEFORE_YIELDING, _LOOKS_BEFORE_NAPPING = 8, 256
_NAP_MICROSECONDS = 10


class Sleeper(IntEnum):
    """Byte offsets in a thread's record. The rest of the first cache line is its user's."""

    IS_ASLEEP = 0
    MUTEX = 128
    CONDITION = 256
    SIZE = 384


def word_at(record: Pointer, offset: int) -> Pointer:
    return (record + int(offset)).to(record.k.target.word)


def read_word(record: Pointer, offset: int) -> Expr:
    """As int64. Another thread may be writing it."""
    return word_at(record, offset).atomic_load().to(INT64)


def write_word(record: Pointer, offset: int, value: Expr | int) -> None:
    word_at(record, offset).release(value.to(record.k.target.word) if isinstance(value, Expr) else value)


def _libc(k: Kernel, name: str, *arguments: Expr | Pointer) -> Expr:
    return k.call(name, *arguments, returns=INT32)


def _clock(module: Module) -> Function:
    def write(k: Kernel) -> None:
        time, monotonic = k.stack(k.target.word, 4), system.monotonic_clock(k.target.triple)
        _libc(k, "clock_gettime", k.constant(monotonic, INT32), time)
        k.leave(time[0].to(INT64) * 10**9 + time[1].to(INT64))

    return module.function(abi.CLOCK, [], write, returns=INT64, exported=True)


def microseconds(k: Kernel) -> Expr:
    """Nearly."""
    return k.call(_clock(k.module), returns=INT64) >> 10


def is_within(now: Expr, then: Expr, limit: int) -> Expr:
    return abs((now - then).to(now.k.target.word)) < limit


def wake(k: Kernel, sleeper: Pointer) -> None:
    is_asleep = word_at(sleeper, Sleeper.IS_ASLEEP)
    with k.when(is_asleep.atomic_load().differs(0)), k.when(is_asleep.replace_if(1, 0)):
        _libc(k, "pthread_mutex_lock", sleeper + Sleeper.MUTEX)
        _libc(k, "pthread_mutex_unlock", sleeper + Sleeper.MUTEX)
        _libc(k, "pthread_cond_signal", sleeper + Sleeper.CONDITION)


def sleep_if(k: Kernel, own: Pointer, is_idle: Callable[[], Expr]) -> None:
    """Until `wake`. `is_idle` is asked once a waker would see that this thread sleeps."""
    _libc(k, "pthread_mutex_lock", own + Sleeper.MUTEX)
    word_at(own, Sleeper.IS_ASLEEP).atomic("xchg", 1)
    with k.when(is_idle()), k.loop_while(lambda: read_word(own, Sleeper.IS_ASLEEP).differs(0)):
        _libc(k, "pthread_cond_wait", own + Sleeper.CONDITION, own + Sleeper.MUTEX)
    write_word(own, Sleeper.IS_ASLEEP, 0)
    _libc(k, "pthread_mutex_unlock", own + Sleeper.MUTEX)


def start_thread(k: Kernel, function: Function, own: Pointer) -> Expr:
    """Gives whether the system allowed it. `function` takes `own`."""
    null = k.pointer(k.constant(0))
    _libc(k, "pthread_mutex_init", own + Sleeper.MUTEX, null)
    _libc(k, "pthread_cond_init", own + Sleeper.CONDITION, null)
    return _libc(k, "pthread_create", k.stack(INT64, 1), null, k.global_pointer(function.value), own).equals(0)


def back_off(k: Kernel, spins: Variable) -> None:
    """One turn of a busy wait for another thread."""
    k.pause()
    spins.value += 1
    with k.when(spins.value > _LOOKS_BEFORE_YIELDING * SPINS_PER_LOOK):  # it may be waiting for this core
        _libc(k, "sched_yield")
    with k.when(spins.value > _LOOKS_BEFORE_YIELDING * SPINS_PER_LOOK + _LOOKS_BEFORE_NAPPING):
        _libc(k, "usleep", k.constant(_NAP_MICROSECONDS, INT32))  # only an idle core takes it over from another
