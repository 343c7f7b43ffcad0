"""Checks of the files that a command will write, before its long work begins."""

import os
from pathlib import Path

from netkiln.base.errors import FileError, InputError


def check_outputs(model: Path, *outputs: Path | None) -> None:
    for output in filter(None, outputs):
        if os.path.isdir(output):
            raise FileError(f"cannot write '{output}': it is a folder")
        if not os.path.isdir(output.parent):
            raise FileError(f"cannot write '{output}': there is no folder '{output.parent}'")
        if os.path.exists(output) and os.path.exists(model) and output.samefile(model):
            raise InputError(f"the output '{output}' would replace the model itself")
