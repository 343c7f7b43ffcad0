"""The limit on a listener's connections. A few more may stay for a moment, so that health probes are still answered."""

from collections.abc import Callable, Hashable

MAX_CONNECTIONS = 10_000
MAX_SURPLUS = 16


class Admission:
    def __init__(self) -> None:
        self.limit = MAX_CONNECTIONS
        self._admitted: set[Hashable] = set()
        self._surplus: dict[Hashable, Callable[[], object]] = {}  # oldest first, each with what ends it

    def admit(self, connection: Hashable, end: Callable[[], object]) -> bool:
        """If there is no room, it takes the place of the connection that has been surplus for longest."""
        if connection in self._admitted or len(self._admitted) < self.limit:
            self._surplus.pop(connection, None)
            self._admitted.add(connection)
            return True
        self._surplus[connection] = end
        if len(self._surplus) > MAX_SURPLUS:
            self._surplus.pop(next(iter(self._surplus)))()
        return False

    def forget(self, connection: Hashable) -> None:
        self._surplus.pop(connection, None)
        self._admitted.discard(connection)
