"""Operators on complex numbers, which a graph holds as two real values.

One that only moves or adds numbers is the table's own entry on each part. The others have their formulas here.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch._ops import OpOverload

from netkiln import ops
from netkiln.base.dtypes import BOOL, FLOAT64, DType, is_float
from netkiln.frontends.aten.dtypes import Operand, computing, float_type, from_torch, tensor_of
from netkiln.frontends.aten.errors import Missing
from netkiln.ir import Value
from netkiln.ops.elementwise import LIBM
from netkiln.ops.fourier import Complex
from netkiln.ops.numerics import atan2, copy_sign, hypot

Number: TypeAlias = Complex | complex | Operand
Entry: TypeAlias = Callable[..., Any]

# The arguments that hold elements. The others are indices, masks, sizes and options.
_ELEMENTS = frozenset(
    {"self", "other", "src", "source", "values", "value", "fill_value", "s", "tensors", "input", "weight"}
    | {"grad", "grad_in", "grad_output"}
)
_LINEAR = """
    _efficientzerotensor _index_put_impl _reshape_alias _to_copy _unsafe_index _unsafe_index_put _unsafe_view add alias
    block_diag cat clone constant_pad_nd copy cumsum detach diag_embed diagonal diagonal_backward diagonal_scatter empty
    empty_like empty_strided expand fill flip full full_like gather index index_add index_copy index_fill index_put
    index_select lift_fresh masked_fill masked_scatter masked_select mean narrow neg new_empty new_full new_zeros
    permute put reflection_pad1d reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward repeat
    replication_pad1d replication_pad2d reshape roll rsub scalar_tensor scatter scatter_add select select_backward
    select_scatter slice slice_backward slice_scatter split split_with_sizes squeeze stack sub sum t take trace
    transpose tril triu unbind unfold unfold_backward unsqueeze view where zero zeros zeros_like
""".split()  # noqa: SIM905
_REAL = ("eye", "new_ones", "ones", "ones_like")
_TYPES: dict[torch.dtype, torch.dtype] = {each: each.to_real() for each in (torch.chalf, torch.cfloat, torch.cdouble)}


def part_type(dtype: torch.dtype) -> DType:
    """The type of a tensor's elements, or of their parts."""
    return from_torch(_TYPES.get(dtype, dtype))


def from_pairs(x: Value) -> Complex:
    """As PyTorch stores them: the parts are a last axis of 2."""
    return Complex(x[..., 0], x[..., 1])


def to_pairs(x: Complex) -> Value:
    return ops.where(ops.equal(ops.iota(2), 0), *(part[..., None] for part in x.parts))


def is_complex(argument: Any) -> bool:
    if isinstance(argument, torch.dtype):
        return argument.is_complex
    return isinstance(argument, Complex | complex) or (isinstance(argument, list) and any(map(is_complex, argument)))


def lower_complex(op: OpOverload, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`entry` is the table's, and one of the arguments `is_complex`."""
    name = op._opname if op._opname in ("_to_copy", "index_copy") else op._opname.removesuffix("_copy")
    if name in _FORMULAS:
        return _FORMULAS[name](entry, *args, **kwargs)
    if name.startswith(("_fft_", "view_as_real")):
        return entry(*args, **kwargs)
    if name not in (*_LINEAR, *_REAL) or op._overloadname == "dtype" or "reduce" in kwargs:
        raise Missing("it does not take complex numbers")
    if is_complex(kwargs.get("alpha")):
        raise Missing("alpha must be real")
    real, imaginary = (_on_part(op, entry, args, kwargs, part) for part in (0, 1))
    if name in _REAL:
        return Complex(real)
    if isinstance(real, Value):
        if (kwargs.get("dtype") or torch.cfloat).is_complex and not (name == "copy" and isinstance(args[0], Value)):
            return Complex(real, imaginary)
        return real | imaginary if real.dtype == BOOL else real  # a cast to a real type
    return [Complex(*parts) for parts in zip(real, imaginary, strict=True)]


def _on_part(op: OpOverload, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any], part: int) -> Any:
    def split(name: str, argument: Any) -> Any:
        if isinstance(argument, torch.dtype):
            return _TYPES.get(argument, argument)
        if name not in _ELEMENTS:
            return argument
        return [_parts(each)[part] for each in argument] if isinstance(argument, list) else _parts(argument)[part]

    names = [each.name for each in op._schema.arguments]
    return entry(*map(split, names, args), **{name: split(name, each) for name, each in kwargs.items()})


def _parts(x: Number) -> tuple[Operand, Operand]:
    if isinstance(x, Complex):
        return x.parts
    if isinstance(x, complex):
        return x.real, x.imag
    return x, ops.full(x.shape, 0, x.dtype) if isinstance(x, Value) else 0


def _formula(function: Callable[..., Complex | Value]) -> Entry:
    """`function` takes its operands as `Complex`, promoted and in their arithmetic type."""

    def lowering(entry: Entry, *operands: Number, rounding_mode: str | None = None) -> Complex | Value:
        if rounding_mode:
            raise Missing("complex numbers cannot be rounded")
        dtype = float_type(*(_parts(each)[0] for each in operands))
        given = [_parts(each)[: 1 + is_complex(each)] for each in operands]
        result = function(*(Complex(*(computing(part, dtype) for part in parts)) for parts in given))
        if isinstance(result, Value):
            return ops.cast(result, dtype) if is_float(result.dtype) else result
        shape = (result.parts[0] + result.parts[1]).shape
        return result.map(lambda part: ops.broadcast_to(ops.cast(part, dtype), shape))

    return lowering


def _times(a: Complex, b: Complex, product: Callable[[Value, Value], Value] = operator.mul) -> Complex:
    return a.map(lambda part: product(part, b.real)) if b.imaginary is None else a.times(b, product)


def _divide(a: Complex, b: Complex) -> Complex:
    """The divisor is scaled to about 1 first, so that its square cannot overflow."""
    if b.imaginary is None:
        return a.map(lambda part: part / b.real)
    size = ops.maximum(*map(ops.absolute, b.parts))
    unit = b.map(lambda part: part / size)
    square = unit.times(unit.conjugate()).real
    return a.times(unit.conjugate()).map(lambda part: part / square / size)


def _plus(a: Complex, b: Complex) -> Complex:
    return Complex(*(x + y for x, y in zip(a.parts, b.parts, strict=True)))


def _absolute(x: Complex) -> Value:
    return hypot(*x.parts)


def _angle(x: Complex) -> Value:
    return atan2(*reversed(x.parts))


def _exp(x: Complex) -> Complex:
    size, angle = ops.exp(x.real), x.parts[1]
    return Complex(size * ops.cos(angle), ops.where(ops.equal(angle, 0), angle, size * ops.sin(angle)))


def _log(x: Complex) -> Complex:
    wide = x.map(partial(ops.cast, dtype=FLOAT64))  # near the unit circle, the logarithm magnifies rounding
    return Complex(ops.log(_absolute(wide)), _angle(wide))


def _sqrt(x: Complex) -> Complex:
    real, imaginary = x.parts
    larger = ops.sqrt(_absolute(x) / 2 + ops.absolute(real) / 2)
    smaller = ops.where(ops.equal(larger, 0), 0, ops.absolute(imaginary) / larger / 2)
    return Complex(ops.where(real < 0, smaller, larger), copy_sign(ops.where(real < 0, larger, smaller), imaginary))


def _power(base: Complex, exponent: Complex) -> Complex:
    exponent = exponent.map(partial(ops.cast, dtype=FLOAT64))
    real, imaginary = _exp(_times(_log(base), exponent)).parts
    is_one, is_zero = ops.equal(_absolute(exponent), 0), ops.equal(_absolute(base), 0) & (exponent.real > 0)
    return Complex(ops.where(is_one, 1, ops.where(is_zero, 0, real)), ops.where(is_one | is_zero, 0, imaginary))


def _sinh(x: Complex) -> Complex:
    return Complex(LIBM["sinh"](x.real) * ops.cos(x.parts[1]), LIBM["cosh"](x.real) * ops.sin(x.parts[1]))


def _cosh(x: Complex) -> Complex:
    return Complex(LIBM["cosh"](x.real) * ops.cos(x.parts[1]), LIBM["sinh"](x.real) * ops.sin(x.parts[1]))


def _tanh(x: Complex) -> Complex:
    real, imaginary = ops.tanh(x.real), LIBM["tan"](x.parts[1])
    return _divide(Complex(real, imaginary), Complex(ops.full(real.shape, 1, real.dtype), real * imaginary))


def _swapped(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """Swapping the parts before and after an odd hyperbolic function gives the circular one."""
    return lambda x: Complex(*reversed(function(Complex(*reversed(x.parts))).parts))


def _one(x: Complex) -> Complex:
    return Complex(ops.constant(1, x.real.dtype))


def _equal(a: Complex, b: Complex) -> Value:
    return ops.equal(a.real, b.real) & ops.equal(a.parts[1], b.parts[1])


def _product(entry: Entry, a: Complex, b: Complex) -> Complex:
    return a.times(b, entry)


def _added_product(entry: Entry, x: Complex, a: Complex, b: Complex, *, beta: Number = 1, alpha: Number = 1) -> Any:
    scale = partial(_formula(_times), entry)
    product = scale(a.times(b, operator.matmul), alpha)
    return product if beta == 0 else _plus(product, scale(x, beta))


def _of_magnitude(entry: Entry, x: Complex, *args: Any, dtype: torch.dtype | None = None) -> Any:
    return entry(_absolute(x), *args, dtype=dtype and dtype.to_real())


def _drawn(deviation: float, entry: Entry, *args: Any, dtype: torch.dtype | None = None) -> Complex:
    options = {} if dtype is None else {"dtype": dtype.to_real()}
    parts = [entry(*(each.real if isinstance(each, Complex) else each for each in args), **options) for _ in range(2)]
    return Complex(*parts).map(lambda part: part * deviation)


def _normal(entry: Entry, x: Complex, mean: Operand = 0, deviation: Operand = 1) -> Complex:
    noise = _drawn(math.sqrt(0.5), entry, x, 0, deviation)
    return Complex(noise.real + tensor_of(mean, x.real.dtype), noise.imaginary)


def _either(entry: Entry, x: Complex) -> Value:
    return operator.or_(*map(entry, x.parts))  # type: ignore[no-any-return]


_ELEMENTWISE: dict[str, Callable[..., Complex | Value]] = {
    "abs": _absolute,
    "angle": _angle,
    "cos": lambda x: _cosh(Complex(-x.parts[1], x.real)),
    "cosh": _cosh,
    "div": _divide,
    "eq": _equal,
    "exp": _exp,
    "log": _log,
    "mul": _times,
    "ne": lambda a, b: ~_equal(a, b),
    "pow": _power,
    "reciprocal": lambda x: _divide(_one(x), x),
    "rsqrt": lambda x: _divide(_one(x), _sqrt(x)),
    "sgn": lambda x: x.map(lambda part: ops.where(ops.equal(_absolute(x), 0), 0, part / _absolute(x))),
    "sigmoid": lambda x: _divide(_one(x), _plus(_one(x), _exp(x.map(operator.neg)))),
    "sigmoid_backward": lambda g, y: g.times(y.times(_plus(_one(y), y.map(operator.neg))).conjugate()),
    "sin": _swapped(_sinh),
    "sinh": _sinh,
    "sqrt": _sqrt,
    "square": lambda x: x.times(x),
    "tan": _swapped(_tanh),
    "tanh": _tanh,
    "tanh_backward": lambda g, y: g.times(_plus(_one(y), y.times(y).map(operator.neg)).conjugate()),
    **dict.fromkeys(("_conj", "_conj_physical", "conj_physical"), Complex.conjugate),
}
_FORMULAS: dict[str, Entry] = {
    **{name: _formula(function) for name, function in _ELEMENTWISE.items()},
    **dict.fromkeys(("bmm", "dot", "mm", "mv"), _product),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _added_product),
    **dict.fromkeys(("linalg_vector_norm", "norm"), _of_magnitude),
    **dict.fromkeys(("rand", "rand_like", "uniform"), partial(_drawn, 1.0)),
    **dict.fromkeys(("randn", "randn_like"), partial(_drawn, math.sqrt(0.5))),
    **dict.fromkeys(("isinf", "isnan"), _either),
    "equal": lambda entry, a, b: entry(*(to_pairs(Complex(*map(tensor_of, _parts(each)))) for each in (a, b))),
    "normal_functional": _normal,
    "vdot": lambda entry, a, b: a.conjugate().times(b, entry),
}
