"""A session's KV cache: pages of positions, in the memory of whatever runs the model."""

from typing import Protocol

_LARGEST_SLAB = 64 * 2**20  # bytes that are taken before they are needed


class Memory(Protocol):
    """It is freed when it is dropped."""

    @property
    def address(self) -> int: ...


class Allocator(Protocol):
    def allocate(self, nbytes: int) -> Memory: ...

    def copy_memory(self, destination: int, source: int, nbytes: int) -> None: ...


class Pages:
    """One sequence's. They never move, so growing copies nothing."""

    def __init__(self, allocator: Allocator, page_bytes: int) -> None:
        self._allocator, self._page_bytes = allocator, page_bytes
        self._slabs: list[Memory] = []
        self.addresses: list[int] = []

    def reserve(self, count: int) -> None:
        if (missing := count - len(self.addresses)) > 0:
            pages = max(missing, min(len(self.addresses), _LARGEST_SLAB // self._page_bytes))
            slab = self._allocator.allocate(pages * self._page_bytes)
            self._slabs.append(slab)
            self.addresses += range(slab.address, slab.address + pages * self._page_bytes, self._page_bytes)

    def copy(self, count: int) -> "Pages":
        """Of the first `count`."""
        other = Pages(self._allocator, self._page_bytes)
        other.reserve(count)
        for destination, source in zip(other.addresses, self.addresses, strict=False):
            self._allocator.copy_memory(destination, source, self._page_bytes)
        return other
