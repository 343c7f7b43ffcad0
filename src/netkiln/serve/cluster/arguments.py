"""The application's arguments. They are text from Ray's command line, and any YAML value from its configuration."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from netkiln.base.errors import InputError, UnsupportedError
from netkiln.base.limits import MAX_THREADS
from netkiln.serve.cluster.core import NO_CONTROL
from netkiln.serve.options import Options
from netkiln.serve.repository import check_local
from netkiln.serve.settings import MAX_BODY_BYTES, Settings
from netkiln.serve.token_file import read_token

_NAMES = [
    "model_repository",
    "load_model",
    "model_control_mode",
    "repository_poll_secs",
    "replicas",
    "threads",
    "max_request_bytes",
    "token_file",
    "weights",
    "kv_cache_bytes",
    "max_generations",
]


@dataclass(frozen=True)
class Arguments:
    options: Options
    settings: Settings = field(repr=False)  # it holds the token
    replicas: int | str
    threads: int
    folder: Path  # where the application was built


def read_arguments(given: Mapping[str, Any]) -> Arguments:
    if unknown := [name for name in given if name not in _NAMES]:
        raise InputError(f"there is no argument '{unknown[0]}'; there are {', '.join(_NAMES)}")
    given = {name: value for name, value in given.items() if value not in (None, "") or name == "token_file"}
    token_file = Path(str(given["token_file"])).expanduser() if "token_file" in given else None
    max_body_bytes = _count(given, "max_request_bytes", MAX_BODY_BYTES, 2**40)
    return Arguments(
        _options(given),
        Settings(None, None, None, read_token(token_file), max_body_bytes),
        replicas="auto" if given.get("replicas") == "auto" else _count(given, "replicas", 1, 10**6),
        threads=_count(given, "threads", 1, MAX_THREADS),
        folder=Path.cwd(),
    )


def _options(given: Mapping[str, Any]) -> Options:
    repositories = [Path(each) for each in _texts(given, "model_repository")]
    if not repositories:
        raise InputError("give model_repository=DIR, a folder that every node can read")
    for each in repositories:
        check_local(each)
    control, load = str(given.get("model_control_mode", "none")).lower(), _texts(given, "load_model")
    if control == "explicit":
        raise UnsupportedError(NO_CONTROL)
    if control not in ("none", "poll"):
        raise InputError(f"model_control_mode is none or poll, not '{control}'")
    if load and control == "poll":
        raise InputError("poll mode loads the whole repository, so it does not take load_model")
    return Options(
        repositories,
        control="explicit" if load else control,
        load=[name for each in load for name in each.split(",")],
        poll_seconds=_count(given, "repository_poll_secs", 15, 86400),
        weights=str(given["weights"]) if "weights" in given else None,
        kv_cache_bytes=_count(given, "kv_cache_bytes", 0, 2**50) if "kv_cache_bytes" in given else None,
        max_generations=_count(given, "max_generations", Options.max_generations, 10**6),
    )


def _texts(given: Mapping[str, Any], name: str) -> list[str]:
    value = given.get(name, [])
    return [str(each) for each in (value if isinstance(value, list | tuple) else [value])]


def _count(given: Mapping[str, Any], name: str, default: int, most: int) -> int:
    text = str(given.get(name, default))
    if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= most):
        raise InputError(f"{name} is a whole number from 1 to {most}, not '{text}'")
    return int(text)
