"""What differs between operating systems. Linux has all of it, macOS does without some, and Windows is refused."""

import ctypes
import math
import mmap
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from netkiln.base.errors import UnsupportedError
from netkiln.base.limits import MAX_THREADS

if TYPE_CHECKING:
    import socket

IS_MACOS = sys.platform == "darwin"

_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}  # seconds, seconds, and probes
_MADV_PAGEOUT = 21
_REFUSAL = "netkiln cannot run models on Windows, or on another system without fork. Use Linux, for instance in WSL."


class UnsupportedSystemError(UnsupportedError, ImportError):
    """An `ImportError` too, for programs that can do without netkiln."""


def check_system() -> None:
    """Before any module meets something that the system lacks."""
    if hasattr(os, "register_at_fork"):
        return
    # The command imports the package before it can catch anything.
    program = os.path.splitext(os.path.basename(sys.argv[0]))[0]
    if program == "netkiln" or (program == "-m" and "netkiln" in sys.orig_argv):
        sys.exit(f"error: {_REFUSAL}")
    raise UnsupportedSystemError(_REFUSAL)


def system_of(triple: str) -> str:
    return "macOS" if "apple" in triple else "Linux"


def monotonic_clock(triple: str) -> int:
    """The value of `CLOCK_MONOTONIC` there."""
    return {"macOS": 6, "Linux": 1}[system_of(triple)]


def default_threads() -> int:
    """One for each physical core that this process may use, within its cgroup's quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in allowed}
    quotas = [text.split() for folder in _cgroups("cpu") if (text := _read(folder / "cpu.max"))]
    quotas += [[_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")] for folder in _cgroups("cpu")]
    shares = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit() and period.isdigit()]
    return max(1, min(len(cores), MAX_THREADS, *shares))


@cache
def memory_bytes() -> int:
    """The machine's memory, or its cgroup's limit if that is lower."""
    limits = [_read(folder / name) for folder in _cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def free_bytes() -> int:
    """What the machine has to spare, or what this process leaves of its cgroup's limit."""
    available = re.search(r"MemAvailable:\s*(\d+)", _read("/proc/meminfo"))
    if not available:
        return memory_bytes()
    resident = int(_read("/proc/self/statm").split()[1]) * mmap.PAGESIZE
    return min(int(available[1]) * 1024, memory_bytes() - resident)


def l2_cache_bytes() -> int | None:
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(folder / "size")
        if _read(folder / "level") == "2" and size.removesuffix("K").isdigit():
            return int(size.removesuffix("K")) * 1024
    return None


def cpuinfo() -> str:
    return _read("/proc/cpuinfo")


def prefer_huge_pages(pages: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)


def page_out(address: int, nbytes: int, *, may_be_changed: bool) -> None:
    """Lets Linux drop these pages of a mapped file from memory. They come back if they are read again."""
    if sys.platform == "linux":
        start = address - address % mmap.PAGESIZE
        advice = _MADV_PAGEOUT if may_be_changed else mmap.MADV_DONTNEED
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), advice)


def trim_heap() -> None:
    """Has glibc hand its free pages back."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def is_privately_mapped(address: int) -> bool:
    """Whether the memory is this process's own copy of a file, as after loading a checkpoint."""
    for line in _read("/proc/self/maps").splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end:
            return permissions.endswith("p") and inode != "0"
    return False


def nameless_file(label: str) -> int:
    """The descriptor of an empty file, for processes to share memory through."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label)
    import tempfile

    descriptor, path = tempfile.mkstemp(prefix=label)
    os.unlink(path)
    return descriptor


def keep_alive(connection: "socket.socket") -> None:
    """Notices an idle peer that has lost its power or its cable, and so never says that it is gone."""
    import socket

    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of each above it, since the limits of all of them hold."""
    memberships = [line.split(":", 2)[1:] for line in _read("/proc/self/cgroup").splitlines()]
    paths = {name: Path(path) for names, path in memberships for name in names.split(",")}
    hierarchy = controller if controller in paths else ""  # that of version 2 has no name
    own, folders = paths.get(hierarchy, Path("/")), list[Path]()
    for root, mount_point in _cgroup_mounts(hierarchy):
        # A container sees only its own part of the tree.
        inner = own.relative_to(root) if own.is_relative_to(root) and ".." not in own.parts else Path()
        folders += [mount_point / each for each in (inner, *inner.parents)]
    return folders


def _cgroup_mounts(hierarchy: str) -> list[tuple[Path, Path]]:
    """Which cgroup is mounted, and where."""
    mounts = []
    for fields in map(str.split, _read("/proc/self/mountinfo").splitlines()):
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if (kind == "cgroup" and hierarchy in options) or (kind == "cgroup2" and not hierarchy):
            root, mount_point = (re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), each) for each in fields[3:5])
            mounts.append((Path(root), Path(mount_point)))
    return mounts or [(Path("/"), Path("/sys/fs/cgroup", hierarchy))]


def _read(path: str | Path) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="surrogateescape").strip()
    return ""
