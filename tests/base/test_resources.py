import os

import pytest

from netkiln.base import system

MIB = 1 << 20
NO_LIMIT = 9223372036854771712


def mount(root, point, kind, options):
    return f"37 36 0:33 {root} {point} rw,relatime shared:9 - {kind} {kind} rw,{options}\n"


def version_1(folder, cores, memory):
    return {
        f"/cg/cpu,cpuacct{folder}/cpu.cfs_quota_us": int(cores * 100_000) if cores else -1,
        f"/cg/cpu,cpuacct{folder}/cpu.cfs_period_us": 100_000,
        f"/cg/my memory{folder}/memory.limit_in_bytes": memory or NO_LIMIT,
    }


def mounts_1(root):
    return (
        mount(root, "/cg/cpuset", "cgroup", "cpuset")
        + mount(root, "/cg/cpu,cpuacct", "cgroup", "cpu,cpuacct")
        + mount(root, r"/cg/my\040memory", "cgroup", "memory")
        + mount("/", "/cg/unified", "cgroup2", "nsdelegate")
    )


def version_2(folder, cores, memory):
    return {
        f"/sys/fs/cgroup{folder}/cpu.max": f"{int(cores * 100_000) if cores else 'max'} 100000",
        f"/sys/fs/cgroup{folder}/memory.max": memory or "max",
    }


IN_1 = "5:cpuset:/\n4:memory:/pod/job:1\n3:cpu,cpuacct:/pod/job:1\n0::/"
MOUNT_2 = mount("/", "/sys/fs/cgroup", "cgroup2", "nsdelegate")
LAYOUTS = {
    "v1, own": (IN_1, mounts_1("/"), version_1("/pod", 6, 90 * MIB) | version_1("/pod/job:1", 2.5, 64 * MIB)),
    "v1, above": (IN_1, mounts_1("/"), version_1("/pod", 3, 64 * MIB) | version_1("/pod/job:1", None, None)),
    "v1, container": (IN_1, mounts_1("/pod/job:1"), version_1("", 3, 64 * MIB)),
    "v1, in a container": (IN_1, mounts_1("/pod"), version_1("", None, None) | version_1("/job:1", 3, 64 * MIB)),
    "v2, above": ("0::/pod/job", MOUNT_2, version_2("/pod", 3, 64 * MIB) | version_2("/pod/job", None, None)),
    "v2, no mountinfo": ("0::/pod/job", "", version_2("/pod", 3, None) | version_2("/pod/job", 5, 64 * MIB)),
    "v2, in a container": ("0::/pod/job", MOUNT_2.replace(" / ", " /pod "), version_2("/job", 3, 64 * MIB)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_cgroup_limit_holds(layout, monkeypatch):
    membership, mounts, settings = LAYOUTS[layout]
    files = {"/proc/self/cgroup": membership, "/proc/self/mountinfo": mounts, **settings}
    monkeypatch.setattr(system, "_read", lambda path: str(files.get(str(path), "")))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))
    assert system.default_threads() == 3
    assert system.memory_bytes.__wrapped__() == 64 * MIB
