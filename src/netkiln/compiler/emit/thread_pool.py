"""The thread pool, as an object file of its own. `formats.abi` has its functions' signatures.

A call puts each job on a *table*, with a *seat* for each thread. The caller has seat 0, and the others map to a run
of the workers, which starts where that of the table before it ends. So calls at once have workers of their own while
there are enough, and otherwise the workers go from one table to the next.

A seat has its own stretch of the tasks, so that its worker meets the same data in every call, and then steals from the
next few seats (work stealing). The caller steals from all, and waits only for seats that were taken, so a worker that
is asleep or descheduled costs nothing. Only the seats' words are written by more than one thread of a job, and
sleepers are woken along a binary tree.
"""

from enum import IntEnum
from functools import cache

from netkiln.base.dtypes import BOOL, INT64, UINT8
from netkiln.base.limits import MAX_THREADS
from netkiln.compiler.emit.threads import (
    SPIN_MICROSECONDS,
    SPINS_PER_LOOK,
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
from netkiln.formats import abi
from netkiln.lang import (
    Expr,
    Function,
    Kernel,
    Module,
    Pointer,
    PointerTo,
    Target,
    codegen,
    greater_of,
    lesser_of,
    select,
)

_TABLES = 16  # a call that finds all of them taken works alone
_KEPT_MICROSECONDS = 2000  # for which a table stays its last caller's, who then finds the same workers
EMPTY_SEATS = 3  # in a row, after which a worker stops stealing


class _Seat(IntEnum):
    """Byte offsets. Here and below, words that different threads write lie on different cache lines."""

    STATE = 0
    NEXT = 8
    STOP = 16
    SIZE = 128


_CLOSED, _FREE, _TAKEN = range(3)  # a seat's states


class _Table(IntEnum):
    IS_TAKEN = 0
    OWNER = 8  # the last caller's thread
    USED_AT = 128  # in microseconds, which wrap
    FUNCTION = 136
    ARGUMENTS = 144
    THREADS = 152
    FIRST_WORKER = 160
    WORKERS = 168  # among which the seats wrap around
    SEATS = 256
    SIZE = SEATS + MAX_THREADS * _Seat.SIZE


class _Worker(IntEnum):
    """Each is a `Sleeper`."""

    POOL = 8
    NUMBER = 16
    SIZE = Sleeper.SIZE


class _Pool(IntEnum):
    CORES = 0  # as `formats.abi` says
    STARTED = 8  # workers
    IS_STARTING = 16
    TABLES_USED = 24
    JOBS = 128  # it changes for each, and idle workers watch it
    WORKERS = 256
    TABLES = WORKERS + MAX_THREADS * _Worker.SIZE
    SIZE = TABLES + _TABLES * _Table.SIZE


def _worker(pool: Pointer, number: Expr) -> Pointer:
    return pool + (number * int(_Worker.SIZE) + int(_Pool.WORKERS))


def _table(pool: Pointer, number: Expr) -> Pointer:
    return pool + (number * int(_Table.SIZE) + int(_Pool.TABLES))


def _seat(table: Pointer, number: Expr) -> Pointer:
    return table + (number * int(_Seat.SIZE) + int(_Table.SEATS))


def _attend(k: Kernel, pool: Pointer, table: Pointer, number: Expr, patience: Expr) -> None:
    """Wakes the workers of the two seats below this one, and runs tasks until `patience` seats in a row have none."""
    threads, first, workers = (read_word(table, each) for each in (_Table.THREADS, _Table.FIRST_WORKER, _Table.WORKERS))
    with k.loop(lesser_of(2 * number + 3, threads), 2 * number + 1) as below:
        wake(k, _worker(pool, (first + below - 1) % workers))
    function, arguments = (k.pointer(word_at(table, each).load()) for each in (_Table.FUNCTION, _Table.ARGUMENTS))
    distance, empty = k.variable(0), k.variable(0)
    with k.loop_while(lambda: (distance.value < threads) & (empty.value < patience)):
        seat = _seat(table, (number + distance.value) % threads)
        stop, empty.value, distance.value = read_word(seat, _Seat.STOP), empty.value + 1, distance.value + 1
        with k.loop_while(lambda: read_word(seat, _Seat.NEXT) < stop):
            task = word_at(seat, _Seat.NEXT).atomic("add", 1)
            with k.when(task.to(INT64) < stop):
                k.call(function, arguments, task, number.to(k.target.word))
                empty.value = 0


def _attending(module: Module) -> Function:
    return module.function("attend", [PointerTo(UINT8), PointerTo(UINT8), INT64, INT64], _attend)


def _await_job(k: Kernel, pool: Pointer, own: Pointer, seen: Expr, needed_at: Expr) -> None:
    def is_quiet() -> Expr:
        return read_word(pool, _Pool.JOBS).equals(seen)

    spins, spinning = k.variable(0), k.variable(is_within(microseconds(k), needed_at, SPIN_MICROSECONDS))
    with k.loop_while(lambda: spinning.value & is_quiet()):
        k.pause()
        spins.value += 1
        with k.when((spins.value % SPINS_PER_LOOK).equals(0)):
            spinning.value = is_within(microseconds(k), needed_at, SPIN_MICROSECONDS)
    with k.when(~spinning.value):
        sleep_if(k, own, is_quiet)


def _serve(k: Kernel, own: Pointer) -> None:
    pool, number = k.pointer(word_at(own, _Worker.POOL).load()), read_word(own, _Worker.NUMBER)
    needed_at = k.variable(microseconds(k))
    with k.loop_while(lambda: k.constant(True, BOOL)):
        seen, tables = read_word(pool, _Pool.JOBS), read_word(pool, _Pool.TABLES_USED)
        with k.loop(tables) as turn:
            # These words may be of different jobs. At worst that sends it to another seat, which will do if it is free.
            table = _table(pool, (number + turn) % tables)
            workers = greater_of(read_word(table, _Table.WORKERS), 1)
            place = (number + workers - read_word(table, _Table.FIRST_WORKER) % workers) % workers + 1
            with k.when((number < workers) & (place < read_word(table, _Table.THREADS))):
                state, used_at = word_at(_seat(table, place), _Seat.STATE), read_word(table, _Table.USED_AT)
                is_later = (used_at - needed_at.value).to(k.target.word) > 0
                needed_at.value = select(is_later, used_at, needed_at.value)
                with k.when(state.atomic_load().equals(_FREE)), k.when(state.replace_if(_FREE, _TAKEN)):
                    k.call(_attending(k.module), pool, table, place, k.constant(EMPTY_SEATS))
                    state.release(_CLOSED)
                    needed_at.value = microseconds(k)
        _await_job(k, pool, own, seen, needed_at.value)
    k.leave(number.to(k.target.word))


def _start_workers(k: Kernel, pool: Pointer, wanted: Expr) -> Expr:
    """Gives how many there are, which is fewer if the system refuses one, or another call is starting them."""
    serve = k.module.function("serve", [PointerTo(UINT8)], _serve, returns=k.target.word)
    is_refused = k.variable(k.constant(False, BOOL))
    with k.when(read_word(pool, _Pool.STARTED) < wanted), k.when(word_at(pool, _Pool.IS_STARTING).replace_if(0, 1)):
        with k.loop_while(lambda: (read_word(pool, _Pool.STARTED) < wanted) & ~is_refused.value):
            number = read_word(pool, _Pool.STARTED)
            own = _worker(pool, number)
            write_word(own, _Worker.POOL, pool.address)
            write_word(own, _Worker.NUMBER, number)
            is_refused.value = ~start_thread(k, serve, own)
            with k.when(~is_refused.value):
                write_word(pool, _Pool.STARTED, number + 1)
        write_word(pool, _Pool.IS_STARTING, 0)
    return lesser_of(read_word(pool, _Pool.STARTED), wanted)


def _take_table(k: Kernel, pool: Pointer, caller: Expr, now: Expr) -> tuple[Expr, Expr]:
    """The first that is this caller's or nobody's, or `_TABLES`. Also how many workers those before it use."""
    number, workers, is_found = k.variable(0), k.variable(0), k.variable(k.constant(False, BOOL))
    with k.loop_while(lambda: ~is_found.value & (number.value < _TABLES)):
        table = _table(pool, number.value)
        is_own = word_at(table, _Table.OWNER).atomic_load().equals(caller)
        with k.when(is_own | ~is_within(now, read_word(table, _Table.USED_AT), _KEPT_MICROSECONDS)):
            is_found.value = word_at(table, _Table.IS_TAKEN).replace_if(0, 1)
        with k.when(~is_found.value):
            workers.value += greater_of(read_word(table, _Table.THREADS) - 1, 0)
            number.value += 1
    used = word_at(pool, _Pool.TABLES_USED)
    with k.loop_while(lambda: is_found.value & (used.atomic_load().to(INT64) <= number.value)):
        seen = used.atomic_load()
        used.replace_if(seen, greater_of(seen, (number.value + 1).to(k.target.word)))
    return number.value, workers.value


def _close(k: Kernel, seat: Pointer) -> None:
    state, spins = word_at(seat, _Seat.STATE), k.variable(0)
    with k.when(state.atomic_load().equals(_FREE)):
        state.replace_if(_FREE, _CLOSED)
    with k.loop_while(lambda: state.atomic_load().differs(_CLOSED)):
        back_off(k, spins)


def _parallel(k: Kernel, pool: Pointer, function: Pointer, arguments: Pointer, tasks: Expr, threads: Expr) -> None:
    word, tasks, wanted = k.target.word, tasks.to(INT64), lesser_of(threads.to(INT64), MAX_THREADS)
    caller = k.call("pthread_self", returns=word)
    now = microseconds(k)
    number, first = _take_table(k, pool, caller, now)
    with k.when(number.equals(_TABLES)):
        with k.loop(tasks) as task:
            k.call(function, arguments, task.to(word), k.constant(0, word))
        k.leave()
    table, most = _table(pool, number), lesser_of(greater_of(wanted, read_word(pool, _Pool.CORES)), MAX_THREADS)
    workers = _start_workers(k, pool, lesser_of(first + lesser_of(wanted, tasks), most) - 1)
    threads = lesser_of(lesser_of(wanted, tasks), workers + 1)
    job = {_Table.OWNER: caller, _Table.FUNCTION: function.address, _Table.ARGUMENTS: arguments.address}
    job |= {_Table.THREADS: threads, _Table.FIRST_WORKER: first, _Table.WORKERS: workers, _Table.USED_AT: now}
    for offset, value in job.items():
        write_word(table, offset, value)
    with k.loop(threads) as place:
        write_word(_seat(table, place), _Seat.NEXT, tasks * place // threads)
        write_word(_seat(table, place), _Seat.STOP, tasks * (place + 1) // threads)
    with k.loop(threads, start=1) as place:
        write_word(_seat(table, place), _Seat.STATE, _FREE)
    word_at(pool, _Pool.JOBS).atomic("add", 1)
    k.call(_attending(k.module), pool, table, k.constant(0), threads)
    with k.loop(threads, start=1) as place:
        _close(k, _seat(table, place))
    write_word(table, _Table.USED_AT, microseconds(k))
    write_word(table, _Table.IS_TAKEN, 0)


@cache
def pool_object(target: Target) -> bytes:
    module, word = Module(target), target.word
    module.function(abi.POOL_SIZE, [], lambda k: k.leave(k.constant(_Pool.SIZE, word)), returns=word, exported=True)
    module.function(abi.PARALLEL, [*[PointerTo(UINT8)] * 3, word, word], _parallel, exported=True)
    return codegen.object_code(module)
