"""A CPU's features, under LLVM's names: how Linux reports them, which of them code is given, and this machine's."""

import ctypes
import re
from collections.abc import Collection, Sequence
from functools import cache

import llvmlite.binding as llvm

from netkiln.base import cpu, system
from netkiln.base.implied import implied_features

_X86_RESPELLED = {
    "avx512bf16": "avx512_bf16",
    "avx512bitalg": "avx512_bitalg",
    "avx512fp16": "avx512_fp16",
    "avx512vbmi2": "avx512_vbmi2",
    "avx512vnni": "avx512_vnni",
    "avx512vpopcntdq": "avx512_vpopcntdq",
    "avxvnni": "avx_vnni",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "sahf": "lahf_lm",
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
}
_X86_OTHERS = ("avx512ifma", "avx512vbmi", "fma4", "gfni", "sse4a", "tbm", "xop")
# Those that LLVM may use unasked. Each has its flag in /proc/cpuinfo, and its bit in AT_HWCAP or, from 64, AT_HWCAP2.
_AARCH64 = {
    "neon": ("asimd", 1),
    "dotprod": ("asimddp", 20),
    "fullfp16": ("asimdhp", 10),
    "i8mm": ("i8mm", 64 + 13),
    "bf16": ("bf16", 64 + 14),
    "lse": ("atomics", 8),
    "rdm": ("asimdrdm", 12),
    "complxnum": ("fcma", 14),
    "rcpc": ("lrcpc", 15),
    "sha3": ("sha3", 17),
    "sve": ("sve", 22),
    "fp16fml": ("asimdfhm", 23),
    "rcpc-immo": ("ilrcpc", 26),
    "sve2": ("sve2", 64 + 1),
    "fptoint": ("frint", 64 + 8),
    "sme": ("sme", 64 + 23),
    "cssc": ("cssc", 64 + 34),
    "mops": ("mops", 64 + 43),
}
_AT_HWCAP, _AT_HWCAP2 = 16, 26

# For each architecture, the features that can be detected, and their flags in /proc/cpuinfo.
DETECTABLE = {
    "x86_64": {name: name for name in (*cpu.X86_LEVELS["x86-64-v4"], *_X86_OTHERS)} | _X86_RESPELLED,
    "aarch64": {name: flag for name, (flag, _) in _AARCH64.items()},
    "arm": {"vfp3": "vfpv3", "vfp4": "vfpv4", "neon": "neon", "dotprod": "asimddp"},
}

# What code for a named target is given where the CPU has it. SVE is not, as the kernels' vectors have a fixed width.
_WORTH_USING = {
    "x86-64-v3": ("avxvnni",),
    "x86-64-v4": ("avx512vnni", "avx512bf16"),
    "aarch64": ("dotprod", "fullfp16", "i8mm", "bf16"),
    "armv7": ("vfp4", "dotprod"),
}


def worth_using(target_name: str, present: Collection[str]) -> list[str]:
    return [name for name in _WORTH_USING.get(target_name, ()) if name in present]


def needed(features: Sequence[str]) -> list[str]:
    """Of a target's features, those that no minus takes back."""
    return [name for name in features if not name.startswith("-") and f"-{name}" not in features]


def in_cpuinfo(architecture: str, cpuinfo: str) -> frozenset[str] | None:
    """What every core has, since a thread may land on any. None if the text does not say."""
    heading = "flags" if architecture == "x86_64" else "Features"
    cores = [set(line.split()) for line in re.findall(rf"^{heading}\s*:(.*)", cpuinfo, re.MULTILINE)]
    flags = DETECTABLE.get(architecture, {})
    return frozenset(name for name in flags if all(flags[name] in core for core in cores)) if cores else None


@cache
def host_features() -> frozenset[str]:
    triple = llvm.get_process_triple()
    if cpu.architecture_of(triple) != "aarch64":
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    # On ARM, LLVM's own detection leaves out the dot products.
    if system.IS_MACOS:
        return frozenset(implied_features(triple, llvm.get_host_cpu_name(), "", "", list(_AARCH64)))
    return in_cpuinfo("aarch64", system.cpuinfo()) or _in_auxiliary_vector()


def _in_auxiliary_vector() -> frozenset[str]:
    """For where /proc is not mounted or, as under qemu, describes another CPU."""
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    bits = getauxval(_AT_HWCAP) | getauxval(_AT_HWCAP2) << 64
    return frozenset(name for name, (_, bit) in _AARCH64.items() if bits >> bit & 1)
