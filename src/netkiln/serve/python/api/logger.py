"""A model's log, which goes to the server's standard error."""

import sys
from enum import IntEnum
from functools import partial

from netkiln.serve.python import caller
from netkiln.serve.python.api.arguments import as_str
from netkiln.serve.python.flags import LOG_LEVELS


class Logger:
    class LogLevel(IntEnum):
        INFO, WARNING, ERROR, VERBOSE = range(4)

    INFO, WARNING, ERROR, VERBOSE = LogLevel.INFO, LogLevel.WARNING, LogLevel.ERROR, LogLevel.VERBOSE

    @staticmethod
    def log(message: str | bytes, level: LogLevel = LogLevel.INFO) -> None:
        if caller.current.flags.numbers[LOG_LEVELS] >> level & 1 if caller.current else level is not Logger.VERBOSE:
            model = f"[{caller.current.model}] " if caller.current else ""
            sys.stderr.write(f"{model}{level.name.lower()}: {as_str(message)}\n")

    log_info = staticmethod(partial(log, level=INFO))
    log_warn = staticmethod(partial(log, level=WARNING))
    log_error = staticmethod(partial(log, level=ERROR))
    log_verbose = staticmethod(partial(log, level=VERBOSE))
