"""The compile cache: `.kiln` files named by a hash of everything that went into them.

Files appear by renaming and are checked when read, so processes can share the folder without locks. A cache that
cannot be read or written only costs time.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import platformdirs

from netkiln.base.errors import FileError, InputError
from netkiln.formats import kiln
from netkiln.formats.kiln import Artifact

HASH_GLOB = "[0-9a-f]" * 64

_DEFAULT_MEGABYTES = 4096
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    return Path(os.environ.get("NETKILN_CACHE_DIR") or platformdirs.user_cache_dir("netkiln"))


def capacity() -> int:
    text = os.environ.get("NETKILN_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise InputError(f"NETKILN_CACHE_MB must be a whole number of megabytes, not '{text}'")
    return int(text) * 2**20


@cache
def _compiler_digest() -> str:
    """Of netkiln's own source, since a checkout changes without a new version, and of what it builds on."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    for package in ("llvmlite", "ml_dtypes", "numpy", "onnx"):
        digest.update(metadata.version(package).encode())
    return digest.hexdigest()


def key(*ingredients: object) -> str:
    return hashlib.sha256(ascii((_compiler_digest(), ingredients)).encode()).hexdigest()


def fetch_or_build(
    key: str | None, build: Callable[[], Artifact], evicts: Callable[[], bool] | None = None
) -> Artifact:
    """Without a key it only builds.

    Eviction reads the whole folder, so a caller with many small entries says at each store whether it `evicts`.
    """
    artifact = _fetch(key) if key else None
    if artifact is None:
        artifact = build()
        if key:
            _store(key, artifact, evict=evicts is None or evicts())
    return artifact


def _fetch(key: str) -> Artifact | None:
    path = folder() / f"{key}.kiln"
    try:
        artifact = kiln.read(path)
    except FileError:
        return None
    with suppress(OSError):
        _mark_used(path)
    return artifact


def _store(key: str, artifact: Artifact, *, evict: bool) -> None:
    if artifact.weights.nbytes + len(artifact.code) > capacity():
        return
    with suppress(FileError, OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path = folder() / f"{key}.kiln"
        kiln.write(artifact, path, is_durable=False)  # a damaged entry fails its checksum, and is made again
        _mark_used(path)
        if evict:
            _evict()


def _mark_used(path: Path) -> None:
    """The file system's own clock is too coarse to order uses that are milliseconds apart."""
    now = time.time_ns()
    os.utime(path, ns=(now, now))


def keep_latest(paths: Iterable[Path], room: int) -> None:
    """Removes the files used longest ago, until the rest fit in `room` bytes."""
    entries = []
    for path in paths:
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)


def _evict() -> None:
    keep_latest(folder().glob(f"{HASH_GLOB}.kiln"), capacity())
    for path in folder().glob(f".{HASH_GLOB}.kiln.*.tmp"):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
