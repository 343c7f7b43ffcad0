"""The option `--operators`."""

import sys
from pathlib import Path
from types import ModuleType

from netkiln.base.files import reading


def load_operators(paths: list[Path] | None) -> None:
    """A file may import its neighbours. An error in it is the user's own, and keeps its traceback."""
    for path in paths or ():
        with reading(path) as file:
            source = file.read()
        sys.path.append(str(path.resolve().parent))
        module = ModuleType(f"netkiln_operators_{path.stem}")
        module.__file__, sys.modules[module.__name__] = str(path.absolute()), module
        exec(compile(source, path.absolute(), "exec", dont_inherit=True), vars(module))
