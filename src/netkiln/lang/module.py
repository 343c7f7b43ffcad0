"""A set of functions for one target."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from netkiln.base.dtypes import Array, DType
from netkiln.lang.expr import Expr, llvm_type
from netkiln.lang.kernel import METADATA, Kernel
from netkiln.lang.memory import Pointer
from netkiln.lang.target import Target

_GLOBAL = re.compile(r"@[\w.]+")


@dataclass(frozen=True)
class PointerTo:
    dtype: DType


Parameters: TypeAlias = Sequence[DType | PointerTo]


@dataclass(frozen=True)
class Function:
    value: str
    returns: DType | None


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._named: dict[Hashable, str] = {}
        self._declarations: dict[str, str] = {}  # what a text that uses each name has to hold
        self._definitions: dict[str, str] = {}  # of functions, after their linkage
        self._exported: set[str] = set()

    def function(
        self,
        name: str,
        parameters: Parameters,
        write: Callable[..., None],
        *,
        returns: DType | None = None,
        key: Hashable = None,
        exported: bool = False,
        is_cold: bool = False,
    ) -> Function:
        """The function that `write(k, *parameters)` emits. It is written once for each `name` and `key`.

        One that `is_cold` has no loop worth the optimiser's time.
        """
        if (name, key) not in self._named:
            symbol = self._named[name, key] = f"@{name}" if exported else f"@{name}_{len(self._named)}"
            k = Kernel(self)
            arguments = [
                Pointer(k, f"%a{n}", each.dtype) if isinstance(each, PointerTo) else Expr(k, f"%a{n}", each)
                for n, each in enumerate(parameters)
            ]
            result = "void" if returns is None else llvm_type(returns)
            head = f"{result} {symbol}({', '.join(each.typed for each in arguments)}) noinline nounwind"
            head += " optnone" if is_cold else ""
            write(k, *arguments)
            self._declarations[symbol], self._definitions[symbol] = f"declare hidden {head}", f"{head} {k.close()}"
            self._exported.update([symbol] if exported else [])
        return Function(self._named[name, key], returns)

    def declare(self, name: str, returns: str, operands: Sequence[str]) -> None:
        """A function of LLVM or of the C library, by the operands of a call."""
        if (symbol := f"@{name}") not in self._declarations:
            types = (each[: each.index(">") + 1] if each[0] == "<" else each.split()[0] for each in operands)
            self._declarations[symbol] = f"declare {returns} {symbol}({', '.join(types)})"

    def table(self, entries: Array) -> str:
        """A constant array, for `Kernel.global_pointer`."""
        data = entries.astype(entries.dtype.newbyteorder(">" if self.target.big_endian else "<")).tobytes()
        escaped = "\\" + data.hex("\\") if data else ""
        return self._constant(f'[{len(data)} x i8] c"{escaped}"')

    def function_table(self, functions: Sequence[Function]) -> str:
        """A constant array of words: the addresses of `functions`."""
        return self._constant(f"[{len(functions)} x ptr] [{', '.join(f'ptr {each.value}' for each in functions)}]")

    def _constant(self, contents: str) -> str:
        if contents not in self._named:
            symbol = self._named[contents] = f"@table_{len(self._named)}"
            self._declarations[symbol] = f"{symbol} = private constant {contents}, align 64"
        return self._named[contents]

    def text(self) -> str:
        """As LLVM IR."""
        return self._text(list(self._definitions), "internal")

    def parts(self, length: int) -> list[str]:
        """As pieces of LLVM IR of about that length, or of one longer function. They share hidden symbols."""
        groups: list[list[str]] = []
        room = 0
        for symbol, definition in self._definitions.items():
            if len(definition) > room:
                groups.append([])
                room = length
            groups[-1].append(symbol)
            room -= len(definition)
        return [self._text(group, "hidden") for group in groups] if len(groups) > 1 else [self.text()]

    def _text(self, symbols: Sequence[str], linkage: str) -> str:
        pieces = [f"define {'' if each in self._exported else linkage} {self._definitions[each]}" for each in symbols]
        seen = set(symbols)
        for piece in pieces:  # which grows, since a table may name functions
            used = [each for each in dict.fromkeys(_GLOBAL.findall(piece)) if each not in seen]
            seen.update(used)
            pieces += [self._declarations[each] for each in used]
        return "\n".join([*pieces, METADATA])
