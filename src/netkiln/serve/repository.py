"""Triton's layout on disk: `REPOSITORY/MODEL/VERSION/FILE`."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from netkiln.base.errors import FileError
from netkiln.serve.messages import ServeError

Fingerprint = frozenset[tuple[Any, ...]]

_COPYING = {
    "s3": "aws s3 sync {} models",
    "gs": "gcloud storage rsync --recursive {} models",
    "as": "azcopy sync https://ACCOUNT.blob.core.windows.net/CONTAINER/PATH models",
}


def check_local(path: str | Path) -> None:
    if found := re.fullmatch(r"(s3|gs|as):/+(.*)", str(path)):  # `Path` has dropped one slash
        address = f"{found[1]}://{found[2]}"
        command = _COPYING[found[1]].format(shlex.quote(address))
        advice = f"Mount it, or copy it here with `{command}`, and serve that folder"
        raise FileError(f"'{address}' is in cloud storage, which netkiln does not read. {advice}")


def is_checkpoint(folder: Path) -> bool:
    """Of transformers or of sentence-transformers."""
    return (folder / "config.json").is_file() and not (folder / "model.onnx").exists()


def check_name(name: str) -> None:
    if not name or name == "." or ".." in name or len(name) > 255 or any(each in name for each in "/\\\0"):
        raise ServeError(f"{name[:300]!r} is not a model's name: it must not be empty, or have '..' or a slash")


def find_models(repositories: Sequence[Path]) -> dict[str, list[Path]]:
    """Each name, with its folder in every repository that has it."""
    found: dict[str, list[Path]] = {}
    for repository in repositories:
        try:
            folders = sorted(each for each in repository.iterdir() if each.is_dir())
        except OSError as error:
            raise FileError(f"cannot read the model repository '{repository}': {error.strerror}") from None
        for folder in folders:
            if not folder.name.startswith((".", "__")) and folder.name != "lost+found":
                found.setdefault(folder.name, []).append(folder.absolute())
    return found


def fingerprint(folder: Path) -> Fingerprint:
    """Changes when a file in the folder does. Each entry starts with the name of what the folder itself holds."""
    entries: set[tuple[Any, ...]] = set()
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        place = Path(parent).relative_to(folder).parts
        if (mark := (place[:1], os.path.realpath(parent))) in visited:  # links may form a loop
            folders.clear()
            continue
        visited.add(mark)
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        entries.update((*place, name) for name in folders)
        for name in files:
            with suppress(OSError):
                status = os.stat(Path(parent, name))
                # A copy may keep the size and the time of modification, but not the time of change.
                entries.add((*place, name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return frozenset(entries)


def is_version(name: str) -> bool:
    return name.isascii() and name.isdecimal() and str(int(name)) == name
