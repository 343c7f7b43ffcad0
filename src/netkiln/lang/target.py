"""What the compiler needs to know of a CPU, and the CPUs that have names."""

from dataclasses import dataclass, field

from netkiln.base import cpu, dtypes
from netkiln.base.dtypes import DType
from netkiln.lang.tuning import Tuning


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: tuple[str, ...] = ()  # in LLVM's spelling: what the code may use beyond the base, or not ("-fma")
    vector_bits: int = 0  # 0 for scalar code. LLVM splits vectors that are wider than the CPU's
    registers: int = 32  # for vectors, or else for floats
    pointer_bits: int = 64
    big_endian: bool = False
    abi: str = ""
    l2_bytes: int = 512 * 1024
    bfloat16_features: tuple[str, ...] = ()  # kept out of other precisions' code, which would load on fewer CPUs
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def architecture(self) -> str:
        return cpu.architecture_of(self.triple)

    @property
    def feature_text(self) -> str:
        return ",".join(each if each.startswith("-") else f"+{each}" for each in self.features)

    @property
    def word(self) -> DType:
        return dtypes.INT64 if self.pointer_bits == 64 else dtypes.INT32

    def lanes(self, dtype: DType = dtypes.FLOAT32) -> int:
        return max(1, self.vector_bits // (8 * dtype.itemsize))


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
