"""Targets by name: `host`, a short name or an LLVM triple, then perhaps `-mcpu=NAME` and `-mattr=+A,-B`."""

import platform
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from netkiln.base import cpu
from netkiln.base.errors import InputError, UnsupportedError
from netkiln.lang.target import Target


def _x86(name: str, vector_bits: int, registers: int, l2_kib: int) -> Target:
    features = cpu.X86_LEVELS[name]
    return Target(name, "x86_64-unknown-linux-gnu", name, features, vector_bits, registers, l2_bytes=l2_kib * 1024)


NAMED = {
    target.name: target
    for target in (
        _x86("x86-64", 128, 16, 256),
        _x86("x86-64-v2", 128, 16, 256),
        _x86("x86-64-v3", 256, 16, 512),
        _x86("x86-64-v4", 512, 32, 1024),
        Target("aarch64", "aarch64-unknown-linux-gnu", "generic", vector_bits=128),
        Target("armv7", "armv7-unknown-linux-gnueabihf", "generic", ("vfp3", "neon"), 128, 16, pointer_bits=32),
        Target("riscv64", "riscv64-unknown-linux-gnu", "generic-rv64", ("m", "a", "f", "d", "c"), abi="lp64d"),
        Target("powerpc", "powerpc-unknown-linux-gnu", "ppc", ("secure-plt",), pointer_bits=32, big_endian=True),
        Target("s390x", "s390x-unknown-linux-gnu", "z10", registers=16, big_endian=True),
    )
}

_INTEGER_DOTS = {"x86-64-v3": ("avxvnni",), "x86-64-v4": ("avx512vnni",), "aarch64": ("dotprod",)}

# LLVM cannot be asked what a CPU has, and it ends the process over some names. So another process compiles this.
_PROBE = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
triple, cpu, features, abi = sys.argv[1:]
machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, codemodel="small", abiname=abi)
print(machine.emit_assembly(llvm.parse_assembly('''
define void @probe(ptr %a, ptr %b, ptr %c) {
  %x = load <16 x float>, ptr %a
  %y = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %x, <16 x float> %x, <16 x float> %x)
  store <16 x float> %y, ptr %a
  %shorts = load <32 x i16>, ptr %b
  %squares = mul <32 x i16> %shorts, %shorts
  store <32 x i16> %squares, ptr %b
  %word = load i32, ptr %c
  %ones = call i32 @llvm.ctpop.i32(i32 %word)
  store i32 %ones, ptr %c
  ret void
}''')))
"""
_X86_SIGNS = {"x86-64-v4": r"vpmullw.*zmm", "x86-64-v3": r"(?s)vfmadd.*vpmullw[^\n]*ymm", "x86-64-v2": "popcnt"}
_VECTOR_SIGNS = {
    "aarch64": r"\.4s",
    "arm": r"\.f32\s+q",
    "powerpc": "vmaddfp|xvmadd",
    "riscv64": "vsetivli|vsetvli",
    "s390x": "vfmasb",
}


@cache
def host() -> Target:
    """The best named target that this CPU runs, with its own cache size and dot-product instructions."""
    triple = llvm.get_process_triple()
    named = _base_target(cpu.architecture_of(triple))
    if named is None or platform.system() == "Windows":
        raise UnsupportedError(f"netkiln cannot run models on {platform.system()} on {platform.machine()}")
    present = [name for name, has in llvm.get_host_cpu_features().items() if has]
    named = NAMED[cpu.x86_level(present)] if named.architecture == "x86_64" else named
    features = (*named.features, *(name for name in _INTEGER_DOTS.get(named.name, ()) if name in present))
    return replace(named, triple=triple, features=features, l2_bytes=cpu.l2_cache_bytes() or named.l2_bytes)


def with_bfloat16(target: Target) -> Target:
    """The host's instructions for it stay out of other code, which would then load on fewer CPUs."""
    if target == host() and target.name == "x86-64-v4" and llvm.get_host_cpu_features().get("avx512bf16"):
        return replace(target, features=(*target.features, "avx512bf16"))
    return target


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
        if found := re.fullmatch(r"--?(mtriple|target|mcpu|mattr)=(\S+)", word):
            options[found[1] if found[1] in options else "name"] = found[2]
        elif position:
            raise InputError(f"the target '{text}' has '{word}'; only -mcpu=NAME and -mattr=+A,-B may follow its name")
        elif word != "llvm":
            options["name"] = word
    base = _by_name(options["name"])
    if not options["mcpu"] and not options["mattr"]:
        return base
    changes = [each.removeprefix("+") for each in options["mattr"].split(",") if each]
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
    """`base` for a named CPU, with features added, or removed where they start with a minus."""
    is_x86 = base.architecture == "x86_64"
    # A named CPU brings its own features, but not those that the ABI needs.
    kept = () if cpu_name and base.architecture in ("x86_64", "arm") else base.features
    target = replace(base, cpu=cpu_name or base.cpu, features=(*kept, *changes))
    command = [sys.executable, "-c", _PROBE, target.triple, target.cpu, target.feature_text, target.abi]
    probe = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if probe.returncode or "recognized" in probe.stderr:
        reason = probe.stderr.strip().partition("\n")[0].partition(" (ignoring")[0]
        raise InputError(f"LLVM refuses this CPU or its features for {base.name}: {reason}")
    if is_x86:
        # Code keeps to the CPU's level, so that loading knows every feature that it needs.
        level = NAMED[next((name for name, sign in _X86_SIGNS.items() if re.search(sign, probe.stdout)), "x86-64")]
        return replace(level, triple=base.triple, features=tuple(dict.fromkeys((*level.features, *changes))))
    has_vectors = re.search(_VECTOR_SIGNS[base.architecture], probe.stdout)
    return replace(target, vector_bits=128 if has_vectors else 0)
