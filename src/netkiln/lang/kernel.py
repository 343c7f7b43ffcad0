"""A function while it is being written: its constants, control flow and calls.

Python's own loops and conditions run now, and so unroll. `k.loop` and `k.when` emit ones that run later.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, INT64, UINT8, DType
from netkiln.ir.dim import Call, Size, Symbol
from netkiln.lang.expr import Expr, llvm_type
from netkiln.lang.memory import Pointer, Variable
from netkiln.lang.sizes import SizeEmitter
from netkiln.lang.writer import Writer

if TYPE_CHECKING:
    from netkiln.lang.module import Function, Module

METADATA = """!0 = !{}
!1 = !{!"branch_weights", i32 1000, i32 1}
!2 = !{!"branch_weights", i32 1, i32 1000}
"""
_WEIGHTS = {None: "", True: ", !prof !1", False: ", !prof !2"}  # by whether a branch is likely


@functools.lru_cache(maxsize=4096)
def _integer_text(value: int, bits: int) -> str:
    half = 2 ** (bits - 1)
    return str((value + half) % (2 * half) - half)


class Kernel:
    def __init__(self, module: Module) -> None:
        self.module, self.target, self.writer = module, module.target, Writer()
        self.symbols: dict[Symbol, Expr] = {}
        self.find_symbol: Callable[[Symbol], Expr] = self.symbols.__getitem__  # for those that are not in `symbols`
        self.find_call: Callable[[Call], Expr | None] = lambda call: None  # a size that is computed elsewhere

    def constant(self, value: float, dtype: DType = INT64, lanes: int = 1) -> Expr:
        if dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
            with np.errstate(over="ignore"):
                text = f"0x{struct.pack('>d', dtype.type(value)).hex()}"  # a float32 too is spelled as a double
        else:
            assert not dtypes.is_narrow(dtype)
            text = _integer_text(int(value), 8 * dtype.itemsize)
        return Expr(self, text, dtype).splat(lanes)

    def lane_numbers(self, lanes: int, dtype: DType = INT64) -> Expr:
        if lanes == 1:
            return self.constant(0, dtype)
        return Expr(self, f"<{', '.join(self.constant(n, dtype).typed for n in range(lanes))}>", dtype, lanes)

    def size(self, size: Size | Expr) -> Expr:
        """The value of a size, as int64, from those of its symbols. It is a vector if any of them is."""
        return size if isinstance(size, Expr) else SizeEmitter(self).emit(size)

    def variable(self, initial: Expr | int) -> Variable:
        return Variable(self.size(initial))

    def stack(self, dtype: DType, count: int) -> Pointer:
        return Pointer(self, self.writer.allocate(f"[{count * dtype.itemsize} x i8], align 64"), dtype)

    def pointer(self, address: Expr, dtype: DType = UINT8) -> Pointer:
        return Pointer(self, address.converted("inttoptr", "ptr"), dtype)

    def global_pointer(self, symbol: str, dtype: DType = UINT8) -> Pointer:
        return Pointer(self, symbol, dtype)

    def at_start(self) -> AbstractContextManager[None]:
        """Emits straight-line code at the function's start, where its results reach every later place."""
        return self.writer.in_prologue()

    @contextmanager
    def loop(self, stop: Size | Expr, start: Size | Expr = 0, step: int = 1) -> Iterator[Expr]:
        """`for index in range(start, stop, step)`, with a positive step."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield self.constant(start)
            return
        end, index = self.size(stop), self.variable(self.size(start))
        with self.loop_while(lambda: index.value < end):
            now = index.value
            yield now
            index.value = now.computed(f"add nsw {now.typed}, {step}")

    @contextmanager
    def loop_while(self, condition: Callable[[], Expr]) -> Iterator[None]:
        writer = self.writer
        test, body, after = writer.name(), writer.name(), writer.name()
        writer.start_block(test)
        writer.end_block(f"br {condition().typed}, label %{body}, label %{after}")
        writer.start_block(body)
        with writer.perhaps():
            yield
        writer.end_block(f"br label %{test}")
        writer.start_block(after)

    @contextmanager
    def when(self, condition: Expr, likely: bool | None = None) -> Iterator[None]:
        assert condition.dtype == BOOL and condition.lanes == 1
        writer = self.writer
        body, after = writer.name(), writer.name()
        writer.end_block(f"br {condition.typed}, label %{body}, label %{after}{_WEIGHTS[likely]}")
        writer.start_block(body)
        with writer.perhaps():
            yield
        writer.start_block(after)

    def branch(self, condition: Expr) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """Two blocks to enter in turn: the one for true, and the one for false."""
        writer = self.writer
        first, second, after = writer.name(), writer.name(), writer.name()

        @contextmanager
        def block(label: str) -> Iterator[None]:
            assert writer.is_open == (label == first), "the blocks come in turn"
            if label == first:
                writer.end_block(f"br {condition.typed}, label %{first}, label %{second}")
            writer.start_block(label)
            with writer.perhaps():
                yield
            if writer.is_open:
                writer.end_block(f"br label %{after}")
            if label == second:
                writer.start_block(after)

        return block(first), block(second)

    def call(self, callee: Function | Pointer | str, *arguments: Expr | Pointer, returns: DType | None = None) -> Expr:
        """Calls a function of this module, one at an address, or one of the C library by name."""
        operands = [argument.typed for argument in arguments]
        returns = returns if isinstance(callee, Pointer | str) else callee.returns
        type = "void" if returns is None else llvm_type(returns)
        if isinstance(callee, str):
            result = self.call_raw(callee, type, operands)
        else:
            result = self._call(callee.value, type, operands)
        return Expr(self, result, BOOL if returns is None else returns)

    def call_raw(self, name: str, returns: str, operands: Sequence[str], is_pure: bool = False) -> str:
        self.module.declare(name, returns, operands)
        return self._call(f"@{name}", returns, operands, is_pure)

    def _call(self, callee: str, returns: str, operands: Sequence[str], is_pure: bool = False) -> str:
        instruction = f"call {returns} {callee}({', '.join(operands)})"
        if returns == "void":
            self.writer.do(instruction)
            return "poison"
        return self.writer.compute(instruction) if is_pure else self.writer.get(instruction)

    def pause(self) -> None:
        """Tells the CPU that this is a busy wait."""
        if self.target.architecture == "x86_64":
            self.call_raw("llvm.x86.sse2.pause", "void", [])
        elif self.target.architecture == "aarch64":
            self.call_raw("llvm.aarch64.hint", "void", ["i32 1"])

    def leave(self, result: Expr | None = None) -> None:
        """Returns from the function. It must be the last thing in its block."""
        self.writer.end_block(f"ret {'void' if result is None else result.typed}")

    def close(self) -> str:
        """The function's body."""
        if self.writer.is_open:
            self.leave()
        return f"{{\n{self.writer.text()}\n}}"
