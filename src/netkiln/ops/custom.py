"""An operator whose kernel a user wrote."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln.base.errors import ModelError
from netkiln.ir import Needs, Size, TensorType, Value
from netkiln.ir.node import Attributes
from netkiln.ops.core import Primitive, as_value, make_node


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CustomOp(Primitive):
    """Nothing is fused with it: its operands and its result are stored, dense and row-major."""

    write: Callable[..., None]
    units: Callable[..., Size]

    def infer(self, needs: Needs, inputs: Sequence[TensorType], attrs: Attributes) -> tuple[TensorType, ...]:
        for name, attribute in attrs.items():
            try:
                hash(attribute)
            except TypeError:
                raise ModelError(
                    f"the attribute '{name}' of {self.name} must be a number, a string or a tuple. "
                    "Pass an array as an input."
                ) from None
        return super().infer(needs, inputs, attrs)

    def __call__(self, *inputs: Value | np.ndarray, **attrs: Any) -> Value:
        return make_node(self, [as_value(each) for each in inputs], attrs).output
