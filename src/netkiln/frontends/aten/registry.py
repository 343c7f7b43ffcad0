"""The table from ATen operators to `ops`. Each entry is a function whose signature is the operator's schema."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar, get_args

import torch
from torch._ops import OpOverload

from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.frontends.aten.complex_numbers import is_complex, lower_complex
from netkiln.frontends.aten.dtypes import Weak
from netkiln.frontends.aten.errors import Invalid, Missing, SymbolicSize
from netkiln.ir.types import checking_indices

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

# A graph has one device and one source of random numbers, and its values have no layout.
_IGNORED = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking", "generator"})
_ENTRIES: dict[str, Callable[..., Any]] = {}


def aten_op(*names: str) -> Callable[[Lowering], Lowering]:
    """Registers a function for overloads ("add.Tensor"), whole operators ("add") or others' ("prims::add").

    It takes a `Value` for a tensor, or a number where PyTorch wrapped one, a `Size` for a SymInt, and the rest as
    PyTorch gives it. What the schema allows by position comes by position. A parameter annotated as `Scalar` or
    `Operand` must also take a `Weak`.
    """

    def register(function: Lowering) -> Lowering:
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            assert qualified not in _ENTRIES, f"{name} is registered twice"
            _ENTRIES[qualified] = function
        return function

    return register


@functools.cache
def _table() -> Mapping[str, Callable[..., Any]]:
    importlib.import_module("netkiln.frontends.aten.operators")
    return _ENTRIES


def overloads_of(name: str) -> list[OpOverload]:
    """The overloads that PyTorch's dispatcher has of an operator, such as "aten::add"."""
    namespace, operator = name.split("::")
    packet = getattr(getattr(torch.ops, namespace), operator, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else []
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())]


def _entry(op: OpOverload) -> Callable[..., Any] | None:
    schema = op._schema
    if exact := _table().get(f"{schema.name}.{op._overloadname}"):
        return exact
    return None if schema.is_mutable else _table().get(schema.name)


def supports(op: OpOverload) -> bool:
    """Whether `op` has an entry. It may still refuse a type or an option."""
    return _entry(op) is not None


def supported() -> list[OpOverload]:
    """Every overload that has an entry."""
    names = dict.fromkeys(name.partition(".")[0] for name in _table())
    return [op for name in names for op in overloads_of(name) if supports(op)]


def lower(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Applies a functional overload. The result is a `Value`, a number, a `Size`, a `Weak`, or a sequence of them."""
    entry = _entry(op)
    if entry is None:
        raise Missing(f"netkiln lacks the operator {op}")
    if kwargs.get("layout") not in (None, torch.strided):
        raise Missing(f"{op}: the layout {kwargs['layout']} is not supported")
    if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
        raise Missing(f"{op}: a generator of its own is not supported")
    positional, keywords = _arrange(op, args, kwargs)
    try:
        # For shapes that do not fit, too, PyTorch's indexing operators blame the indices.
        with checking_indices() if "index" in op._schema.name else nullcontext():
            if any(map(is_complex, (*positional, *keywords.values()))):
                return lower_complex(op, entry, positional, keywords)
            return entry(*positional, **keywords)
    except SymbolicSize as error:
        raise SymbolicSize(f"{op}: {error}", error.symbols) from None
    except (UnsupportedError, NotImplementedError) as error:
        raise Missing(f"{op}: {error}") from None
    except ModelError as error:
        raise (type(error) if isinstance(error, IndexError) else Invalid)(f"{op}: {error}") from None


def _arrange(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    keywords = {name: argument for name, argument in kwargs.items() if name not in _IGNORED}
    parameters = [each for each in op._schema.arguments if not each.kwarg_only]
    positional = [argument for each, argument in zip(parameters, args, strict=False) if each.name not in _IGNORED]
    rest = [each for each in parameters[len(args) :] if each.name not in _IGNORED]
    while any(each.name in keywords for each in rest):
        each = rest.pop(0)
        positional.append(keywords.pop(each.name, each.default_value))
    return positional, keywords


@functools.cache
def weak_arguments(op: OpOverload) -> frozenset[str]:
    """The names, in `op`'s schema, of the arguments whose numbers may be given as `Weak`s."""
    entry = _entry(op)
    if entry is None:
        return frozenset()
    parameters = inspect.signature(entry).parameters
    in_order, names = iter(parameters.values()), set()
    for argument in op._schema.arguments:
        if argument.name not in _IGNORED:
            parameter = parameters.get(argument.name) if argument.kwarg_only else next(in_order, None)
            if parameter is not None and Weak in get_args(parameter.annotation):
                names.add(argument.name)
    return frozenset(names)


@functools.cache
def functional_of(op: OpOverload) -> OpOverload | None:
    """The overload that returns what an in-place or `out=` overload writes. It takes the same arguments but the outs.

    A functional overload gives itself. A factory's `out=` overload has no `dtype`: pass the out's.
    """
    schema = op._schema
    if not schema.is_mutable:
        return op
    name = schema.name
    if name.startswith("aten::__i") and name.endswith("__"):
        name = name.replace("__i", "__", 1)
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    candidates = overloads_of(f"{name}_functional") + overloads_of(name)
    for optional in (frozenset(), _IGNORED | {"dtype"}):
        for each in candidates:
            if not each._schema.is_mutable and _inputs(each, optional) == _inputs(op, optional):
                return each
    return None


def _inputs(op: OpOverload, optional: frozenset[str]) -> list[tuple[str, bool]]:
    arguments = [each for each in op._schema.arguments if not each.is_out and each.name not in optional]
    return [(str(each.type), each.kwarg_only) for each in arguments]
