"""Clients' regions of system shared memory.

A region is opened, checked and copied at each use. If it were mapped, a client that shrank it would end the server.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from netkiln.serve.memory import require_memory
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.protocol.tensors import brief

MAX_REGIONS = 2**16
_FOLDER = "/dev/shm"  # where Linux keeps what `shm_open` makes
_OFF = "shared memory is off; start the server with --allow-client-shm=true, or send the tensors in the request"
_LONGEST_NAME = 1024


class Place(NamedTuple):
    """Of one tensor."""

    region: str
    offset: int
    nbytes: int


@dataclass(eq=False)
class Region:
    name: str
    key: str
    offset: int
    nbytes: int
    inode: int | None = None  # another object of the same key is not this region
    is_registered: bool = True

    def read(self, place: Place) -> bytes:
        require_memory(2 * place.nbytes)
        with self.opened() as descriptor, open(descriptor, "rb", closefd=False) as file:
            file.seek(self.offset + place.offset)
            if len(data := file.read(place.nbytes)) < place.nbytes:
                raise self._fault("has shrunk")
        return data

    def write(self, place: Place, data: bytes) -> None:
        if len(data) > place.nbytes:
            raise ServeError(f"it takes {len(data)} bytes, but its shared_memory_byte_size is {place.nbytes}")
        with self.opened() as descriptor, open(descriptor, "wb", closefd=False) as file:
            file.seek(self.offset + place.offset)
            file.write(data)

    @contextmanager
    def opened(self) -> Iterator[int]:
        if not self.is_registered:
            raise self._fault("has been unregistered")
        descriptor = None
        try:
            descriptor = os.open(f"{_FOLDER}/{self.key.lstrip('/')}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or self.inode not in (None, status.st_ino):
                raise self._fault("is not the one that was registered")
            if status.st_size < self.offset + self.nbytes:
                raise self._fault(f"has {status.st_size} bytes, but needs {self.offset + self.nbytes}")
            self.inode = status.st_ino
            yield descriptor
        except OSError as error:
            raise self._fault(f"cannot be used: {error.strerror}") from None
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _fault(self, problem: str) -> ServeError:
        return ServeError(f"the shared memory {brief(self.key)} of region {brief(self.name)} {problem}")


class Regions:
    def __init__(self, is_allowed: bool) -> None:
        self.is_allowed = is_allowed
        self._regions: dict[str, Region] = {}

    def register(self, name: str, key: str, offset: int, nbytes: int) -> None:
        self.check_allowed()
        if name in self._regions:
            raise ServeError(f"shared memory region {brief(name)} is registered already")
        if not 0 < len(name) <= _LONGEST_NAME:
            raise ServeError(f"a region's name has from 1 to {_LONGEST_NAME} characters")
        if "/" in key.lstrip("/") or "\0" in key:
            raise ServeError(f"a shared memory's key is a name such as '/input', not {brief(key)}")
        if len(self._regions) >= MAX_REGIONS:
            raise ServeError(f"the server has its limit of {MAX_REGIONS} regions", Status.UNAVAILABLE)
        region = Region(name, key, offset, nbytes)
        with region.opened():
            self._regions[name] = region

    def unregister(self, name: str = "") -> None:
        """Without a name, all."""
        for each in [name] if name else list(self._regions):
            if region := self._regions.pop(each, None):
                region.is_registered = False

    def status(self, name: str = "") -> list[dict[str, Any]]:
        regions = [self._find(name)] if name and self.is_allowed else map(self._find, sorted(self._regions))
        return [
            {"name": each.name, "key": each.key, "offset": each.offset, "byte_size": each.nbytes} for each in regions
        ]

    def holding(self, place: Place) -> Region:
        self.check_allowed()
        region = self._find(place.region)
        if place.offset + place.nbytes > region.nbytes:
            ends = f"ends at byte {place.offset + place.nbytes} of shared memory region {brief(region.name)}"
            raise ServeError(f"it {ends}, which has {region.nbytes}")
        return region

    def _find(self, name: str) -> Region:
        if name not in self._regions:
            raise ServeError(f"Unable to find shared memory region: {brief(name)}", Status.NOT_FOUND)
        return self._regions[name]

    def check_allowed(self) -> None:
        if not self.is_allowed:
            raise ServeError(_OFF, Status.UNSUPPORTED)
