"""The table of ONNX operators. Each is a function whose signature is its schema."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, TypeAlias, TypeVar, Union, get_args, get_origin

from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.ir import Value

Convert = TypeVar("Convert", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's operators


class Empty:
    """An optional that holds nothing. One that holds something is just that thing."""


# What an ONNX name stands for while a model is imported. A sequence is a list, so its length is always known.
Item: TypeAlias = Value | list[Value] | Empty


@dataclass(frozen=True)
class Body:
    """A subgraph. Each `run(*inputs)` adds its nodes to the graph that is being built, and returns its outputs."""

    run: Callable[..., list[Item]]
    input_ranks: tuple[int, ...]  # as declared, and 0 where they are not
    output_count: int


def tensors(items: Sequence[Item]) -> list[Value]:
    values = [item for item in items if isinstance(item, Value)]
    if len(values) != len(items):
        raise UnsupportedError("its subgraph gives a sequence or an optional where only a tensor is supported")
    return values


class Converter:
    def __init__(self, since: int, function: Callable[..., Any]) -> None:
        self.since, self.function = since, function
        self.signature = inspect.signature(function, eval_str=True)
        parameters = self.signature.parameters.values()
        self._keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
        self._takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._input_classes = {
            each.name: _classes_in(each.annotation)
            for each in parameters
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.VAR_POSITIONAL)
        }

    def __call__(self, inputs: Sequence[Item | None], attributes: Mapping[str, Any], context: Mapping[str, Any]) -> Any:
        if not self._takes_any_keyword and (unknown := attributes.keys() - self._keywords):
            raise UnsupportedError(f"the attribute '{min(unknown)}' is not supported")
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        asked = {name: value for name, value in context.items() if name in self._keywords}
        try:
            call = self.signature.bind(*given, **attributes, **asked)
        except TypeError as error:
            raise ModelError(f"its inputs or attributes are wrong: {error}") from None
        for name in self._input_classes.keys() & call.arguments.keys():
            self._check_input(name, call.arguments[name])
        try:
            return self.function(*call.args, **call.kwargs)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # Converters are written for valid nodes. This is how they fail on a wrong rank or a list that is too short.
            types = ", ".join(str(item.type) for item in given if isinstance(item, Value))
            raise ModelError(f"its attributes and its inputs ({types}) do not fit together: {error}") from error

    def _check_input(self, name: str, argument: object) -> None:
        for item in argument if isinstance(argument, tuple) else [argument]:
            if not isinstance(item, self._input_classes[name]):
                kind = "a tensor" if isinstance(item, Value) else "a sequence" if isinstance(item, list) else "missing"
                raise ModelError(f"its input '{name}' cannot be {kind}")


def _classes_in(annotation: Any) -> tuple[type, ...]:
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return tuple(
        object if member in (Any, inspect.Parameter.empty) else get_origin(member) or member for member in members
    )


CONVERTERS: dict[tuple[str, str], list[Converter]] = defaultdict(list)
USERS_CONVERTERS: dict[tuple[str, str], list[Converter]] = defaultdict(list)  # from `netkiln.extend`


def add_version(versions: list[Converter], converter: Converter) -> None:
    others = (each for each in versions if each.since != converter.since)
    versions[:] = sorted([converter, *others], key=lambda each: -each.since)


def onnx_op(since: int = 1, *, domain: str = "", name: str | None = None) -> Callable[[Convert], Convert]:
    """Registers a function as the operator of its name, from opset `since` until the next one that is registered.

    Positional parameters are the inputs, with None for one that is left out, and keyword parameters are the
    attributes: numbers, strings, tuples of them, arrays and `Body`s.

    Two more keywords can be asked for: `opset`, and `outputs`, a bool for each output that says whether the model
    names it. The function returns a value, or a tuple for several outputs. A suffix such as `_11` on its name
    tells the versions of one operator apart.
    """

    def register(function: Convert) -> Convert:
        add_version(CONVERTERS[domain, name or re.sub(r"_\d+$", "", function.__name__)], Converter(since, function))
        return function

    return register


def with_attributes_of(source: Callable[..., Any]) -> Callable[[Convert], Convert]:
    """Declares that a function's `**attributes` are the keywords of `source`, so that any other is refused."""

    def declare(function: Convert) -> Convert:
        own = inspect.signature(function, eval_str=True).parameters.values()
        parameters = [each for each in own if each.kind is not each.VAR_KEYWORD]
        parameters += [each for each in inspect.signature(source).parameters.values() if each.kind is each.KEYWORD_ONLY]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return function

    return declare


def find_converter(domain: str, op_type: str, opset: int) -> Converter | None:
    versions = *USERS_CONVERTERS.get((domain, op_type), ()), *CONVERTERS.get((domain, op_type), ())
    return next((each for each in versions if each.since <= opset), None)


def is_users(converter: Converter) -> bool:
    return any(converter in versions for versions in USERS_CONVERTERS.values())
