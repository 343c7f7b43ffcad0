"""Declares the operators of `torch.ops.netkiln`. The shapes of their results and their gradients follow from a graph.

That is enough to load a program that uses them. `netkiln.torch.fused` adds their kernels.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from netkiln import ops
from netkiln.base import dtypes
from netkiln.frontends.aten.dtypes import from_torch, to_torch
from netkiln.frontends.aten.registry import aten_op, lower
from netkiln.ir import Size, Symbol, Value, dim
from netkiln.ops.dynamic import with_shape
from netkiln.ops.gradients import pull_back

LIBRARY = torch.library.Library("netkiln", "DEF")
NAMES: list[str] = []
DIFFERENTIABLE: list[str] = []  # each has an operator `_NAME_gradients`

Entry = Callable[..., Any]
Gradients = Callable[..., Mapping[str, Value]]  # by name, from the first result's gradient and the arguments

_ON_SIZES: dict[str, Callable[..., Any]] = {"floordiv": lambda a, b: a // b, "min": torch.sym_min, "max": torch.sym_max}


def declare(schema: str) -> Callable[[Entry], Entry]:
    """Makes a function the entry of a new operator, as `aten_op` does for one that exists."""

    def register(entry: Entry) -> Entry:
        name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        NAMES.append(name)
        aten_op(f"netkiln::{name}")(entry)
        torch.library.register_fake(f"netkiln::{name}", functools.partial(_without_data, name), lib=LIBRARY)
        return entry

    return register


def define(schema: str, function: Entry, gradients: Gradients | bool = False) -> None:
    """For a `function` of `ops`, which gets every argument by position. If `gradients` is true, they are derived."""
    parsed = torch._C.parse_schema(schema)
    names, defaults = [each.name for each in parsed.arguments], [each.default_value for each in parsed.arguments]

    def completed(args: Sequence[Any]) -> list[Any]:
        return [from_torch(each) if isinstance(each, torch.dtype) else each for each in (*args, *defaults[len(args) :])]

    def backward(gradient: Value, wanted: Sequence[bool], *args: Any) -> list[Value]:
        given = dict(zip(names, completed(args), strict=True))
        asked = [name for name, is_wanted in zip(names, wanted, strict=False) if is_wanted]
        found = (
            gradients(gradient, *given.values()) if callable(gradients) else _derive(function, gradient, given, asked)
        )
        return [ops.cast(found[name], given[name].dtype) for name in asked]

    declare(schema)(lambda *args: function(*completed(args)))
    if gradients:
        parameters = schema[schema.index("(") + 1 : schema.rindex(") ->")]
        declare(f"_{parsed.name}_gradients(Tensor dy, bool[] wanted, {parameters}) -> Tensor[]")(backward)
        DIFFERENTIABLE.append(parsed.name)


def _derive(function: Entry, gradient: Value, given: Mapping[str, Any], asked: Sequence[str]) -> dict[str, Value]:
    """Narrow floats are widened first, so that sums of gradients round once."""

    def widened(x: Any) -> Any:
        is_float = isinstance(x, Value) and dtypes.is_float(x.dtype)
        return ops.cast(x, dtypes.arithmetic_dtype(x.dtype)) if is_float else x

    wide = {name: widened(each) for name, each in given.items()}

    def first_result(*values: Value) -> Value:
        results = function(*(wide | dict(zip(asked, values, strict=True))).values())
        return results if isinstance(results, Value) else results[0]

    inputs = [wide[name] for name in asked]
    like = first_result(*inputs)
    gradient = ops.cast(with_shape(gradient, like.shape, "the gradient"), like.dtype)
    return dict(zip(asked, pull_back(first_result, inputs, gradient), strict=True))


def _without_data(name: str, *args: Any, **kwargs: Any) -> Any:
    """Lowers the operator, with a symbol for each of PyTorch's symbolic sizes."""
    symbols: dict[Any, Symbol] = {}
    sizes: dict[Symbol, torch.SymInt] = {}

    def ours(x: Any) -> Any:
        if isinstance(x, Tensor):
            return ops.placeholder("an argument", map(ours, x.shape), from_torch(x.dtype))
        if not isinstance(x, torch.SymInt | torch.SymFloat):
            return x
        if isinstance(x, torch.SymFloat) or x.node.expr.is_Integer:
            return float(x) if isinstance(x, torch.SymFloat) else int(x)
        symbol = symbols.setdefault(x.node.expr, Symbol(str(x), 2))
        sizes[symbol] = x
        return symbol.dim

    def theirs(size: Size) -> Any:
        def of_atom(atom: Any) -> Any:
            if isinstance(atom, Symbol):
                return sizes[atom]
            return functools.reduce(_ON_SIZES[atom.function], map(theirs, atom.arguments))

        return sum(math.prod(map(of_atom, atoms)) * factor for atoms, factor in dim.terms_of(size).items())

    results = lower(getattr(torch.ops.netkiln, name).default, *tree_map(ours, (args, kwargs)))
    results = results if isinstance(results, Value | list) else tuple(results)
    return tree_map_only(
        Value, lambda x: args[0].new_empty(list(map(theirs, x.shape)), dtype=to_torch(x.dtype)), results
    )
