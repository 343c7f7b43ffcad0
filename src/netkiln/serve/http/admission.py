"""The limit on a listener's connections. A few more may stay for a moment, so that health probes are still answered."""

import asyncio

MAX_CONNECTIONS = 10_000
MAX_SURPLUS = 16


class Admission:
    def __init__(self) -> None:
        self.limit = MAX_CONNECTIONS
        self._admitted: set[asyncio.Transport] = set()
        self._surplus: dict[asyncio.Transport, None] = {}  # oldest first

    def admit(self, transport: asyncio.Transport) -> bool:
        """If there is no room, it takes the place of the connection that has been surplus for longest."""
        if len(self._admitted) < self.limit:
            self._surplus.pop(transport, None)
            self._admitted.add(transport)
            return True
        self._surplus[transport] = None
        if len(self._surplus) > MAX_SURPLUS:
            oldest = next(iter(self._surplus))
            del self._surplus[oldest]
            oldest.abort()
        return False

    def forget(self, transport: asyncio.Transport) -> None:
        self._admitted.discard(transport)
        self._surplus.pop(transport, None)
