"""A model's log, which goes to the server's standard error."""

import sys
from enum import IntEnum

from netkiln.serve.python import caller
from netkiln.serve.python.api.arguments import as_str


class Logger:
    class LogLevel(IntEnum):
        INFO, WARNING, ERROR, VERBOSE = range(4)

    INFO, WARNING, ERROR, VERBOSE = LogLevel.INFO, LogLevel.WARNING, LogLevel.ERROR, LogLevel.VERBOSE

    @staticmethod
    def log(message: str | bytes, level: LogLevel = LogLevel.INFO) -> None:
        if level is not Logger.VERBOSE or (caller.current and caller.current.is_verbose):
            model = f"[{caller.current.model}] " if caller.current else ""
            sys.stderr.write(f"{model}{level.name.lower()}: {as_str(message)}\n")

    @staticmethod
    def log_info(message: str | bytes) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str | bytes) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str | bytes) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str | bytes) -> None:
        Logger.log(message, Logger.VERBOSE)
