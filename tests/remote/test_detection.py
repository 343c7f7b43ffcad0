import pytest

import netkiln as nk
from netkiln.lang.targets import resolve
from netkiln.remote.detection import detect, emulated_by
from tests.remote.boards import dense

V2 = "flags\t\t: fpu sse2 pni ssse3 cx16 sse4_1 sse4_2 popcnt lahf_lm"
V3 = f"{V2} avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"
V4 = f"{V3} avx512f avx512bw avx512cd avx512dq avx512vl"


@pytest.mark.parametrize(
    ("machine", "cpuinfo", "target", "vector_bits"),
    [
        ("x86_64", "", "x86-64", 128),
        ("x86_64", V3, "x86-64-v3", 256),
        ("x86_64", f"{V3}\n{V2}", "x86-64-v2", 128),
        ("x86_64", f"{V3} avx_vnni", "x86-64-v3 -mattr=+avxvnni", 256),
        ("x86_64", f"{V3} avx_vnni\n{V3}", "x86-64-v3", 256),
        ("x86_64", f"{V4} avx_vnni avx512_vnni avx512_bf16", "x86-64-v4 -mattr=+avx512vnni,+avx512bf16", 512),
        ("armv7l", "Features\t: neon vfpv3 vfpv4 asimddp", "armv7 -mattr=+vfp4,+dotprod", 128),
        ("aarch64", "Features\t: fp asimd crc32", "aarch64", 128),
        ("aarch64", "Features\t: fp asimd asimdhp asimddp sve", "aarch64 -mattr=+dotprod,+fullfp16", 128),
        ("armv7l", "Features\t: half vfp neon vfpv3", "armv7", 128),
        ("armv7l", "Features\t: half vfp neon vfpv3 vfpv4", "armv7 -mattr=+vfp4", 128),
        ("armv7l", "Features\t: half vfp vfpv3 vfpv3d16", "armv7 -mattr=-neon,-d32", 0),
        ("ppc", "cpu\t\t: e500mc", "powerpc", 0),
        ("riscv64", "isa\t\t: rv64imafdc", "riscv64", 0),
        ("s390x", "features\t: esan3 zarch", "s390x", 0),
    ],
)
def test_chooses_a_target(machine, cpuinfo, target, vector_bits):
    assert detect("Linux", machine, cpuinfo).target == target
    assert resolve(target).vector_bits == vector_bits


@pytest.mark.parametrize(
    "facts", [("Linux", "mips", ""), ("Linux", "ppc64le", ""), ("Darwin", "arm64", ""), ("Linux", "armv6l", "")]
)
def test_names_a_board_that_has_no_target(facts):
    with pytest.raises(nk.Error, match=f"{facts[0]} on {facts[1]}"):
        detect(*facts)


def test_names_the_features_that_a_board_lacks():
    board = detect("Linux", "x86_64", V2)
    board.check_runs(dense("x86-64-v2").artifact.manifest)
    with pytest.raises(nk.Error, match=r"x86-64-v3, but the board lacks avx, avx2.*'x86-64-v2'"):
        board.check_runs(dense("x86-64-v3").artifact.manifest)


@pytest.mark.parametrize(
    ("machine", "cpuinfo", "target", "lacked"),
    [
        ("x86_64", V3, "x86-64 -mcpu=alderlake", "avxvnni"),
        ("x86_64", V4, "x86-64 -mcpu=cascadelake", "avx512vnni"),
        ("aarch64", "Features\t: fp asimd", "aarch64 -mcpu=cortex-a76", "dotprod, fullfp16"),
    ],
)
def test_a_board_refuses_code_for_a_newer_cpu(machine, cpuinfo, target, lacked):
    with pytest.raises(nk.Error, match=rf"the board lacks {lacked}\."):
        detect("Linux", machine, cpuinfo).check_runs(dense(target).artifact.manifest)


def test_a_launcher_brings_its_own_cpu():
    assert emulated_by(["nice", "/usr/bin/qemu-arm-static", "-cpu", "cortex-a9"]).target == "armv7"
    assert emulated_by(["taskset", "1"]) is None
    with pytest.raises(nk.Error, match="no target for qemu-mips"):
        emulated_by(["qemu-mips"])
