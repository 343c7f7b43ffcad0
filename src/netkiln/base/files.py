"""Reading and writing files so that a failure has a clear message and loses nothing."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from netkiln.base.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"

_drafts: set[Path] = set()


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"a file is given by its path, not as {type(path).__name__}")
    if "\0" in os.fsdecode(path):
        raise FileError("a path cannot contain a null character")


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    """Opens a regular file that is neither empty nor a Git LFS pointer."""
    _check_path(path)
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            raise FileError(f"'{path}' is {'a folder' if stat.S_ISDIR(mode) else 'a device or a pipe'}, not a file")
        with open(path, "rb") as file:
            start = file.read(len(_LFS_POINTER))
            if not start:
                raise FileError(f"'{path}' is empty")
            if start == _LFS_POINTER:
                raise FileError(f"'{path}' is a Git LFS pointer, not the file itself. Fetch it with 'git lfs pull'.")
            file.seek(0)
            yield file
    except OSError as error:
        raise FileError(f"cannot read '{path}': {error.strerror or error}") from None


@contextmanager
def writing(path: PathLike, *, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` when the block ends well. Until then, `path` stays as it was.

    Unless it `is_durable`, a power cut may leave it damaged.
    """
    _check_path(path)
    final = Path(os.path.realpath(path))
    try:
        if final.exists() and not final.is_file():
            # Renaming over a device or a pipe would destroy it.
            with open(path, "wb") as file:
                yield file
            return
        with drafting(final.parent, final.name) as draft:
            with open(draft, "xb") as file:
                with suppress(FileNotFoundError):
                    os.chmod(draft, stat.S_IMODE(final.stat().st_mode))
                yield file
                file.flush()
                if is_durable:
                    os.fsync(file.fileno())
            os.replace(draft, final)
    except OSError as error:
        raise FileError(f"cannot write '{path}': {error.strerror or error}") from None


@contextmanager
def drafting(folder: Path, name: str) -> Iterator[Path]:
    """A fresh, hidden name for a file or a folder. Whatever has that name when the block ends is removed."""
    draft = folder / f".{name[:100]}.{secrets.token_hex(6)}.tmp"
    _drafts.add(draft)
    try:
        yield draft
    finally:
        _remove(draft)
        _drafts.discard(draft)


def discard_drafts() -> None:
    """For a process that is about to end without unwinding."""
    for draft in list(_drafts):
        _remove(draft)


def _remove(draft: Path) -> None:
    with suppress(OSError):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()
