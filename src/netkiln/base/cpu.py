"""Facts about this machine, and about the levels of x86-64."""

import math
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path

from netkiln.base.limits import MAX_THREADS

_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
X86_LEVELS = {"x86-64": (), "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}


_ARCHITECTURES = {
    **dict.fromkeys(("amd64", "x64"), "x86_64"),
    **dict.fromkeys(("armv7", "armv7a", "armv7l", "armv8l", "armhf", "thumbv7"), "arm"),
    **dict.fromkeys(("ppc", "ppc32"), "powerpc"),
    "arm64": "aarch64",
    "riscv64gc": "riscv64",
    "systemz": "s390x",
}


def architecture_of(name: str) -> str:
    """One name for each architecture, from a triple or from what `uname -m` prints."""
    first = name.split("-")[0]
    return _ARCHITECTURES.get(first, first)


def x86_level(features: Collection[str]) -> str:
    """The highest level whose code runs on a CPU with `features`."""
    return [name for name, needed in X86_LEVELS.items() if all(each in features for each in needed)][-1]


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


def l2_cache_bytes() -> int | None:
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(folder / "size")
        if _read(folder / "level") == "2" and size.removesuffix("K").isdigit():
            return int(size.removesuffix("K")) * 1024
    return None


def cpuinfo() -> str:
    return _read("/proc/cpuinfo")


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
