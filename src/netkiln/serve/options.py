"""What the server loads, and how it runs and stops its models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    repositories: Sequence[Path] = ()
    file: Path | None = None  # or a checkpoint's folder
    name: str | None = None  # of that model, if not its file's
    weights: str | None = None  # to quantize that model's to
    control: str = "none"  # or "explicit" or "poll"
    load: Sequence[str] = ()
    poll_seconds: float = 15
    threads: int | None = None
    strict_readiness: bool = True
    exit_timeout_seconds: float = 30
