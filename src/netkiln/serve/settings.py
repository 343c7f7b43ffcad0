"""Where and how the server listens."""

from dataclasses import dataclass
from pathlib import Path

MAX_BODY_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path
    client_authority: Path | None = None  # if given, clients must show a certificate that it signed


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    tls: Tls | None = None


@dataclass(frozen=True)
class Settings:
    """An endpoint that is None is switched off."""

    http: Endpoint | None
    grpc: Endpoint | None
    metrics: Endpoint | None
    token: str | None = None
    max_body_bytes: int = MAX_BODY_BYTES  # of one request, both before and after decompression
    grpc_compression: bool = False
    exit_on_error: bool = False

    @property
    def max_held_bytes(self) -> int:
        """What the requests in progress over HTTP may hold together, and so may each transport's unread replies."""
        return 4 * max(self.max_body_bytes, MAX_BODY_BYTES)
