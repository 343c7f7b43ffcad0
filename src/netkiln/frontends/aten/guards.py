"""What an exported program assumes of its inputs' sizes, beside their ranges. PyTorch keeps that as Python source."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._sympy import functions

from netkiln.frontends.aten.expressions import Expression
from netkiln.frontends.aten.symbols import expression_of


def _true_divide(a: Expression, b: Expression) -> Expression:
    return (functions.IntTrueDiv if a.is_integer and b.is_integer else functions.FloatTrueDiv)(a, b)


_OPERATORS: dict[object, Callable[..., Expression]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Div: _true_divide,
    ast.FloorDiv: functions.FloorDiv,
    ast.Mod: functions.PythonMod,
    ast.BitAnd: functions.BitwiseFn_bitwise_and,
    ast.BitOr: functions.BitwiseFn_bitwise_or,
    ast.BitXor: functions.BitwiseFn_bitwise_xor,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Not: sympy.Not,
    "abs": sympy.Abs,
    "max": functions.Max,
    "min": functions.Min,
    "round": functions.RoundToInt,
    "float": functions.ToFloat,
    "torch.sym_float": functions.ToFloat,
    "math.trunc": functions.TruncToInt,
    "math.floor": functions.FloorToInt,
    "math.ceil": functions.CeilToInt,
}


def assumptions(program: ExportedProgram, examples: Mapping[str, Any]) -> Iterator[tuple[Expression, str]]:
    """Each condition, and its text. Those on anything but sizes, such as strides, do not concern a dense array."""
    for source in dict.fromkeys(program._guards_code):
        with suppress(LookupError):
            yield _parse(ast.parse(source, mode="eval").body, examples), source


def _parse(node: ast.expr, examples: Mapping[str, Any]) -> Expression:
    match node:
        case ast.Constant(int() | float() as number):
            return expression_of(number)
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
            return expression_of(_input(tensor, examples).shape[axis])
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            function, parts = _OPERATORS[type(op)], [left, right]
        case ast.UnaryOp(unary, operand):
            function, parts = _OPERATORS[type(unary)], [operand]
        case ast.BoolOp(connective, parts):
            function = _OPERATORS[type(connective)]
        case ast.Call(name, parts):
            function = _OPERATORS[ast.unparse(name)]
        case _:
            if not isinstance(number := _input(node, examples), int | torch.SymInt):
                raise LookupError("it is not a size")
            return expression_of(number)
    return function(*(_parse(part, examples) for part in parts))


def _input(node: ast.expr, examples: Mapping[str, Any]) -> Any:
    """PyTorch names an input after its path, such as `L['batch']['ids']`."""
    path: list[str] = []
    while isinstance(node, ast.Subscript | ast.Attribute):
        key = node.attr if isinstance(node, ast.Attribute) else getattr(node.slice, "value", "")
        path.insert(0, re.sub(r"\W", "_", str(key)).lower())
        node = node.value
    if path[:1] == ["flat_args"]:
        return list(examples.values())[int(path[1])]
    name = "_".join(path)
    return examples[name if name in examples else "_".join(path[1:])]  # the rest, for one of `**kwargs`
