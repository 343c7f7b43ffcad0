"""The kernel language: typed scalars, vectors, pointers and loops, which become an object file for a target."""

from netkiln.lang.expr import Expr, greater_of, lesser_of, multiply_add, select
from netkiln.lang.kernel import Kernel
from netkiln.lang.memory import Pointer, Variable
from netkiln.lang.module import Function, Module, Parameters, PointerTo
from netkiln.lang.target import Target

__all__ = [
    "Expr",
    "Function",
    "Kernel",
    "Module",
    "Parameters",
    "Pointer",
    "PointerTo",
    "Target",
    "Variable",
    "greater_of",
    "lesser_of",
    "multiply_add",
    "select",
]
