"""A function while it is being written: its constants, control flow and calls.

Python's own loops and conditions run now, and so unroll. `k.loop` and `k.when` emit ones that run later.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir

from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, INT64, UINT8, DType
from netkiln.ir.dim import Call, Size, Symbol
from netkiln.lang.expr import Expr, llvm_type
from netkiln.lang.memory import POINTER, Pointer, Variable
from netkiln.lang.sizes import SizeEmitter

if TYPE_CHECKING:
    from netkiln.lang.module import Function, Module


class Kernel:
    def __init__(self, module: Module, function: Any) -> None:
        self.module, self.target = module, module.target
        # The first block stays open, for stack slots and for what is computed once.
        self._prologue = ir.IRBuilder(function.append_basic_block())
        self._first = function.append_basic_block()
        self.builder = ir.IRBuilder(self._first)
        self.symbols: dict[Symbol, Expr] = {}
        self.find_symbol: Callable[[Symbol], Expr] = self.symbols.__getitem__  # for those that are not in `symbols`
        self.find_call: Callable[[Call], Expr | None] = lambda call: None  # a size that is computed elsewhere

    def constant(self, value: float, dtype: DType = INT64, lanes: int = 1) -> Expr:
        if dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
            with np.errstate(over="ignore"):
                number: float = float(dtype.type(value))
        else:
            assert not dtypes.is_narrow(dtype)
            half = 2 ** (8 * dtype.itemsize - 1)
            number = (int(value) + half) % (2 * half) - half
        return Expr(self, ir.Constant(llvm_type(dtype), number), dtype).splat(lanes)

    def lane_numbers(self, lanes: int, dtype: DType = INT64) -> Expr:
        if lanes == 1:
            return self.constant(0, dtype)
        return Expr(self, llvm_type(dtype, lanes)(list(range(lanes))), dtype, lanes)

    def size(self, size: Size | Expr) -> Expr:
        """The value of a size, as int64, from those of its symbols. It is a vector if any of them is."""
        return size if isinstance(size, Expr) else SizeEmitter(self).emit(size)

    def variable(self, initial: Expr | int) -> Variable:
        return Variable(self.size(initial))

    def allocate(self, type: Any) -> Any:
        slot = self._prologue.alloca(type)
        slot.type = POINTER
        return slot

    def stack(self, dtype: DType, count: int) -> Pointer:
        slot = self.allocate(ir.ArrayType(ir.IntType(8), count * dtype.itemsize))
        slot.align = 64
        return Pointer(self, slot, dtype)

    def pointer(self, address: Expr, dtype: DType = UINT8) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.value, POINTER), dtype)

    def global_pointer(self, symbol: Any, dtype: DType = UINT8) -> Pointer:
        return Pointer(self, self.builder.bitcast(symbol, POINTER), dtype)

    @contextmanager
    def at_start(self) -> Iterator[None]:
        """Emits straight-line code at the function's start, where its results reach every later place."""
        builder, self.builder = self.builder, self._prologue
        yield
        self.builder = builder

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
            index.value = now.with_value(self.builder.add(now.value, self.constant(step).value, flags=["nsw"]))

    @contextmanager
    def loop_while(self, condition: Callable[[], Expr]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().value, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Expr, likely: bool | None = None) -> Iterator[None]:
        assert condition.dtype == BOOL and condition.lanes == 1
        body, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        branch = self.builder.cbranch(condition.value, body, after)
        if likely is not None:
            branch.set_weights([1000, 1] if likely else [1, 1000])
        self.builder.position_at_end(body)
        yield
        if not self.builder.block.is_terminated:
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def branch(self, condition: Expr) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """Two blocks to enter in turn: the one for true, and the one for false."""
        return self.when(condition), self.when(~condition)

    def call(self, callee: Function | Pointer | str, *arguments: Expr | Pointer, returns: DType | None = None) -> Expr:
        """Calls a function of this module, one at an address, or one of the C library by name."""
        values = [argument.value for argument in arguments]
        type = ir.VoidType() if returns is None else llvm_type(returns)
        if isinstance(callee, str):
            result = self.call_raw(callee, type, values)
        elif isinstance(callee, Pointer):
            signature = ir.FunctionType(type, [value.type for value in values]).as_pointer()
            address = self.builder.ptrtoint(callee.value, llvm_type(INT64))
            result = self.builder.call(self.builder.inttoptr(address, signature), values)
        else:
            result = self.builder.call(callee.value, values)
        return Expr(self, result, BOOL if returns is None else returns)

    def call_raw(self, name: str, returns: Any, values: Sequence[Any]) -> Any:
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(returns, [value.type for value in values]), name)
        return self.builder.call(module.globals[name], values)

    def pause(self) -> None:
        """Tells the CPU that this is a busy wait."""
        if self.target.architecture == "x86_64":
            self.call_raw("llvm.x86.sse2.pause", ir.VoidType(), [])
        elif self.target.architecture == "aarch64":
            self.call_raw("llvm.aarch64.hint", ir.VoidType(), [ir.IntType(32)(1)])

    def leave(self, result: Expr | None = None) -> None:
        """Returns from the function. It must be the last thing in its block."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.value)

    def close(self) -> None:
        self._prologue.branch(self._first)
        if not self.builder.block.is_terminated:
            self.leave()
