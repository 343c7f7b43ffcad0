"""Calls the kernel that a user wrote."""

from dataclasses import dataclass
from typing import Any

from netkiln.ir import Size, TensorType
from netkiln.ir.node import map_dims
from netkiln.kernels.core.launch import Launch
from netkiln.lang import Expr, Kernel, Pointer
from netkiln.ops.custom import CustomOp

_WORK_PER_ELEMENT = 4  # a guess, which decides only how many threads are woken


class Tensor(Pointer):
    """The address of a dense tensor. A size in `shape` is an `int` if it is known now."""

    def __init__(self, start: Pointer, type: TensorType) -> None:
        super().__init__(start.k, start.value, start.dtype)
        self.shape: tuple[int | Expr, ...] = map_dims(type.shape, start.k.size)
        self.size: int | Expr = map_dims(type.size, start.k.size)


@dataclass(frozen=True)
class Custom:
    op: CustomOp
    operands: tuple[tuple[int, TensorType], ...]  # the result, then the inputs
    attrs: tuple[tuple[str, Any], ...]
    units: Size
    scratch_bytes = 0

    @property
    def work(self) -> Size:
        return _WORK_PER_ELEMENT * sum(type.size for _, type in self.operands)

    def emit(self, k: Kernel, launch: Launch) -> None:
        tensors = [Tensor(launch.operand(position, type.dtype), type) for position, type in self.operands]
        attrs = {name: map_dims(attribute, k.size) for name, attribute in self.attrs}
        with launch.units() as unit:
            self.op.write(k, unit, *tensors, **attrs)
