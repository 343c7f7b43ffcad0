"""How an operator is defined and applied, and the three that have no inputs."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, SupportsIndex, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from netkiln.base import dtypes
from netkiln.base.dtypes import Array, DType
from netkiln.base.errors import ModelError
from netkiln.ir import Dim, Graph, Needs, Node, Op, Operand, Shape, Size, TensorType, Value, dim
from netkiln.ir.node import Attributes, current_origin

Axes: TypeAlias = tuple[int, ...]
SizeLike: TypeAlias = SupportsIndex | Dim
Results = TypeVar("Results", bound=Value | tuple[Value, ...])

# Results up to this size are computed as the graph is built, so that shapes and axes are known to what follows.
_EAGER_SIZE = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """An operator that kernels implement.

    `rule(needs, *types, **attrs)` gives the result's type and `reference(*arrays, **attrs)` its value. `symbolic`,
    if there is one, does the same for arrays of `Size` objects, or gives None. `reference` is None for an operator
    that needs more than its inputs.
    """

    name: str
    rule: Callable[..., TensorType | tuple[TensorType, ...]]
    reference: Callable[..., Any] | None
    symbolic: Callable[..., Any] | None = None

    def infer(self, needs: Needs, inputs: Sequence[TensorType], attrs: Attributes) -> tuple[TensorType, ...]:
        types = self.rule(needs, *inputs, **attrs)
        return types if isinstance(types, tuple) else (types,)

    def compute(self, arrays: Sequence[Array], attrs: Attributes, dtype: DType) -> Array:
        assert self.reference
        with np.errstate(all="ignore"):
            return np.asarray(self.reference(*arrays, **attrs)).astype(dtype, copy=False)

    def __call__(self, *inputs: Value, **attrs: Any) -> Value:
        value = make_node(self, inputs, attrs).output
        size = value.size
        folded = fold(value.node) if isinstance(size, int) and size <= _EAGER_SIZE else None
        return value if folded is None else folded

    def __repr__(self) -> str:
        return self.name


class Composite(Generic[Results]):
    """An operator that is defined by its decomposition. A kernel may take it whole; otherwise it decomposes.

    Positional parameters are values and keyword parameters are attributes.
    """

    def __init__(self, decompose: Callable[..., Results]) -> None:
        functools.update_wrapper(self, decompose)
        self.name, self.decompose = decompose.__name__, decompose

    def trace(self, inputs: Sequence[TensorType], attrs: Attributes) -> Graph:
        parameters = [parameter(type) for type in inputs]
        results: Value | tuple[Value, ...] = self.decompose(*parameters, **attrs)
        values = results if isinstance(results, tuple) else (results,)
        return Graph(parameters, {f"result {n}": value for n, value in enumerate(values)}, _binders={})

    def infer(self, needs: Needs, inputs: Sequence[TensorType], attrs: Attributes) -> tuple[TensorType, ...]:
        body = self.trace(inputs, attrs)
        needs.undecided += body.requirements
        return tuple(value.type for value in body.outputs.values())

    def __call__(self, *inputs: Value, **attrs: Any) -> Results:
        if all(value.op is CONSTANT for value in inputs):
            return self.decompose(*inputs, **attrs)
        outputs = make_node(self, inputs, attrs).outputs
        return outputs if len(outputs) > 1 else outputs[0]  # type: ignore[return-value]

    def __repr__(self) -> str:
        return self.name


composite = Composite


def make_node(op: Op, inputs: Sequence[Value], attrs: Attributes) -> Node:
    needs = Needs(current_origin())
    node = Node(op, inputs, attrs, op.infer(needs, [value.type for value in inputs], attrs), needs.undecided)
    for symbol in node.binds:
        symbol.binder = node
    return node


def fold(node: Node) -> Value | None:
    """The node's result as a constant or as symbolic sizes, if its inputs are such."""
    op = node.op
    if not isinstance(op, Primitive) or op.reference is None or op in (CONSTANT, SIZES) or node.requirements:
        return None
    if not all(value.op in (CONSTANT, SIZES) for value in node.inputs) or node.symbols:
        return None
    result = node.output
    if all(value.op is CONSTANT for value in node.inputs):
        arrays = [value.node.attrs["array"] for value in node.inputs]
        try:
            return constant(op.compute(arrays, node.attrs, result.dtype))
        except IndexError:
            return None  # an error only if this node ever runs
    entries = [as_sizes(value) for value in node.inputs]
    if op.symbolic is None or result.dtype not in _SIZE_DTYPES or any(each is None for each in entries):
        return None
    folded = op.symbolic(*entries, **node.attrs)
    return None if folded is None else sizes(folded, result.dtype)


PLACEHOLDER = Primitive("placeholder", lambda needs, type: type, None)
CONSTANT = Primitive("constant", lambda needs, array: TensorType(array.dtype, array.shape), lambda array: array)
SIZES = Primitive(
    "sizes",
    lambda needs, entries, shape, dtype: TensorType(dtype, shape),
    lambda entries, shape, dtype: np.array(entries, np.int64).reshape(shape),
)
_SIZE_DTYPES = (dtypes.INT64, dtypes.INT32, dtypes.BOOL)


def parameter(type: TensorType) -> Value:
    return make_node(PLACEHOLDER, (), {"type": type}).output


def placeholder(name: str, shape: Iterable[SizeLike | str], dtype: DTypeLike = "float32") -> Value:
    """An input of a graph. A string in `shape` names a symbolic size."""
    named = (dim.symbol(size) if isinstance(size, str) else size for size in shape)
    value = parameter(TensorType(dtypes.as_dtype(dtype), as_shape(named)))
    value.name = name
    return value


def constant(data: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """A tensor that is known at compile time. The array is not copied, so leave it unchanged."""
    array = np.asarray(data, None if dtype is None else dtypes.as_dtype(dtype))
    return make_node(CONSTANT, (), {"array": array.astype(dtypes.as_dtype(array.dtype), copy=False)}).output


def sizes(entries: Any, dtype: DType = dtypes.INT64) -> Value:
    """An integer tensor of sizes, such as a shape. `entries` is one `Size` or nested sequences of them."""
    array = np.array(entries, object)
    flat = as_shape(array.flat)
    if all(isinstance(size, int) for size in flat):
        wrapped = [(size + 2**63) % 2**64 - 2**63 for size in flat]
        return constant(np.array(wrapped, np.int64).astype(dtype).reshape(array.shape))
    return make_node(SIZES, (), {"entries": flat, "shape": array.shape, "dtype": dtype}).output


def as_array(value: Value) -> Array | None:
    """The contents of `value`, if they are known at compile time."""
    return value.node.attrs["array"] if value.op is CONSTANT else None


def as_sizes(value: Value) -> Array | None:
    """The contents of an integer or bool `value` as an array of `Size` objects, if they depend on no data."""
    if value.op is SIZES:
        return np.array(value.node.attrs["entries"], object).reshape(value.node.attrs["shape"])
    array = as_array(value)
    if array is None or dtypes.is_float(array.dtype) or array.size > _EAGER_SIZE:
        return None
    return np.array([int(entry) for entry in array.flat], object).reshape(array.shape)


def as_shape(shape: Iterable[SizeLike]) -> Shape:
    return tuple(size if isinstance(size, Dim) else int(operator.index(size)) for size in shape)


def as_value(operand: Operand, dtype: DType | None = None) -> Value:
    """Turns an array, a number or a size into a value. Numbers and sizes take `dtype`."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, np.ndarray):
        return constant(operand)
    if isinstance(operand, Dim):
        from netkiln.ops.elementwise import cast

        return cast(sizes(operand), dtype or dtypes.INT64)
    if dtype is None:
        return constant(operand, dtypes.FLOAT32 if type(operand) is float else None)
    if not dtypes.is_float(dtype):
        low, high = dtypes.finite_range(dtype)
        if not low <= operand <= high or operand != int(operand):
            raise ModelError(f"the number {operand} does not fit the type {dtype}")
        return constant(int(operand), dtype)
    with np.errstate(over="ignore"):
        return constant(float(operand), dtype)


def normalize_axis(axis: SupportsIndex, rank: int) -> int:
    if not -rank <= int(axis) < rank:
        raise ModelError(f"axis {int(axis)} is out of range for rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: SupportsIndex | Iterable[SupportsIndex] | None, rank: int) -> Axes:
    """Sorted, distinct axes that count from the front. None is every axis."""
    if axes is None:
        return tuple(range(rank))
    return tuple(sorted({normalize_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])}))


def axes_from(axis: int, rank: int) -> Axes:
    return tuple(range(normalize_axis(axis, rank), rank))


def same_dtype(*types: TensorType) -> DType:
    if any(type.dtype != types[0].dtype for type in types):
        raise ModelError(f"the operands' types differ: {', '.join(type.dtype.name for type in types)}")
    return types[0].dtype


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def widened(array: Array) -> Array:
    """For references of long sums, which should be more exact than what they judge."""
    return array.astype(np.float64 if dtypes.is_float(array.dtype) else dtypes.arithmetic_dtype(array.dtype))
