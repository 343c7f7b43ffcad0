"""Reads large JSON in a process of its own. The parser holds the GIL throughout, so a thread would stall the server."""

import asyncio
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from netkiln.base.errors import Error
from netkiln.base.pages import release_free_memory
from netkiln.serve.messages import ServeError, Status

T = TypeVar("T")

ASIDE_BYTES = 2**20  # less takes under 0.1 s to read, even if its items are tiny
_PROCESSES = 2
_COMMAND = [sys.executable, "-P", "-m", __name__]
_TIDY_BYTES = 2**24

_threads = ThreadPoolExecutor(_PROCESSES, "netkiln-json")
_own = threading.local()  # each thread talks to one process, which ends when the server does


async def read_aside(json_bytes: int, read: Callable[..., T], *arguments: Any) -> T:
    """`read(*arguments)`, here if the JSON is small."""
    if json_bytes < ASIDE_BYTES:
        return read(*arguments)
    result: T | Exception = await asyncio.wrap_future(_threads.submit(_ask, (read, arguments, json_bytes)))
    if isinstance(result, Exception):
        raise result
    return result


def _ask(question: object) -> Any:
    if not hasattr(_own, "process") or _own.process.poll() is not None:
        _own.process = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    try:
        pickle.dump(question, _own.process.stdin, pickle.HIGHEST_PROTOCOL)
        _own.process.stdin.flush()
        return pickle.load(_own.process.stdout)
    except (OSError, EOFError, MemoryError, pickle.UnpicklingError):
        _own.process.kill()
        _own.process.wait()
        return ServeError("the request's JSON could not be read, most likely for lack of memory", Status.INTERNAL)


def _answer() -> int:
    read, arguments, json_bytes = pickle.load(sys.stdin.buffer)
    try:
        result = read(*arguments)
    except (Error, MemoryError) as error:
        result = error
    pickle.dump(result, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.buffer.flush()
    return int(json_bytes)


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        if _answer() >= _TIDY_BYTES:
            release_free_memory()
