"""Refuses a system that netkiln cannot run on, before any module meets something that the system lacks."""

import os
import sys

from netkiln.base.errors import UnsupportedError

_REFUSAL = "netkiln cannot run models on Windows, or on another system without fork. Use Linux, for instance in WSL."


class UnsupportedSystemError(UnsupportedError, ImportError):
    """An `ImportError` too, for programs that can do without netkiln."""


def check_system() -> None:
    if hasattr(os, "register_at_fork"):
        return
    # The command imports the package before it can catch anything.
    program = os.path.splitext(os.path.basename(sys.argv[0]))[0]
    if program == "netkiln" or (program == "-m" and "netkiln" in sys.orig_argv):
        sys.exit(f"error: {_REFUSAL}")
    raise UnsupportedSystemError(_REFUSAL)
