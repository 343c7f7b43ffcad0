"""The table of torch_npu's operators, and what their adapters share."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

import torch
from torch import Tensor

from netkiln.frontends.aten.errors import Invalid, Missing

Adapter = TypeVar("Adapter", bound=Callable[..., Any])
Choice = TypeVar("Choice")
Maybe = Tensor | None
Ints = Sequence[int] | None
Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]
Four = tuple[Tensor, Tensor, Tensor, Tensor]
Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]

OPERATORS: dict[str, Callable[..., Any]] = {}
NOTHING = cast(Tensor, None)  # a result that was not asked for, which a schema calls a tensor all the same

_LIBRARY = torch.library.Library("npu", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {Tensor: "Tensor", torch.dtype: "ScalarType", int: "SymInt", None: "()"}
_SCHEMA_TYPES |= {each: each.__name__ for each in (bool, float, str)}
# A type may come as a number: PyTorch's own for it, or Ascend's plus 256.
_NUMBERED: dict[Any, torch.dtype] = {
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    15: torch.bfloat16,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
    291: torch.float8_e5m2,
    292: torch.float8_e4m3fn,
    torch.qint8: torch.int8,
    torch.quint8: torch.uint8,
    torch.qint32: torch.int32,
}


def _schema_type(annotation: Any) -> str:
    parts = [_schema_type(each) for each in get_args(annotation) if each is not NoneType]
    if not parts:
        return _SCHEMA_TYPES[annotation]
    if get_origin(annotation) is tuple:
        return f"({', '.join(parts)})"
    return parts[0] + ("?" if isinstance(annotation, UnionType) else "[]")


def _schema(adapter: Callable[..., Any], written: Sequence[str]) -> str:
    """PyTorch's `infer_schema` knows no optional list of tensors."""
    signature, parts = inspect.signature(adapter), []
    for name, each in signature.parameters.items():
        if each.kind is each.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        type = _schema_type(each.annotation)
        type = type.replace("Tensor", f"Tensor(a{written.index(name)}!)") if name in written else type
        default = "" if each.default is each.empty else f"={each.default!r}"
        parts.append(f"{type} {name}{default}")
    return f"({', '.join(parts)}) -> {_schema_type(signature.return_annotation)}"


def _refusing_other_options(adapter: Callable[..., Any]) -> Callable[..., Any]:
    """torch_npu's signatures keep growing, and callers pass None for the options that they do not use."""
    known = frozenset(inspect.signature(adapter).parameters)

    @functools.wraps(adapter)
    def call(*args: Any, **options: Any) -> Any:
        refuse(**{name: value for name, value in options.items() if name not in known})
        return adapter(*args, **{name: value for name, value in options.items() if name in known})

    return call


def writing(*written: str) -> Callable[[Adapter], Adapter]:
    """Offers a function as `torch_npu.NAME` and `torch.ops.npu.NAME`. Its annotations are its schema."""

    def register(adapter: Adapter) -> Adapter:
        name = adapter.__name__
        _LIBRARY.define(name + _schema(adapter, written))
        _LIBRARY.impl(name, adapter, "CompositeImplicitAutograd")
        OPERATORS[name] = _refusing_other_options(adapter)
        return adapter

    return register


def operator(adapter: Adapter) -> Adapter:
    return writing()(adapter)


def refuse(**options: object) -> None:
    """For the options that have no adapter, each of which must be None, False or 0."""
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise Missing(f"netkiln compat does not provide this operator's option {name}")


def choose(name: str, given: Any, choices: Mapping[Any, Choice]) -> Choice:
    if given not in choices:
        raise Invalid(f"{name} is {' or '.join(map(repr, choices))}, not {given!r}")
    return choices[given]


def type_of(given: Any, default: torch.dtype) -> torch.dtype:
    if given is None:
        return default
    if given not in _NUMBERED and not isinstance(given, torch.dtype):
        raise Missing(f"the type {given} exists only on an NPU")
    return _NUMBERED.get(given, given)


def levels_of(given: Any) -> tuple[torch.dtype, bool]:
    """The type to quantize to, and whether that is int4 in its place."""
    return (torch.int8, True) if given == torch.quint4x2 else (type_of(given, torch.int8), False)


def integers(numbers: Sequence[int] | Tensor, like: Tensor) -> Tensor:
    return torch.as_tensor(numbers, dtype=torch.int64, device=like.device)
