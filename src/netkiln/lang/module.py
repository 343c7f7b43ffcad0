"""A set of functions for one target."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from netkiln.base.dtypes import Array, DType
from netkiln.lang.expr import Expr, llvm_type
from netkiln.lang.kernel import Kernel
from netkiln.lang.memory import POINTER, Pointer
from netkiln.lang.target import Target


@dataclass(frozen=True)
class PointerTo:
    dtype: DType


Parameters: TypeAlias = Sequence[DType | PointerTo]


@dataclass(frozen=True)
class Function:
    value: Any


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._module = ir.Module()
        self._defined: dict[Hashable, Any] = {}

    def function(
        self,
        name: str,
        parameters: Parameters,
        write: Callable[..., None],
        *,
        returns: DType | None = None,
        key: Hashable = None,
        exported: bool = False,
    ) -> Function:
        """The function that `write(k, *parameters)` emits. It is written once for each `name` and `key`."""
        if (name, key) not in self._defined:
            types = [POINTER if isinstance(each, PointerTo) else llvm_type(each) for each in parameters]
            signature = ir.FunctionType(ir.VoidType() if returns is None else llvm_type(returns), types)
            function = ir.Function(self._module, signature, name if exported else f"{name}_{len(self._defined)}")
            self._defined[name, key] = function
            function.linkage = "" if exported else "internal"
            function.attributes.add("nounwind")
            function.attributes.add("noinline")
            k = Kernel(self, function)
            arguments = [
                Pointer(k, value, each.dtype) if isinstance(each, PointerTo) else Expr(k, value, each)
                for value, each in zip(function.args, parameters, strict=True)
            ]
            write(k, *arguments)
            k.close()
        return Function(self._defined[name, key])

    def table(self, entries: Array) -> Any:
        """A constant array, for `Kernel.global_pointer`."""
        data = entries.astype(entries.dtype.newbyteorder(">" if self.target.big_endian else "<")).tobytes()
        return self._constant(data, ir.Constant(ir.ArrayType(ir.IntType(8), len(data)), bytearray(data)))

    def function_table(self, functions: Sequence[Function]) -> Any:
        """A constant array of words: the addresses of `functions`."""
        text = ", ".join(f"ptr {function.value.get_reference()}" for function in functions)
        return self._constant(text, ir.FormattedConstant(ir.ArrayType(POINTER, len(functions)), f"[{text}]"))

    def _constant(self, key: Hashable, contents: Any) -> Any:
        if key not in self._defined:
            variable = ir.GlobalVariable(self._module, contents.type, f"table_{len(self._defined)}")
            variable.initializer, variable.global_constant = contents, True
            variable.linkage, variable.align = "private", 64
            self._defined[key] = variable
        return self._defined[key]

    def text(self, data_layout: str) -> str:
        """As LLVM IR."""
        self._module.triple, self._module.data_layout = self.target.triple, data_layout
        return str(self._module)
