"""Targets by name: `host`, a short name or an LLVM triple, then perhaps `-mcpu=NAME` and `-mattr=+A,-B`."""

import platform
import re
import subprocess
import sys
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from netkiln.base import cpu, implied, system
from netkiln.base.errors import InputError, UnsupportedError
from netkiln.base.features import DETECTABLE, host_features, needed, worth_using
from netkiln.lang.target import NAMED, Target

# Every CPU that has these has the whole level, so `-mattr=+avx2,+fma` need not list the rest.
_X86_SIGNS = {"x86-64-v4": {"avx512bw"}, "x86-64-v3": {"avx2", "fma"}, "x86-64-v2": {"sse4.2"}, "x86-64": set()}
_VECTOR_FEATURES = {
    "aarch64": "neon",
    "arm": "neon",
    "powerpc": "altivec",
    "riscv64": "zve32f",
    "s390x": "vector-enhancements-1",
    "x86_64": "sse2",
}
_BFLOAT16_FEATURES = ("avx512bf16", "bf16")
_ARM_VERSION = re.compile(r"v\d(\.\d)?a")


@cache
def host() -> Target:
    """The best named target that this CPU runs, with its own cache size and dot-product instructions."""
    triple = llvm.get_process_triple()
    named = _base_target(cpu.architecture_of(triple))
    if named is None:
        raise UnsupportedError(f"netkiln cannot run models on {platform.system()} on {platform.machine()}")
    named = NAMED[cpu.x86_level(host_features())] if named.architecture == "x86_64" else named
    return replace(_extended(named, host_features()), triple=triple, l2_bytes=system.l2_cache_bytes() or named.l2_bytes)


def with_bfloat16(target: Target) -> Target:
    return replace(target, features=_unique(*target.features, *target.bfloat16_features))


def _extended(named: Target, present: Collection[str]) -> Target:
    """With what is worth using of a CPU's features."""
    extras = worth_using(named.name, present)
    return replace(
        named,
        features=(*named.features, *(name for name in extras if name not in _BFLOAT16_FEATURES)),
        bfloat16_features=tuple(name for name in extras if name in _BFLOAT16_FEATURES),
    )


def _unique(*features: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(features))


def resolve(target: str | Target) -> Target:
    if not isinstance(target, str | Target):
        raise InputError(f"a target is a name such as 'aarch64', not {target!r}")
    return target if isinstance(target, Target) else _parse(target.strip())


def _base_target(architecture: str) -> Target | None:
    return next((each for each in NAMED.values() if each.architecture == architecture), None)


@cache
def _parse(text: str) -> Target:
    """Also takes TVM's spelling, as in `llvm -mtriple=aarch64-linux-gnu -mattr=+neon`."""
    options = {"name": "host", "mcpu": "", "mattr": ""}
    for position, word in enumerate(text.split() or [""]):
        if found := re.fullmatch(r"--?(mtriple|target|mcpu|mattr)=([\w.,+-]+)", word):
            options[found[1] if found[1] in options else "name"] = found[2]
        elif position:
            raise InputError(f"the target '{text}' has '{word}'; only -mcpu=NAME and -mattr=+A,-B may follow its name")
        elif word != "llvm":
            options["name"] = word
    base = _by_name(options["name"])
    if not options["mcpu"] and not options["mattr"]:
        return base
    changes = [each.removeprefix("+") for each in options["mattr"].split(",") if each]
    if options["mcpu"] == "native" and base.architecture == host().architecture:
        base, options["mcpu"] = replace(host(), triple=base.triple), ""
    return replace(_refine(base, options["mcpu"], changes), name=text)


def _by_name(name: str) -> Target:
    if name == "host":
        return host()
    if (short := name.lower().replace("_", "-")) in NAMED:
        return NAMED[short]
    base, (_, *rest) = _base_target(cpu.architecture_of(name.lower())), name.split("-")
    if base is None or (rest and "linux" not in rest):
        raise InputError(
            f"there is no target '{name}'. The targets are host, {', '.join(NAMED)}, and their triples for Linux."
        )
    if base.architecture == "arm" and rest and not name.endswith("hf"):
        raise UnsupportedError(f"the target '{name}' has no hardware floating point; 'armv7' has")
    return base


def _refine(base: Target, cpu_name: str, changes: list[str]) -> Target:
    """`base` for a named CPU, with features added, or removed where they start with a minus.

    On x86 and ARM the code is for a named target and a list of features, so that loading knows all that it needs.
    """
    architecture = base.architecture
    # A named CPU brings its own features, but not those that the ABI needs.
    kept = () if cpu_name and architecture in DETECTABLE else with_bfloat16(base).features
    asked = replace(base, cpu=cpu_name or base.cpu, features=(*kept, *changes))
    present = _features_of(asked, is_trusted=not cpu_name and set(changes) <= DETECTABLE.get(architecture, {}).keys())
    has_vectors = _VECTOR_FEATURES[architecture] in present
    if architecture == "x86_64":
        named = NAMED[next(name for name, signs in _X86_SIGNS.items() if signs <= present)]
    elif architecture in DETECTABLE and has_vectors:
        named = _base_target(architecture) or base
    else:
        return replace(asked, vector_bits=128 if has_vectors else 0, bfloat16_features=())
    target = _extended(named, present)
    # No CPU reports a version such as v8.2a, so what is worth using of it takes its place.
    features = _unique(*target.features, *(name for name in changes if not _ARM_VERSION.fullmatch(name)))
    removals = [name for name in features if name.startswith("-") and name[1:] not in present]
    additions = needed([name for name in features if not name.startswith("-")] + removals)
    target = replace(target, triple=base.triple, features=(*additions, *removals))
    if architecture == "aarch64" and set(additions) - DETECTABLE[architecture].keys():
        # Loading can check only what a CPU reports, such as the SVE that f32mm brings with it.
        brought = sorted(_features_of(target, is_trusted=False))
        return replace(target, features=_unique(*additions, *brought, *removals))
    return target


def _features_of(target: Target, *, is_trusted: bool) -> set[str]:
    """LLVM ends the process over some names, so another process asks it about those that are not trusted."""
    asked = _unique(*DETECTABLE.get(target.architecture, ()), _VECTOR_FEATURES[target.architecture])
    question = (target.triple, target.cpu, target.feature_text, target.abi)
    if is_trusted:
        return set(implied.implied_features(*question, asked))
    command = [sys.executable, "-P", implied.__file__, *question, *asked]
    probe = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if probe.returncode or "recognized" in probe.stderr:
        reason = probe.stderr.strip().partition("\n")[0].partition(" (ignoring")[0]
        raise InputError(f"LLVM refuses this CPU or its features for {target.name}: {reason}")
    return set(probe.stdout.split())
