"""The running totals of a reduction."""

from netkiln.base.dtypes import FLOAT32, FLOAT64, DType
from netkiln.ir import Size, dim
from netkiln.kernels.core.arithmetic import ARITHMETIC
from netkiln.kernels.core.evaluate import Lanes, evaluate, evaluate_factors
from netkiln.kernels.core.formula import Formula, Index
from netkiln.kernels.core.launch import Launch
from netkiln.lang import Expr, Kernel, multiply_add, select
from netkiln.ops.reduction import Reducer, identity_of

LONGEST_FLOAT32_SUM = 256  # in one lane; its error stays within a few units in the last place
VECTORS_AT_ONCE = 4  # which use whole cache lines, and hide the latency of each step
_LONG_ROW = 8  # times that many vectors, beside which a last part that is mostly masked costs little


def total_dtype(combine: Reducer, dtype: DType, count: Size) -> DType:
    is_long = dim.bounds(count)[1] > LONGEST_FLOAT32_SUM
    return FLOAT64 if dtype == FLOAT32 and combine == "add" and is_long else dtype


def lanes_along_row(along: Index, formulas: list[Formula], lanes: int) -> int:
    """Several vectors at once, if the row is known to be long enough."""
    wide = VECTORS_AT_ONCE * lanes
    is_long = isinstance(along.extent, int) and (along.extent % wide == 0 or along.extent >= _LONG_ROW * wide)
    if lanes == 1 or not is_long or any(each.scattered_accesses(along) for each in formulas):
        return lanes
    return min(each.widest_vector(along, lanes, wide) for each in formulas)


class Accumulator:
    """Combines `count` values in each lane. A long float32 sum is kept in float64."""

    def __init__(self, k: Kernel, combine: Reducer, dtype: DType, lanes: int, count: Size) -> None:
        self.combine, self.dtype, self.wide = combine, dtype, total_dtype(combine, dtype, count)
        self.identity = k.constant(identity_of(combine, dtype), self.wide, lanes)
        self.running = k.variable(self.identity)

    @staticmethod
    def of_row(k: Kernel, combine: Reducer, dtype: DType, lanes: int, count: Size) -> "Accumulator":
        """For `overall`. Widening is slow, so several vectors are first added to one."""
        is_widened = total_dtype(combine, dtype, count) != dtype
        return Accumulator(k, combine, dtype, min(lanes, k.target.lanes(dtype)) if is_widened else lanes, count)

    def include(self, value: Expr, mask: Expr | None = None) -> None:
        value = value if mask is None else select(mask, value, identity_of(self.combine, self.dtype))
        while value.lanes > self.identity.lanes:
            half = value.lanes // 2
            value = ARITHMETIC[self.combine](value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        self.running.value = ARITHMETIC[self.combine](self.running.value, value.to(self.wide))

    def include_product(self, a: Expr, b: Expr) -> None:
        self.running.value = multiply_add(a.to(self.wide), b.to(self.wide), self.running.value)

    def include_formula(self, launch: Launch, formula: Formula, lanes: Lanes, mask: Expr | None = None) -> None:
        """A sum of products takes multiply-adds."""
        k, can_fuse = self.identity.k, self.combine == "add" and mask is None and lanes.count == self.identity.lanes
        if can_fuse and (factors := evaluate_factors(k, launch, formula, lanes)):
            self.include_product(*factors)
        else:
            self.include(evaluate(k, launch, formula, lanes), mask)

    @property
    def per_lane(self) -> Expr:
        return self.running.value.to(self.dtype)

    @property
    def overall(self) -> Expr:
        return self.running.value.fold_lanes(ARITHMETIC[self.combine]).to(self.dtype)
