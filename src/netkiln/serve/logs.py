"""The server's log, and Triton's logging extension, by which a client changes what goes into it."""

import logging
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from netkiln.base.errors import FileError
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.protocol.tensors import brief

_DEFAULTS = {
    "log_file": "",
    "log_info": True,
    "log_warning": True,
    "log_error": True,
    "log_verbose_level": 0,
    "log_format": "default",
}
_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG)  # in the order of Triton's `LogLevel`
_FORMATS = {
    "default": logging.Formatter("%(asctime)s %(levelname)s %(message)s"),
    "ISO8601": logging.Formatter("%(asctime)s %(levelname).1s %(process)d %(message)s", "%Y-%m-%dT%H:%M:%SZ"),
}
_FORMATS["ISO8601"].converter = time.gmtime
_WANTED = {bool: "true or false", int: "a whole number from 0 up", str: "default or ISO8601"}


class LogSettings:
    def __init__(self) -> None:
        self.values: dict[str, Any] = dict(_DEFAULTS)
        self.watchers: list[Callable[[], None]] = []  # called after each change
        self._handler: logging.Handler | None = None

    def start(self, path: Path | None) -> None:
        """Makes this the log of the whole process."""
        try:
            self._handler = logging.FileHandler(path, encoding="utf-8") if path else logging.StreamHandler(sys.stderr)
        except OSError as error:
            raise FileError(f"cannot write the log to {path}: {error.strerror}") from None
        self.values["log_file"] = str(path or "")
        self._handler.addFilter(self._shows)
        logging.basicConfig(handlers=[self._handler])
        self.update({})

    def update(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """All of them or none. Gives the settings as they then are."""
        for name, value in changes.items():
            _check(name, value)
        self.values |= changes
        if self._handler:
            self._handler.setFormatter(_FORMATS[self.values["log_format"]])
            is_verbose = self.values["log_verbose_level"] > 0
            logging.getLogger("netkiln.serve").setLevel(logging.DEBUG if is_verbose else logging.INFO)
        for notify in self.watchers:
            notify()
        return self.values

    @property
    def shown(self) -> int:
        """A bit for each of Triton's `LogLevel`."""
        names = ("log_info", "log_warning", "log_error", "log_verbose_level")
        return sum(bool(self.values[name]) << bit for bit, name in enumerate(names))

    def _shows(self, record: logging.LogRecord) -> bool:
        return record.levelno not in _LEVELS or bool(self.shown >> _LEVELS.index(record.levelno) & 1)


def _check(name: str, value: Any) -> None:
    if name == "log_file":
        raise ServeError("log_file cannot be changed by a client; --log-file sets it", Status.UNSUPPORTED)
    if name not in _DEFAULTS:
        raise ServeError(f"there is no log setting {brief(name)}; there are {', '.join(_DEFAULTS)}")
    kind = type(_DEFAULTS[name])
    is_wrong = type(value) is not kind
    if is_wrong or (kind is int and not 0 <= value < 2**32) or (kind is str and value not in _FORMATS):
        raise ServeError(f"{name} must be {_WANTED[kind]}, not {brief(value)}")
