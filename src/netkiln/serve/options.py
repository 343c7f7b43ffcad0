"""What the server loads, and how it runs and stops its models."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Options:
    repositories: Sequence[Path] = ()
    file: Path | None = None  # or a checkpoint's folder
    name: str | None = None  # of that model, if not its file's
    aliases: Mapping[str, str] = field(default_factory=dict)  # that name, by others that OpenAI's clients may use
    weights: str | None = None  # to quantize that model's to, and those of the repositories' checkpoints
    control: str = "none"  # or "explicit" or "poll"
    load: Sequence[str] = ()
    poll_seconds: float = 15
    threads: int | None = None
    strict_readiness: bool = True
    exit_timeout_seconds: float = 30
    kv_cache_bytes: int | None = None  # for each language model
    max_generations: int = 256  # running or waiting, for each language model
    response_cache_bytes: int = 0
    allows_shared_memory: bool = False
    http_forwarded: re.Pattern[str] | None = None  # the headers that become parameters
    grpc_forwarded: re.Pattern[str] | None = None
    trace_config: Sequence[str] = ()
