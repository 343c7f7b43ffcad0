from dataclasses import replace

import llvmlite.binding as llvm
import pytest

import netkiln as nk
from netkiln.base import features, system
from netkiln.lang import targets
from netkiln.lang.targets import NAMED, resolve, with_bfloat16
from netkiln.remote.detection import detect
from netkiln.runtime.loader import check_runs_here
from tests.remote.boards import dense

CORTEX_A76 = "Features\t: fp asimd aes crc32 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"


@pytest.mark.parametrize(
    ("text", "named", "extras", "for_bfloat16"),
    [
        ("x86-64 -mcpu=sapphirerapids", "x86-64-v4", {"avx512vnni"}, {"avx512bf16"}),
        ("x86-64 -mcpu=znver4 -mattr=-avx512vnni", "x86-64-v4", {"-avx512vnni"}, {"avx512bf16"}),
        ("x86-64 -mcpu=skylake-avx512", "x86-64-v4", set(), set()),
        ("x86-64-v4 -mcpu=alderlake", "x86-64-v3", {"avxvnni"}, set()),
        ("x86-64 -mcpu=barcelona", "x86-64", set(), set()),  # it has popcnt, but not the rest of v2
        ("x86-64 -mattr=+avx2,+fma", "x86-64-v3", set(), set()),
        ("aarch64 -mcpu=cortex-a72", "aarch64", set(), set()),
        ("aarch64 -mcpu=apple-m1", "aarch64", {"dotprod", "fullfp16"}, set()),
        ("aarch64 -mcpu=neoverse-v1", "aarch64", {"dotprod", "fullfp16", "i8mm"}, {"bf16"}),
        ("aarch64 -mattr=+v8.4a", "aarch64", {"dotprod"}, set()),
        ("aarch64 -mattr=+f32mm", "aarch64", {"f32mm", "sve", "fullfp16", "neon"}, set()),
        ("armv7 -mcpu=cortex-a7", "armv7", {"vfp4"}, set()),
    ],
)
def test_a_cpu_becomes_a_named_target_and_the_features_that_its_code_needs(text, named, extras, for_bfloat16):
    target, base = resolve(text), NAMED[named]
    assert (target.cpu, target.vector_bits, target.registers) == (base.cpu, base.vector_bits, base.registers)
    assert set(target.features) == {*base.features, *extras}
    assert set(with_bfloat16(target).features) == {*target.features, *for_bfloat16}


@pytest.mark.parametrize(
    ("text", "bits"), [("riscv64 -mattr=+v", 128), ("s390x -mcpu=z14", 128), ("s390x -mcpu=z13", 0)]
)
def test_other_cpus_get_vectors_if_they_have_them_for_float32(text, bits):
    assert resolve(text).vector_bits == bits


@pytest.mark.parametrize("text", ["x86-64 -mcpu=i686", "aarch64 -mcpu=skylake", "aarch64 -mattr=+telepathy"])
def test_what_llvm_does_not_know_is_refused(text):
    with pytest.raises(nk.Error, match="LLVM refuses"):
        resolve(text)


@pytest.fixture
def arm_host(monkeypatch):
    """Gives a function that makes this look like an ARM machine with that /proc/cpuinfo."""

    def become(cpuinfo):
        monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
        monkeypatch.setattr(system, "cpuinfo", lambda: cpuinfo)
        forget()

    def forget():
        features.host_features.cache_clear()
        targets.host.cache_clear()

    yield become
    forget()


def test_an_arm_host_uses_and_accepts_what_it_has(arm_host):
    own, newer = (
        dense(target).artifact.manifest
        for target in (detect("Linux", "aarch64", CORTEX_A76).target, "aarch64 -mcpu=neoverse-v1")
    )
    arm_host(CORTEX_A76)
    assert targets.host().features == own.features == ("dotprod", "fullfp16")
    check_runs_here(own)
    check_runs_here(replace(own, features=("neon", "lse", "strict-align")))
    with pytest.raises(nk.Error, match=r"lacks i8mm\."):
        check_runs_here(newer)
    arm_host(f"{CORTEX_A76}\nFeatures\t: fp asimd")
    with pytest.raises(nk.Error, match=r"lacks dotprod, fullfp16\."):
        check_runs_here(own)


def test_a_mac_has_what_its_cpus_name_implies(arm_host, monkeypatch):
    arm_host("")
    monkeypatch.setattr(system, "IS_MACOS", True)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "apple-m2")
    assert targets.host().features == ("dotprod", "fullfp16", "i8mm")
