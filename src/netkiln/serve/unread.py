"""The limit on replies that have been made, and that their clients have yet to read."""

from collections.abc import Callable

from netkiln.serve.messages import ServeError, Status

SMALL_BYTES = 2**16  # a client may always have this much, so that those who do not read cannot silence the server


class UnreadReplies:
    def __init__(self, limit: int, on_full: Callable[[], None] = lambda: None) -> None:
        self.held, self._limit, self._on_full = 0, limit, on_full

    def hold(self, nbytes: int, backlog: int = 0) -> int:
        """Returns the amount to release later, or raises `ServeError`. `backlog` is what its client already has."""
        if nbytes + backlog <= SMALL_BYTES:
            return 0
        amount = min(nbytes, self._limit // 2)  # a huge reply may go out, and leaves room for others
        if self.held + amount > self._limit:
            self._on_full()
            problem = f"clients have left the server's limit of {self._limit} bytes of replies unread; try again later"
            raise ServeError(problem, Status.UNAVAILABLE)
        self.held += amount
        return amount

    def release(self, amount: int) -> None:
        self.held -= amount
