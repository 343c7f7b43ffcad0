"""Compiles one operator for all the sizes that it can, and caches it in memory and on disk.

Each distinct size above 1 becomes a symbol, so a kernel serves every call whose sizes are equal in the same places.
A symbol is pinned to its number only if the operator cannot be lowered otherwise.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch._ops import OpOverload

from netkiln import ops
from netkiln.api import cache as disk
from netkiln.base.dtypes import UINT8
from netkiln.base.lazy import remember
from netkiln.base.limits import MAX_SIZE
from netkiln.base.state import StateInfo
from netkiln.compiler import Build
from netkiln.frontends.aten.dtypes import Weak
from netkiln.frontends.aten.errors import SymbolicSize
from netkiln.frontends.aten.registry import lower
from netkiln.ir import Graph, Size, Symbol, Value, dim
from netkiln.ir.graph import Traits
from netkiln.ir.node import originating_from
from netkiln.ops.indexing import SCATTER
from netkiln.torch.cache import host_target
from netkiln.torch.launch import Kernel, Result, checks_data, draws, load, operand_in, stored_input, stored_output
from netkiln.torch.layouts import Ints, Layout

MOST_KERNELS = 2048
_STORES_PER_EVICTION = 256
_FIRST_BLANK = 2  # in a check's message, after the blanks for its own two numbers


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
    is_in_place: bool


_Key: TypeAlias = tuple[str, tuple[tuple[Symbol, int], ...]]  # a request's form, and the pinned symbols' values

_kernels: dict[_Key, Kernel] = {}
_pinned: dict[str, frozenset[Symbol]] = {}
_stores = itertools.count()


@functools.cache
def _symbol(number: int) -> Symbol:
    """Its name is a blank, so a failed check's message that quotes it is filled in with the call's size."""
    return Symbol(f"{{{_FIRST_BLANK + number}}}", 2)


def kernel_for(request: Request) -> tuple[Kernel, Mapping[Symbol, int]]:
    """The kernel, and the values of its symbols."""
    numbers: dict[Size, int] = {}

    def generalise(size: Size) -> Size:
        return _symbol(numbers.setdefault(size, len(numbers))).dim if 2 <= dim.bounds(size)[0] <= MAX_SIZE else size

    general = _with_sizes(request, generalise)
    values = {_symbol(number): cast(int, size) for size, number in numbers.items()}
    form = ascii((general, torch.get_default_dtype()))
    pinned = _pinned.get(form) or _symbols_in(general, lambda each: isinstance(each, TensorArgument) and each.is_pinned)
    while True:
        key = form, tuple((symbol, size) for symbol, size in values.items() if symbol in pinned)
        try:
            kernel = _kernels.pop(key, None) or _compile(general, key)
            break
        except Exception as error:
            # An error that stays when every size is a number is the caller's, and its message has real sizes.
            if pinned >= values.keys():
                raise
            # Pin the symbols that the error blames, or else those that are arguments themselves, or else all.
            blamed = error.symbols.intersection(values) if isinstance(error, SymbolicSize) else frozenset()
            passed = _symbols_in(general, lambda each: isinstance(each, SizeArgument))
            pinned |= blamed - pinned or passed - pinned or frozenset(values)
    remember(_pinned, form, pinned, MOST_KERNELS)
    return remember(_kernels, key, kernel, MOST_KERNELS), values


def _map_leaves(argument: Any, change: Callable[[Any], Any]) -> Any:
    is_branch = type(argument) in (list, tuple)
    return type(argument)(_map_leaves(each, change) for each in argument) if is_branch else change(argument)


def _leaves(argument: Any) -> list[Any]:
    found: list[Any] = []
    _map_leaves(argument, found.append)
    return found


def _symbols_in(request: Request, is_wanted: Callable[[Any], bool] = lambda argument: True) -> frozenset[Symbol]:
    sizes: list[Size] = []
    for argument in filter(is_wanted, _leaves(request.arguments)):
        if isinstance(argument, TensorArgument):
            sizes += [*argument.layout.shape, *argument.layout.stored, *argument.layout.strides]
        elif isinstance(argument, SizeArgument):
            sizes.append(argument.size)
    return dim.symbols_of(*sizes)


def _with_sizes(request: Request, change: Callable[[Size], Size]) -> Request:
    def changed(argument: Any) -> Any:
        if isinstance(argument, TensorArgument):
            return argument._replace(layout=argument.layout.with_sizes(change))
        return SizeArgument(change(argument.size)) if isinstance(argument, SizeArgument) else argument

    return request._replace(arguments=_map_leaves(request.arguments, changed))


def _compile(general: Request, key: _Key) -> Kernel:
    pins = dict(key[1])
    graph, kernel = _trace(_with_sizes(general, lambda size: dim.substitute(size, pins)))
    is_empty = all(x.size == 0 and dim.symbols_of(*x.shape) <= graph.input_symbols for x in graph.outputs.values())
    if is_empty and not graph.requirements:
        return kernel
    target = host_target()
    name = disk.key(torch.__version__, target, key) if disk.capacity() else None
    artifact = disk.fetch_or_build(
        name, lambda: Build(graph, target).artifact(), evicts=lambda: next(_stores) % _STORES_PER_EVICTION == 0
    )
    overwrites = bool(graph.traits.state) and artifact.manifest.state[0].in_place
    return replace(kernel, code=load(artifact), overwrites=overwrites, checks_data=checks_data(graph, artifact))


def _state(request: Request, inputs: Sequence[Value], outputs: Mapping[str, Value]) -> tuple[StateInfo, ...]:
    """A scatter into its own operand, such as a KV cache, is that of a session's state, and copies nothing."""
    if not request.is_in_place or len(outputs) != 1:
        return ()
    ((name, result),) = outputs.items()
    is_scatter = result.op is SCATTER and result.node.inputs[0] is inputs[0]
    return (StateInfo(str(inputs[0].name), name, tuple(range(result.rank))),) if is_scatter else ()


def _trace(request: Request) -> tuple[Graph, Kernel]:
    inputs: list[Value] = []

    def as_operand(argument: Any) -> Any:
        if isinstance(argument, TensorArgument | NumberArgument):
            shape = argument.layout.stored if isinstance(argument, TensorArgument) else ()
            inputs.append(stored_input(f"argument {len(inputs)}", shape, argument.dtype))
            view: Any = argument.layout.view if isinstance(argument, TensorArgument) else Weak
            return operand_in(inputs[-1], argument.dtype, view)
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
            outputs[f"result {len(results)}"], result = stored_output(each, stored.order, stored.dtype)
            results.append(result)
    given = dim.symbols_of(*(size for value in inputs for size in value.shape))
    missing = [symbol.dim for symbol in sorted(_symbols_in(request) - given, key=lambda symbol: symbol.name)]
    sizes = [ops.placeholder(str(size), [size], UINT8) for size in missing]
    graph = Graph([*sizes, *inputs], outputs, _traits=Traits(state=_state(request, inputs, outputs)))
    return graph, Kernel(None, len(missing), tuple(value.shape for value in graph.inputs), tuple(results), draws(graph))
