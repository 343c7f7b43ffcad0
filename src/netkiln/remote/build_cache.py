"""Keeps object files and programs, named by a hash of what went into them, in a folder of the compile cache.

Files appear by renaming and start with their own hash, so processes can share the folder without locks.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from netkiln.api import cache as compile_cache
from netkiln.base.errors import FileError
from netkiln.base.files import writing

_MOST_BYTES = 256 * 2**20
_DIGEST_BYTES = 32


def cached(ingredients: Iterable[bytes], build: Callable[[], bytes]) -> bytes:
    """What `build` gave for equal ingredients, or else what it gives now."""
    capacity = min(_MOST_BYTES, compile_cache.capacity())
    if not capacity:
        return build()
    path = compile_cache.folder() / "programs" / _digest(b"".join(map(_digest, ingredients))).hex()
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(stored[_DIGEST_BYTES:]):
            os.utime(path)
            return stored[_DIGEST_BYTES:]
    contents = build()
    with suppress(FileError, OSError):
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with writing(path) as file:
            file.write(_digest(contents) + contents)
        # The pattern also takes the drafts of writers that died.
        compile_cache.keep_latest(path.parent.glob(f"*{compile_cache.HASH_GLOB}*"), capacity)
    return contents


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
