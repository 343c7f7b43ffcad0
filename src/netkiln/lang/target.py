"""What the compiler needs to know of a CPU."""

from dataclasses import dataclass

from netkiln.base import dtypes
from netkiln.base.cpu import architecture_of
from netkiln.base.dtypes import DType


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

    @property
    def architecture(self) -> str:
        return architecture_of(self.triple)

    @property
    def feature_text(self) -> str:
        return ",".join(each if each.startswith("-") else f"+{each}" for each in self.features)

    @property
    def word(self) -> DType:
        return dtypes.INT64 if self.pointer_bits == 64 else dtypes.INT32

    def lanes(self, dtype: DType = dtypes.FLOAT32) -> int:
        return max(1, self.vector_bits // (8 * dtype.itemsize))
