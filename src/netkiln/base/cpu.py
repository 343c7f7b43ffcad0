"""The names of architectures, and the levels of x86-64."""

from collections.abc import Collection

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
