"""The error for an extra that is not installed."""

import shlex
import sys
from importlib.util import find_spec

from netkiln.base.errors import UnsupportedError


def missing_extra(extra: str, needed_by: str) -> UnsupportedError:
    return UnsupportedError(f"{needed_by} needs the '{extra}' extra. Install it with: {_install_command(extra)}")


def _install_command(extra: str) -> str:
    """netkiln is on no index, so only this interpreter's own pip, which sees it installed, can resolve its name."""
    from importlib import metadata

    python = shlex.quote(sys.executable)
    pip = f"{python} -m pip" if find_spec("pip") else f"{python} -m ensurepip && {python} -m pip"
    if any(metadata.distributions(name="netkiln")):
        return f"{pip} install 'netkiln[{extra}]'"
    return f"{pip} install '.[{extra}]'  # in netkiln's source folder"
