"""Random numbers. They have PyTorch's distributions, but not its series."""

import math
from collections.abc import Sequence

import torch

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, FLOAT64, INT64, UINT64, DType
from netkiln.frontends.aten.arguments import at_least, floats_only, require
from netkiln.frontends.aten.dtypes import Operand, Scalar, computing, float_type, from_torch, tensor_of, to_torch
from netkiln.frontends.aten.operators.counting import searchsorted
from netkiln.frontends.aten.operators.functions import nextafter
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value
from netkiln.ops.dynamic import provided, random_bits
from netkiln.ops.elementwise import LIBM
from netkiln.ops.numerics import box_muller, is_finite
from netkiln.ops.selection import ascending


def _draw(shape: Sequence[Size], dtype: DType) -> Value:
    """Numbers in [0, 1), in the arithmetic type of `dtype`."""
    require(dtypes.is_float(dtype), f"expected a floating point type, but got {dtype}")
    return ops.random_uniform(shape, dtypes.arithmetic_dtype(dtype))


def _standard_normal(shape: Sequence[Size], dtype: DType) -> Value:
    return box_muller(_draw(shape, dtype), _draw(shape, dtype))


def _standard_exponential(shape: Sequence[Size]) -> Value:
    """Never 0, since callers divide by it and take its logarithm."""
    return -ops.log(ops.maximum(_draw(shape, FLOAT64), 2.0**-54))


@aten_op("rand")
def rand(shape: Sequence[Size], *, dtype: torch.dtype | None = None) -> Value:
    require(dtypes.is_float(from_torch(dtype)), f"expected a floating point type, but got {dtype}")
    return ops.random_uniform(shape, from_torch(dtype))


@aten_op("rand_like")
def rand_like(x: Value, *, dtype: torch.dtype | None = None) -> Value:
    return rand(x.shape, dtype=dtype or to_torch(x.dtype))


@aten_op("randn")
def randn(shape: Sequence[Size], *, dtype: torch.dtype | None = None) -> Value:
    return ops.cast(_standard_normal(shape, from_torch(dtype)), from_torch(dtype))


@aten_op("randn_like")
def randn_like(x: Value, *, dtype: torch.dtype | None = None) -> Value:
    return randn(x.shape, dtype=dtype or to_torch(x.dtype))


@aten_op("uniform")
def uniform(x: Value, low: Scalar = 0, high: Scalar = 1) -> Value:
    first, last = computing(low, x.dtype), computing(high, x.dtype)
    draws = ops.cast(_draw(x.shape, x.dtype) * (last - first) + first, x.dtype)
    draws = ops.where(ops.equal(draws, ops.cast(last, x.dtype)), ops.cast(first, x.dtype), draws)  # rounded up
    return provided(draws, first <= last, "uniform_ expects from <= to")


def _normal(shape: Sequence[Size], dtype: DType, mean: Operand, std: Operand) -> Value:
    scale = computing(std, dtype)
    draws = _standard_normal(shape, dtype) * scale + computing(mean, dtype)
    return provided(ops.cast(draws, dtype), scale >= 0, "normal expects std >= 0.0")


@aten_op("normal_functional")
def normal_like(x: Value, mean: Scalar = 0, std: Scalar = 1) -> Value:
    return _normal(x.shape, x.dtype, mean, std)


@aten_op("normal.float_float")
def normal_of_shape(mean: Scalar, std: Scalar, shape: Sequence[Size], *, dtype: torch.dtype | None = None) -> Value:
    return _normal(shape, from_torch(dtype), mean, std)


@aten_op("normal")
def normal(mean: Operand, std: Operand = 1) -> Value:
    dtype = float_type(mean, std)
    return _normal((tensor_of(mean, dtype) + tensor_of(std, dtype)).shape, dtype, mean, std)


@aten_op("log_normal")
def log_normal(x: Value, mean: float = 1, std: float = 2) -> Value:
    require(std > 0, f"log_normal_ expects std > 0.0, but found std={std}")
    return ops.cast(ops.exp(_standard_normal(x.shape, x.dtype) * std + mean), x.dtype)


@aten_op("exponential")
def exponential(x: Value, rate: float = 1) -> Value:
    floats_only(x)
    require(rate > 0, f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    return ops.cast(_standard_exponential(x.shape) / rate, x.dtype)


@aten_op("cauchy")
def cauchy(x: Value, median: float = 0, sigma: float = 1) -> Value:
    floats_only(x)
    require(sigma > 0, f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    return ops.cast(LIBM["tan"]((_draw(x.shape, FLOAT64) - 0.5) * math.pi) * sigma + median, x.dtype)


@aten_op("geometric")
def geometric(x: Value, chance: float) -> Value:
    require(0 < chance < 1, f"geometric_ expects p to be in (0, 1), but got p={chance}")
    return ops.cast(ops.ceil(_standard_exponential(x.shape) / -math.log1p(-chance)), x.dtype)


@aten_op("bernoulli")
def bernoulli(x: Value, chance: Operand | None = None) -> Value:
    chances = tensor_of(x if chance is None else chance)
    chances = ops.cast(chances, FLOAT64 if isinstance(chance, Value | None) and chances.dtype == FLOAT64 else FLOAT32)
    hits = ops.cast(_draw(x.shape, chances.dtype) < ops.broadcast_to(chances, x.shape), x.dtype)
    return provided(hits, (chances >= 0) & (chances <= 1), "bernoulli expects p to be in [0, 1]")


def _integers(shape: Sequence[Size], low: Operand, high: Operand, dtype: DType) -> Value:
    first, end = tensor_of(low, INT64), tensor_of(high, INT64)
    draws = ops.cast(ops.remainder(random_bits(shape), ops.cast(end - first, UINT64)), INT64) + first
    least, most = (min(max(int(bound), -(2**63)), 2**63 - 1) for bound in dtypes.finite_range(dtype))
    is_valid = (first < end) & (first >= least) & (end - 1 <= most)
    result = ops.cast(draws, dtype)
    if dtypes.is_float(dtype):  # rounding must not carry a number out of the range
        is_high, is_low = ops.cast(result, INT64) >= end, ops.cast(result, INT64) < first
        result = nextafter(result, ops.where(is_high, -math.inf, ops.where(is_low, math.inf, result)))
    return provided(result, is_valid, f"expected 'from' to be less than 'to', and both to fit {dtype}")


@aten_op("randint.default", "randint.generator")
def randint_from_zero(high: Scalar, shape: Sequence[Size], *, dtype: torch.dtype | None = None) -> Value:
    return randint(0, high, shape, dtype=dtype)


@aten_op("randint")
def randint(low: Scalar, high: Scalar, shape: Sequence[Size], *, dtype: torch.dtype | None = None) -> Value:
    return _integers(shape, low, high, from_torch(dtype, INT64))


@aten_op("randint_like", "random")
def randint_like(
    x: Value, first: Operand | None = None, second: Operand | None = None, *, dtype: torch.dtype | None = None
) -> Value:
    """One bound is the end, and two are the start and the end."""
    low, high = (None, first) if second is None else (first, second)
    return random_from(x if dtype is None else ops.cast(x, from_torch(dtype)), 0 if low is None else low, high)


@aten_op("random.from")
def random_from(x: Value, low: Operand, high: Operand | None) -> Value:
    if high is None:
        exact = 2 ** dtypes.significand_bits(x.dtype) if dtypes.is_float(x.dtype) else dtypes.finite_range(x.dtype)[1]
        high = min(exact + 1, 2**63 - 1)
    return _integers(x.shape, low, high, x.dtype)


@aten_op("randperm")
def randperm(count: Size, *, dtype: torch.dtype | None = None) -> Value:
    return ops.cast(ascending(_draw([count], FLOAT64)), from_torch(dtype, INT64))


@aten_op("multinomial")
def multinomial(weights: Value, count: Size, replacement: bool = False) -> Value:
    floats_only(weights)
    require(weights.rank in (1, 2), "prob_dist must be 1 or 2 dim")
    wide = at_least(ops.cast(weights, FLOAT64), count, 1, "cannot sample n_sample <= 0 samples")
    wide = provided(wide, is_finite(wide) & (wide >= 0), "probability tensor contains `inf`, `nan` or element < 0")
    wide = provided(wide, ops.reduce_sum(wide, -1) > 0, "invalid multinomial distribution (sum of probabilities <= 0)")
    if not replacement:
        return ops.top_indices(wide / _standard_exponential(wide.shape), count, -1)
    ends = ops.cumulative(wide, "add", -1)
    return searchsorted(ends / ends[..., -1:], _draw([*wide.shape[:-1], count], FLOAT64), right=True)
