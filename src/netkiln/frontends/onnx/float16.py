"""Keeps float32 between the operators of a float16 model, as ONNX Runtime's CPU provider does.

Names still stand for float16 values, so the model's types are checked and its outputs are rounded. But an operator
reads the float32 value that each was rounded from, which leaves most roundings unused and out of the graph.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from netkiln import ops
from netkiln.base.dtypes import FLOAT16, FLOAT32
from netkiln.frontends.onnx.registry import Body, Item
from netkiln.ir import Value
from netkiln.ops.core import CONSTANT

Items: TypeAlias = Sequence[Item | None]
Operator: TypeAlias = Callable[[Items, Mapping[str, Any]], Items]

_LEAST_WEIGHT = 1024  # elements; a smaller constant is not worth storing narrow
# The inputs whose type is part of the operator's meaning, and tables of which it reads only a few rows.
_NARROW_INPUTS: dict[str, Container[int]] = {
    "BitCast": {0},
    "CastLike": {1},
    "DequantizeLinear": {1},
    "EmbedLayerNormalization": {2, 3, 4},
    "GatherBlockQuantized": {2},
    "GroupQueryAttention": {7, 8},
    "QuantizeLinear": {0, 1},
    "RotaryEmbedding": {1, 2, 3},  # the caches, in either domain's order
}
# These only move elements. They work in float16 if nothing is lost, or if a weight would be stored at twice its size.
_MOVING = (
    *("Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad", "Reshape"),
    *("Scatter", "ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "TensorScatter", "Tile", "Transpose"),
    *("Unsqueeze", "Where"),
)


class Float16:
    """The float32 values behind one model's float16 values."""

    def __init__(self) -> None:
        self._unrounded: dict[Value, Value] = {}
        self._from_weights: set[Value] = set()  # constant, but too large to have been folded yet

    def unrounded(self, value: Value) -> Value:
        return self._unrounded.get(value, value)

    def apply(self, op_type: str, operator: Operator, inputs: Items, attributes: Mapping[str, Any]) -> Items:
        if any(isinstance(each, Body) for each in attributes.values()):
            return self._apply_with_bodies(operator, inputs, attributes)
        values = _values_in(inputs)
        weights = [value for value in values if self._is_weight(value)]
        is_constant = all(value.op is CONSTANT or value in self._from_weights for value in values)
        is_exact = not any(value in self._unrounded for value in values)
        stores_weight = not is_constant and any(value.dtype == FLOAT16 for value in weights)
        stays_narrow = op_type in _MOVING and (is_exact or stores_weight)

        results = operator(inputs, attributes)
        if not stays_narrow and any(value.dtype == FLOAT16 for value in values):
            # The first results only tell the types, which the float32 run cannot.
            narrow = _NARROW_INPUTS.get(op_type, ())
            wide = [item if position in narrow else self._widen(item) for position, item in enumerate(inputs)]
            pairs = zip(operator(wide, attributes), results, strict=True)
            results = [self._round(result) if _holds_float16(typed) else result for result, typed in pairs]
        if weights and is_constant:
            self._from_weights.update(_values_in(results))
        return results

    def _is_weight(self, value: Value) -> bool:
        is_constant = value.op is CONSTANT or value in self._from_weights
        return is_constant and isinstance(value.size, int) and value.size > _LEAST_WEIGHT

    def _apply_with_bodies(self, operator: Operator, inputs: Items, attributes: Mapping[str, Any]) -> Items:
        """Values enter and leave a subgraph in float32. Its last inputs and outputs match the node's last."""
        if not all(item is None or isinstance(item, Value) for item in inputs):
            return operator(inputs, attributes)  # a loop over a sequence is unrolled, so no value crosses a border
        first_scanned = len(inputs) - attributes.get("num_scan_inputs", 0)
        widened = [
            _is_float16(item) and (position < first_scanned or item in self._unrounded)
            for position, item in enumerate(inputs)
        ]
        widened_results: list[bool] = []

        def in_float32(body: Body) -> Body:
            def run(*arguments: Item) -> list[Item]:
                results = body.run(*self._round_last(arguments, widened))
                widened_results[:] = map(_is_float16, results)
                return [self._widen(item) if _is_float16(item) else item for item in results]

            return replace(body, run=run)

        wide = [self._widen(item) if flag else item for item, flag in zip(inputs, widened, strict=True)]
        bodies = {name: in_float32(each) for name, each in attributes.items() if isinstance(each, Body)}
        return self._round_last(operator(wide, {**attributes, **bodies}), widened_results)

    def _round_last(self, items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
        aligned = ([False] * len(items) + list(flags))[len(flags) :]
        return [self._round(item) if flag else item for item, flag in zip(items, aligned, strict=True)]

    def _widen(self, item: Any) -> Any:
        if isinstance(item, list):
            return list(map(self._widen, item))
        return ops.cast(self.unrounded(item), FLOAT32) if _is_float16(item) else item

    def _round(self, item: Any) -> Any:
        if isinstance(item, list):
            return list(map(self._round, item))
        if not isinstance(item, Value) or item.dtype != FLOAT32:
            return item
        rounded = ops.cast(item, FLOAT16)
        self._unrounded[rounded] = item
        return rounded


def _values_in(items: Items) -> list[Value]:
    flat = (each for item in items for each in (item if isinstance(item, list) else [item]))
    return [each for each in flat if isinstance(each, Value)]


def _is_float16(item: Item | None) -> bool:
    return isinstance(item, Value) and item.dtype == FLOAT16


def _holds_float16(item: Item | None) -> bool:
    return any(map(_is_float16, _values_in([item])))
