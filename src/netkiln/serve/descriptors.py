"""Shares the process's file descriptors among its listeners, so that no crowd of clients can take them all."""

import logging
import os
import resource
from collections.abc import Collection
from contextlib import suppress

from netkiln.serve.http.admission import MAX_CONNECTIONS, MAX_SURPLUS

_WANTED_FILES = 2**16
_KEPT_SHARE = 1 / 8  # for models' files and processes
_WEIGHTS = {"HTTP": 11, "gRPC": 4, "metrics": 1}


def raise_file_limit() -> None:
    """The usual soft limit of 1,024 is for programs that call `select`, which the server does not."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def connection_limits(listeners: Collection[str]) -> dict[str, int]:
    """For each of "HTTP", "gRPC" and "metrics" that listens."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    files = _WANTED_FILES if files == resource.RLIM_INFINITY else files
    spare = int(files * (1 - _KEPT_SHARE)) - len(os.listdir("/dev/fd")) - MAX_SURPLUS * len(listeners)
    total = sum(_WEIGHTS[name] for name in listeners)
    limits = {name: max(1, min(spare * _WEIGHTS[name] // total, MAX_CONNECTIONS)) for name in listeners}
    if "gRPC" in limits:  # its own limit is on calls, so it has whatever is left
        limits["gRPC"] += max(0, spare - sum(limits.values()))
    if limits.get("HTTP", MAX_CONNECTIONS) < MAX_CONNECTIONS:
        shares = ", ".join(f"{count} for {name}" for name, count in limits.items())
        advice = "the limit of %d open files (ulimit -Hn) leaves room for only these connections: %s"
        logging.getLogger("netkiln.serve").warning(advice, files, shares)
    return limits
