"""Finds atan2, which ONNX lacks.

PyTorch's exporters write Atan(y / x) and add or subtract pi by the signs of x and y. That is NaN at the origin, and
takes the wrong side where either is a zero. Such nodes are known by their values, in whatever order they come.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, Array, DType
from netkiln.frontends.onnx.registry import Item
from netkiln.frontends.onnx.structure import standard_domain
from netkiln.ir import Value
from netkiln.ops.core import as_array

_DEPTH = 6  # the most nodes from the result back to an operand
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
_COMBINATIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Identity": lambda x: x,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Where": np.where,
}
# Signs are all that the nodes may ask of x and y, so a few points in each quadrant and on each axis settle the matter.
_Y, _X = np.meshgrid([-7.0, -0.3, 0.0, 0.5, 4.0], [-2.0, -0.6, 0.0, 0.9, 3.0])


class Spellings:
    """The nodes of one graph. `look_up` gives what a name stands for, once its node has been converted."""

    def __init__(self, nodes: Sequence[NodeProto], look_up: Callable[[str], Item | None]) -> None:
        has_atan = any(node.op_type == "Atan" for node in nodes)
        standard = [node for node in nodes if has_atan and not standard_domain(node.domain)]
        self._makers, self._look_up = {name: node for node in standard for name in node.output if name}, look_up

    def operands(self, node: NodeProto) -> tuple[Value, Value] | None:
        """y and x, if the result of `node`, which has been converted, is an exporter's atan2 of them."""
        if not self._makers or node.op_type not in ("Add", "Sub", "Where"):
            return None
        for names in self._quotients(node.output[0], _DEPTH):
            y, x = map(self._look_up, names)
            if not isinstance(y, Value) or not isinstance(x, Value):
                continue
            with np.errstate(all="ignore"):
                angles = self._combine(node, names, _DEPTH)
            if angles is not None and _is_exported_atan2(angles, y.dtype):
                return y, x
        return None

    def _quotient(self, node: NodeProto) -> tuple[str, ...] | None:
        """The dividend and the divisor, if `node` is the Atan of a Div."""
        division = self._makers.get(node.input[0]) if node.op_type == "Atan" else None
        return tuple(division.input) if division is not None and division.op_type == "Div" else None

    def _quotients(self, name: str, depth: int) -> list[tuple[str, ...]]:
        node = self._makers.get(name)
        if node is None or not depth:
            return []
        if node.op_type in _COMBINATIONS:
            return list(dict.fromkeys(found for each in node.input for found in self._quotients(each, depth - 1)))
        quotient = self._quotient(node)
        return [quotient] if quotient else []

    def _probe(self, name: str, operands: tuple[str, ...], depth: int) -> Array | None:
        """The value at each point, if it depends only on the Atan, the operands' signs and numbers."""
        node = self._makers.get(name)
        if node is None or not depth:
            return self._number(name)
        if self._quotient(node) == operands:
            return np.asarray(np.arctan(_Y / _X))
        if node.op_type in _COMPARISONS:
            points = dict(zip(operands, (_Y, _X), strict=True))
            if all(each in points or self._number(each) == 0 for each in node.input):
                return np.asarray(_COMPARISONS[node.op_type](*(points.get(each, 0) for each in node.input)))
        return self._combine(node, operands, depth) if node.op_type in _COMBINATIONS else self._number(name)

    def _combine(self, node: NodeProto, operands: tuple[str, ...], depth: int) -> Array | None:
        parts = [self._probe(each, operands, depth - 1) for each in node.input]
        return None if any(part is None for part in parts) else np.asarray(_COMBINATIONS[node.op_type](*parts))

    def _number(self, name: str) -> Array | None:
        item = self._look_up(name)
        array = as_array(item) if isinstance(item, Value) else None
        return array.astype(np.float64).reshape(()) if array is not None and array.size == 1 else None


def _is_exported_atan2(angles: Array, dtype: DType) -> bool:
    """A spelling that gives a number at the origin has chosen its edge cases, and keeps them."""
    exact = np.where((_Y == 0) & (_X == 0), np.nan, np.arctan2(_Y, _X))
    either_side = np.where((_Y == 0) | (_X == 0), np.copysign(angles, exact), angles)
    rounding_of_pi = 4 * 2.0 ** -min(map(dtypes.significand_bits, (dtype, FLOAT32)))
    return np.allclose(either_side, exact, rtol=0, atol=rounding_of_pi, equal_nan=True)
