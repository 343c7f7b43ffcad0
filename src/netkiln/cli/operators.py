"""The option `--operators`."""

import sys
from pathlib import Path
from types import ModuleType

from netkiln.base.files import reading


def load_operators(path: Path) -> None:
    """The file may import its neighbours. An error in it is the user's own, and keeps its traceback."""
    with reading(path) as file:
        source = file.read()
    sys.path.append(str(path.resolve().parent))
    module = sys.modules[f"netkiln_operators_{path.stem}"] = ModuleType(f"netkiln_operators_{path.stem}")
    module.__file__ = str(path.absolute())
    exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
