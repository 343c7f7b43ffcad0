"""How compiled code is called. This is part of the `.kiln` format: old files must keep running.

A word is an integer as wide as the target's pointers. The structures are arrays of words, in the target's order.

    word netkiln_entry(word *context);                       // 0, or else `FAILED` is set
    word netkiln_pool_size(void);                            // a new pool is this many zeroed bytes
    void netkiln_parallel(void *pool, Task, int64 *arguments, word tasks, word threads);
    int64 netkiln_clock(void);                               // in nanoseconds
    typedef void Task(int64 *arguments, word task, word worker);
    typedef word Reserve(word *context, word buffer, word bytes, word bytes_to_keep);   // 0 on success
    typedef word Poll(word *context);                        // 0 to go on

From version 2, a call may have state. An output that is `in_place` may have the same `DATA` as the input that it feeds;
if `RESERVE` is called for it, the old memory must stay until the call ends. A KV cache is pages of `page_bytes` for
`PAGE_POSITIONS` positions each, which the caller lists in the input `SESSIONS`. That is int64, with a row for each
sequence: its first token among the call's, its positions so far, and the address of each page up to its last new one.

From `POOL_VERSION` 2, a pool's first word may be set to the number of cores. Calls at once then get up to that many
threads in all, and otherwise as many as the largest asks for. Any pool serves the code of any file.

A call ends early, after the tasks that are under way, if `POLL` says so or another thread sets `FAILED` to `CANCELLED`.
"""

from enum import IntEnum

ENTRY = "netkiln_entry"
POOL_SIZE = "netkiln_pool_size"
PARALLEL = "netkiln_parallel"
CLOCK = "netkiln_clock"
POOL_VERSION = 2  # it grows when the pool improves, so that a process prefers the newer

# Of the weights, and best for buffers. A buffer needs only its element type's alignment.
ALIGNMENT = 64

CANCELLED = -1
POLL_NANOSECONDS = 100_000_000


class Context(IntEnum):
    """The words of one call's context. Calls that run at once each have their own."""

    WEIGHTS = 0
    BUFFERS = 1  # the inputs, the outputs, then the model's working buffers, which the caller keeps between calls
    RESERVE = 2  # called when a buffer is too small, to replace its DATA and CAPACITY
    THREADS = 3  # at least 1
    POOL = 4  # may be 0 if THREADS is 1, and so may PARALLEL
    PARALLEL = 5
    FAILED = 6  # set to 0 by the entry unless it is CANCELLED, then to 1 + the position of a check in the manifest
    DETAILS = 7  # int64[2]: the numbers in the failed check's message
    RANDOM = 8  # uint64[2]: a seed, and a counter that each draw advances
    TIMERS = 9  # 0, or int64[2] for each step, to which its nanoseconds and its floating-point operations are added
    CLOCK = 10  # may be 0 if TIMERS and POLL are
    POLL = 11  # 0, or called between kernels, every POLL_NANOSECONDS. The earliest files of version 1 ignore it


class Buffer(IntEnum):
    """The words of one buffer."""

    DATA = 0  # dense and row-major
    CAPACITY = 1  # in bytes; not read for an input
    SHAPE = 2  # a word for each axis: given for an input, and filled in for an output. 0 leaves out an optional input
