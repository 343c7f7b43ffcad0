"""The files that a command writes."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import FileError, InputError
from netkiln.base.files import writing


def check_outputs(model: Path, *outputs: Path | None) -> None:
    """Called before the long work begins."""
    for output in filter(None, outputs):
        if os.path.isdir(output):
            raise FileError(f"cannot write '{output}': it is a folder")
        if not os.path.isdir(output.parent):
            raise FileError(f"cannot write '{output}': there is no folder '{output.parent}'")
        if os.path.exists(output) and os.path.exists(model) and output.samefile(model):
            raise InputError(f"the output '{output}' would replace the model itself")


def write_outputs(outputs: Mapping[str, Array], path: Path) -> None:
    if path.suffix == ".npy" and len(outputs) != 1:
        raise InputError(f"an .npy file holds one array, but the model has {len(outputs)} outputs. Name an .npz file.")
    with writing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(outputs.values())))
            return
        # np.savez takes names as keywords, so it cannot save an output called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
