"""The command line."""

import sys

from netkiln.base.errors import Error
from netkiln.cli.interrupts import interruptible


def main() -> None:
    with interruptible():
        from netkiln.cli.app import app
        from netkiln.cli.dispatch import dispatch
        from netkiln.cli.display import printable

        try:
            dispatch(app, sys.argv[1:])
        except Error as error:
            sys.exit(f"error: {printable(str(error))}")
        except MemoryError:
            sys.exit("error: this machine is out of memory")
