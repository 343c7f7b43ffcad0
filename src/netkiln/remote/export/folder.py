"""Puts several files in a folder: all of them, or none."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from netkiln.base.errors import FileError
from netkiln.base.files import drafting


def write_files(folder: Path, files: Mapping[str, Sequence[bytes | memoryview]], program: str) -> None:
    """Each file is given in pieces. The folder is made if need be, and its other files stay as they are."""
    try:
        is_new = not folder.exists()
        with drafting(folder.parent if is_new else folder, "netkiln") as drafts:
            drafts.mkdir(parents=True)
            for name, pieces in files.items():
                descriptor = os.open(drafts / name, os.O_WRONLY | os.O_CREAT, 0o777 if name == program else 0o666)
                with open(descriptor, "wb") as file:
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(descriptor)
            if is_new:
                drafts.rename(folder)
            else:
                for name in files:
                    (drafts / name).replace(folder / name)
    except OSError as error:
        raise FileError(f"cannot write to the folder '{folder}': {error.strerror or error}") from None
