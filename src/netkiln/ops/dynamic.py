"""Sizes that depend on data, checks on sizes, and random numbers."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, INT64, UINT64
from netkiln.base.errors import ModelError
from netkiln.base.limits import MAX_SIZE
from netkiln.ir import Needs, Size, Symbol, TensorType, Value, dim
from netkiln.ir.node import current_origin
from netkiln.ir.types import format_shape
from netkiln.ops.core import Primitive, SizeLike, as_shape, as_sizes, constant, make_node
from netkiln.ops.core import sizes as size_tensor
from netkiln.ops.elementwise import cast
from netkiln.ops.indexing import iota, take
from netkiln.ops.movement import CONCAT, RESHAPE, reshape
from netkiln.ops.reduction import reduce_max, reduce_sum


def _read_type(needs: Needs, x: TensorType, binds: tuple[Symbol, ...]) -> tuple[TensorType, ...]:
    assert x == TensorType(INT64, (len(binds),))
    return ()


# Gives each symbol the value of one element. Values beyond MAX_SIZE saturate, and a negative one is an error
# for a symbol that cannot be negative.
READ_SIZES = Primitive("read_sizes", _read_type, None)
NEGATIVE_SIZE = "an axis would have the size {0}"


def read_sizes(x: Value, signed: bool = False) -> tuple[Size, ...]:
    """The elements of an integer tensor, flat, as sizes: those that it is known to hold, or else fresh symbols."""
    if dtypes.is_float(x.dtype):
        raise ModelError(f"sizes must be integers, not {x.dtype}")
    if (known := as_sizes(x)) is not None:
        return tuple(known.flat)
    count = x.size
    if not isinstance(count, int):
        raise ModelError(f"a list of sizes must have a fixed length, not {count}")
    entries = known_entries(x)
    unknown = [position for position, entry in enumerate(entries) if entry is None]
    symbols = {position: dim.fresh_symbol("n", -MAX_SIZE if signed else 0) for position in unknown}
    flat = reshape(cast(x, INT64), [count])
    if len(unknown) < count:
        flat = take(flat, constant(unknown, INT64), 0)
    make_node(READ_SIZES, [flat], {"binds": tuple(symbols.values())})
    return tuple(symbols[position].dim if entry is None else entry for position, entry in enumerate(entries))


def as_one_symbol(size: Size) -> Size:
    """A fresh symbol that a run sets to `size`, which must not be negative."""
    symbol = dim.fresh_symbol("n")
    make_node(READ_SIZES, [size_tensor([size])], {"binds": (symbol,)})
    return symbol.dim


def known_entries(x: Value) -> list[Size | None]:
    """The elements of an integer tensor of fixed size, flat, with None for those that depend on data."""
    entries: list[Size | None] = []
    pending = [x]
    while pending:
        part = pending.pop()
        keeps_order = part.op is RESHAPE or (part.op is CONCAT and part.node.attrs["axis"] == 0)
        if keeps_order and part.size != 0 and all(value.type.is_static for value in part.node.inputs):
            pending += reversed(part.node.inputs)
            continue
        known = as_sizes(part)
        assert isinstance(part.size, int)
        entries += [None] * part.size if known is None else known.flat
    return entries


# `count` must be how many of the flags are true.
TRUE_POSITIONS = Primitive(
    "true_positions",
    lambda needs, flags, count: TensorType(INT64, (count,)),
    lambda flags, count: np.flatnonzero(flags).astype(INT64),
)


def flat_nonzero(mask: Value) -> Value:
    """The flat positions of the true elements of `mask`, in order."""
    flags = reshape(mask, [mask.size])
    if flags.dtype != BOOL:
        raise ModelError(f"a mask must be bool, not {flags.dtype}")
    (count,) = read_sizes(reduce_sum(cast(flags, INT64)))
    return TRUE_POSITIONS(flags, count=count)


def _checked_type(needs: Needs, x: TensorType, requirements: list[object]) -> TensorType:
    needs.undecided += requirements  # type: ignore[arg-type]
    return x


CHECKED = Primitive("checked", _checked_type, lambda x, requirements: x)


def checked(x: Value, state: Callable[[Needs], object]) -> Value:
    """`x`, provided that what `state` needs of sizes holds: `checked(x, lambda needs: needs.equal(a, b, "..."))`."""
    needs = Needs(current_origin())
    state(needs)
    return CHECKED(x, requirements=needs.undecided) if needs.undecided else x


def provided(x: Value, holds: Value, message: str) -> Value:
    """`x`, but the run fails with `message` unless every element of `holds` is true."""
    (failures,) = read_sizes(cast(reduce_max(~holds), INT64))
    return checked(x, lambda needs: needs.at_least(0, failures, message))


def with_shape(x: Value, shape: Sequence[Size], role: str) -> Value:
    """`x`, which must have `shape` without broadcasting. Errors call it `role`."""
    message = f"{role} has the shape {format_shape(x.shape)}, but must have {format_shape(shape)}"
    if x.rank != len(shape):
        raise ModelError(message)
    pairs = list(zip(x.shape, shape, strict=True))
    return reshape(checked(x, lambda needs: [needs.equal(*pair, message) for pair in pairs]), shape)


# Two uint64: the model's seed, and a number that differs each time that any such node runs.
RANDOM_STATE = Primitive("random_state", lambda needs: TensorType(UINT64, (2,)), None)


def _mix(bits: Value) -> Value:
    """The finaliser of SplitMix64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def random_bits(shape: Iterable[SizeLike], seed: int | None = None) -> Value:
    """New uint64 at each run. With a `seed`, each loaded model gives the same series of them."""
    return mixed_bits(RANDOM_STATE(), shape, seed)


def mixed_bits(state: Value, shape: Iterable[SizeLike], seed: int | None = None) -> Value:
    """The uint64 that follow from a `state` of two."""
    sizes, golden = as_shape(shape), 0x9E3779B97F4A7C15
    key = _mix(_mix(state[1] + golden) ^ (state[0] if seed is None else seed % 2**64))
    return reshape(_mix(key + cast(iota(dim.product(sizes)), UINT64) * golden), sizes)


def random_uniform(shape: Iterable[SizeLike], dtype: DTypeLike, seed: int | None = None) -> Value:
    """Like `random_bits`, but numbers in [0, 1)."""
    dtype = dtypes.as_dtype(dtype)
    digits = dtypes.significand_bits(dtype)
    steps = cast(random_bits(shape, seed) >> (64 - digits), INT64)
    return cast(cast(steps, dtypes.arithmetic_dtype(dtype)) * 2.0**-digits, dtype)
