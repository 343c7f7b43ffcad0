"""Compiles one operator for all the sizes that it can, and caches it in memory and on disk.

Each distinct size above 1 becomes a symbol, so a kernel serves every call whose sizes are equal in the same places.
A symbol is pinned to its number only if the operator cannot be lowered otherwise.
"""

import ctypes
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch._ops import OpOverload

from netkiln import ops
from netkiln.api import cache as disk
from netkiln.base.dtypes import UINT8
from netkiln.base.limits import MAX_SIZE
from netkiln.base.pages import fresh_pages
from netkiln.compiler import Build
from netkiln.formats import abi
from netkiln.formats.kiln import Artifact
from netkiln.frontends.aten.dtypes import Weak, converted, from_torch, tensor_of, to_torch
from netkiln.frontends.aten.registry import lower
from netkiln.frontends.deferred import NotKnown
from netkiln.ir import Dim, Graph, Size, Symbol, Value, dim
from netkiln.ir.node import originating_from
from netkiln.lang import targets
from netkiln.ops.dynamic import RANDOM_STATE
from netkiln.runtime.loader import Library, shared_pool
from netkiln.torch.layouts import Ints, Layout

MOST_KERNELS = 2048
_STORES_PER_EVICTION = 256
_PAGED_BYTES = 16 * 1024
_SYMBOL_NAME = re.compile(r"\bs(\d+)\b")
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_void_p)
_K = TypeVar("_K")
_V = TypeVar("_V")


class TensorArgument(NamedTuple):
    dtype: torch.dtype
    layout: Layout
    is_pinned: bool = False  # whether its sizes should be constants of the kernel


class NumberArgument(NamedTuple):
    """A number that the kernel reads when it runs."""

    dtype: torch.dtype


class SizeArgument(NamedTuple):
    size: Size


class Stored(NamedTuple):
    """How a result is to lie in memory. None leaves it as the operator gives it."""

    dtype: torch.dtype | None = None
    order: Ints | None = None


class Request(NamedTuple):
    op: OpOverload
    arguments: tuple[tuple[str | None, Any], ...]  # with the names of those that are passed by keyword
    results: tuple[Stored, ...]


class Result(NamedTuple):
    dtype: torch.dtype
    shape: tuple[Size, ...]
    order: Ints
    computed_as: torch.dtype


class Code:
    """Loaded machine code."""

    def __init__(self, artifact: Artifact) -> None:
        self.manifest = artifact.manifest
        # A mapped file would hold a descriptor for each kernel. Packed weights are read faster from whole pages.
        is_large = artifact.weights.nbytes >= _PAGED_BYTES
        self.weights = fresh_pages(artifact.weights.nbytes) if is_large else np.empty_like(artifact.weights)
        self.weights[:] = artifact.weights
        self.pool = shared_pool(artifact.pool_code)
        self._library = Library(artifact.code, abi.ENTRY)
        self.entry = _ENTRY(self._library.address(abi.ENTRY))


@dataclass(frozen=True)
class Kernel:
    code: Code | None  # None if there is nothing to compute
    extra_sizes: int  # the first inputs only give values to the symbols that no tensor has
    input_shapes: tuple[tuple[Size, ...], ...]
    results: tuple[Result | None, ...]
    is_random: bool


_kernels: dict[tuple[str, tuple[tuple[int, int], ...]], Kernel] = {}
_pinned: dict[str, frozenset[int]] = {}
_stores = itertools.count()


def remember(table: dict[_K, _V], key: _K, value: _V, limit: int) -> _V:
    """Adds an entry, and drops the oldest beyond `limit`. Another thread may be doing the same."""
    table[key] = value
    with suppress(KeyError, RuntimeError, StopIteration):
        while len(table) > limit:
            del table[next(iter(table))]
    return value


@functools.cache
def _symbol(number: int) -> Symbol:
    return Symbol(f"s{number}", 2)


def kernel_for(request: Request) -> tuple[Kernel, Mapping[Symbol, int]]:
    """The kernel, and the values of its symbols."""
    numbers: dict[Size, int] = {}

    def generalise(size: Size) -> Size:
        return _symbol(numbers.setdefault(size, len(numbers))).dim if 2 <= dim.bounds(size)[0] <= MAX_SIZE else size

    general = _with_sizes(request, generalise)
    values: list[int] = list(numbers)  # type: ignore[arg-type]
    form = ascii((general, torch.get_default_dtype()))
    pinned = _pinned.get(form) or _numbers_in(repr([each for each in _tensors(general) if each.is_pinned]))
    while True:
        key = form, tuple((number, values[number]) for number in sorted(pinned))
        try:
            kernel = _kernels.pop(key, None) or _compile(general, key)
            break
        except Exception as error:
            # An error that stays when every size is a number is the caller's, and its message has real sizes.
            if len(pinned) == len(values):
                raise
            pinned |= _to_pin(error, general, pinned) or frozenset(range(len(values)))
    remember(_pinned, form, pinned, MOST_KERNELS)
    return remember(_kernels, key, kernel, MOST_KERNELS), {_symbol(n): value for n, value in enumerate(values)}


def draws(graph: Graph) -> bool:
    """Whether it needs random numbers."""
    return any(node.op is RANDOM_STATE or any(map(draws, node.subgraphs)) for node in graph.nodes)


def with_numbers(message: str, values: Mapping[Symbol, int]) -> str:
    return _SYMBOL_NAME.sub(lambda name: str(values.get(_symbol(int(name[1])), name[0])), message)


def _numbers_in(text: str) -> frozenset[int]:
    return frozenset(map(int, _SYMBOL_NAME.findall(text)))


def _to_pin(error: Exception, general: Request, pinned: frozenset[int]) -> frozenset[int]:
    """The symbols that an error names, or else those that are arguments themselves."""
    named = _numbers_in(repr(error.causes) if isinstance(error, NotKnown) else str(error)) & _numbers_in(repr(general))
    passed = [each for each in _leaves(general.arguments) if isinstance(each, SizeArgument)]
    return named - pinned or _numbers_in(repr(passed)) - pinned


def _map_leaves(argument: Any, change: Callable[[Any], Any]) -> Any:
    is_branch = type(argument) in (list, tuple)
    return type(argument)(_map_leaves(each, change) for each in argument) if is_branch else change(argument)


def _leaves(argument: Any) -> list[Any]:
    found: list[Any] = []
    _map_leaves(argument, found.append)
    return found


def _tensors(request: Request) -> list[TensorArgument]:
    return [each for each in _leaves(request.arguments) if isinstance(each, TensorArgument)]


def _with_sizes(request: Request, change: Callable[[Size], Size]) -> Request:
    def changed(argument: Any) -> Any:
        if isinstance(argument, TensorArgument):
            return argument._replace(layout=argument.layout.with_sizes(change))
        return SizeArgument(change(argument.size)) if isinstance(argument, SizeArgument) else argument

    return request._replace(arguments=_map_leaves(request.arguments, changed))


def _compile(general: Request, key: tuple[str, tuple[tuple[int, int], ...]]) -> Kernel:
    pins = {_symbol(number): value for number, value in key[1]}
    graph, kernel = _trace(_with_sizes(general, lambda size: dim.substitute(size, pins)))
    is_empty = all(x.size == 0 and dim.symbols_of(*x.shape) <= graph.input_symbols for x in graph.outputs.values())
    if is_empty and not graph.requirements:
        return kernel
    target = targets.resolve("host")
    name = disk.key(torch.__version__, target, key) if disk.capacity() else None
    artifact = disk.fetch_or_build(
        name, lambda: Build(graph, target).artifact(), evicts=lambda: next(_stores) % _STORES_PER_EVICTION == 0
    )
    return replace(kernel, code=Code(artifact))


def _trace(request: Request) -> tuple[Graph, Kernel]:
    inputs: list[Value] = []

    def as_operand(argument: Any) -> Any:
        if isinstance(argument, TensorArgument | NumberArgument):
            shape = argument.layout.stored if isinstance(argument, TensorArgument) else ()
            inputs.append(ops.placeholder(f"argument {len(inputs)}", shape, from_torch(argument.dtype)))
            return argument.layout.view(inputs[-1]) if isinstance(argument, TensorArgument) else Weak(inputs[-1])
        return argument.size if isinstance(argument, SizeArgument) else argument

    with originating_from(str(request.op)):
        operands = _map_leaves(request.arguments, as_operand)
        args = [operand for name, operand in operands if name is None]
        lowered = _leaves(lower(request.op, args, {name: operand for name, operand in operands if name}))
        outputs: dict[str, Value] = {}
        results: list[Result | None] = []
        for each, stored in zip(lowered, itertools.chain(request.results, itertools.repeat(Stored())), strict=False):
            if each is None:
                results.append(None)
                continue
            value = tensor_of(each)
            order = stored.order if stored.order and len(stored.order) == value.rank else tuple(range(value.rank))
            dtype = stored.dtype or to_torch(value.dtype)
            outputs[f"result {len(results)}"] = ops.transpose(converted(value, from_torch(dtype)), order)
            results.append(Result(dtype, value.shape, order, to_torch(value.dtype)))
    given = dim.symbols_of(*(size for value in inputs for size in value.shape))
    missing: list[Dim] = [_symbol(n).dim for n in sorted(_numbers_in(repr(request))) if _symbol(n) not in given]
    graph = Graph([*(ops.placeholder(str(size), [size], UINT8) for size in missing), *inputs], outputs)
    return graph, Kernel(None, len(missing), tuple(value.shape for value in graph.inputs), tuple(results), draws(graph))
