"""Checks on operators' arguments, which follow PyTorch's conventions and raise its kinds of error."""

from collections.abc import Sequence

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.errors import ModelError
from netkiln.frontends.aten.errors import Invalid, OutOfRange, SymbolicSize
from netkiln.ir import Size, Value, dim
from netkiln.ir.types import fill_message
from netkiln.ops.core import Axes
from netkiln.ops.dynamic import checked


def require(condition: object, message: str) -> None:
    if not condition:
        raise Invalid(message)


def axis_of(axis: int, rank: int) -> int:
    """Counts from the front. A tensor of rank 0 takes the axes of one of rank 1."""
    rank = max(rank, 1)
    if not -rank <= axis < rank:
        raise OutOfRange(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {axis})")
    return axis % rank


def axes_of(axes: int | Sequence[int] | None, rank: int) -> Axes:
    """The axes of a reduction, sorted. None, and an empty list, are all of them."""
    found = [axis_of(axis, rank) for axis in ([axes] if isinstance(axes, int) else axes or range(rank))]
    require(len(set(found)) == len(found), f"the dims {axes} name one axis twice")
    return tuple(sorted(found)) if rank else ()


def at_least_1d(x: Value) -> Value:
    return x if x.rank else ops.reshape(x, [1])


def fixed(size: Size, role: str) -> int:
    """A size that the graph's structure depends on."""
    if not isinstance(size, int):
        raise SymbolicSize(f"{role} must be known at compile time, but is {size}", size.symbols)
    return size


def flat(x: Value) -> Value:
    return ops.reshape(x, [x.size])


def at_least(x: Value, size: Size, least: Size, message: str, error: type[ModelError] = Invalid) -> Value:
    """`x`, provided that `size >= least`. If that is known to be false now, the error is an `error`."""
    if dim.bounds(size - least)[1] < 0:
        raise error(fill_message(message, size, least))
    return checked(x, lambda needs: needs.at_least(size, least, message))


def same_type(*values: Value) -> None:
    names = list(dict.fromkeys(value.dtype.name for value in values))
    require(len(names) == 1, f"expected tensors of one dtype, but got {' and '.join(names)}")


def floats_only(x: Value) -> None:
    require(dtypes.is_float(x.dtype), f"expected a floating point tensor, but got {x.dtype}")
