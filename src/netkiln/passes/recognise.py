"""Finds composites by what their nodes compute, in any order of multiplication or division."""

import math

from netkiln.base.dtypes import FLOAT32, FLOAT64
from netkiln.ir import Node, Value, dim
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.ops import elementwise, nn
from netkiln.ops.core import Axes
from netkiln.ops.reduction import REDUCE, mean_of
from netkiln.passes.matching import ancestors, as_scalar, expand, is_polynomial, split_constant


def recognise_composites(node: Node, rewriter: Rewriter) -> Replacement:
    if node.op not in (elementwise.multiply, elementwise.divide, elementwise.add):
        return None
    value = node.output
    if value.dtype not in (FLOAT32, FLOAT64):
        return None
    ((factors, coefficient),) = expand(value, sums=False, depth=3).items()
    powers = dict(sorted(factors, key=lambda factor: factor[0].node.serial))
    found = _mean(powers, coefficient)
    if found is None and coefficient == 1:
        found = _softmax(powers)
        found = _normalization(powers) if found is None else found
    found = _gelu(value) if found is None else found
    return found if found is not None and found.type == value.type else None


def _reduction(value: Value, combine: str) -> tuple[Value, Axes] | None:
    if value.op is REDUCE and value.node.attrs["combine"] == combine:
        return value.node.inputs[0], value.node.attrs["axes"]
    return None


def _mean(powers: dict[Value, float], coefficient: float) -> Value | None:
    if list(powers.values()) == [1] and (summed := _reduction(next(iter(powers)), "add")):
        x, axes = summed
        count = dim.product(x.shape[axis] for axis in axes)
        if isinstance(count, int) and math.isclose(coefficient * count, 1, rel_tol=1e-7):
            return mean_of(x, axes=axes)
    return None


def _softmax(powers: dict[Value, float]) -> Value | None:
    if list(powers.values()) != [1, -1]:
        return None
    weights, total = powers
    summed = _reduction(total, "add")
    if not summed or summed[0] is not weights or weights.op is not elementwise.exp:
        return None
    (shifted,) = weights.node.inputs
    if shifted.op is not elementwise.subtract:
        return None
    x, maximum = shifted.node.inputs
    return nn.softmax_over(x, axes=summed[1]) if _reduction(maximum, "maximum") == (x, summed[1]) else None


def _normalization(powers: dict[Value, float]) -> Value | None:
    """`x / sqrt(mean(x * x) + epsilon)`, where `x` may be centred, times any scales."""
    under_root = next((factor for factor, power in powers.items() if power == -0.5), None)
    if under_root is None or sorted(powers.values())[1:] != [1] * (len(powers) - 1):
        return None
    parts = split_constant(under_root) if under_root.op is elementwise.add else None
    variance, epsilon = (parts[0], as_scalar(parts[1])) if parts else (under_root, 0.0)
    if epsilon is None or variance.op is not mean_of:
        return None
    squares, axes = expand(variance.node.inputs[0], powers, sums=False), variance.node.attrs["axes"]
    x = next((factor for factor in powers if is_polynomial(squares, (1, {factor: 2}))), None)
    if x is None:
        return None
    source, centre = x.node.inputs if x.op is elementwise.subtract else (x, x)
    if centre.op is mean_of and centre.node.inputs == (source,) and centre.node.attrs["axes"] == axes:
        result = nn.standardize(source, axes=axes, epsilon=epsilon)
    else:
        result = nn.rms_normalize(x, axes=axes, epsilon=epsilon)
    for scale in powers:
        if scale not in (x, under_root):
            result = result * scale
    return result


def _gelu(value: Value) -> Value | None:
    for gate in ancestors(value, 4):
        if gate.op not in (elementwise.erf, elementwise.tanh):
            continue
        for x in ancestors(gate, 6):
            if not is_polynomial(expand(value, (x, gate)), (0.5, {x: 1}), (0.5, {x: 1, gate: 1})):
                continue
            argument, scale = expand(gate.node.inputs[0], (x,)), math.sqrt(2 / math.pi)
            if gate.op is elementwise.erf and is_polynomial(argument, (math.sqrt(0.5), {x: 1})):
                return nn.gelu(x)
            if gate.op is elementwise.tanh and is_polynomial(argument, (scale, {x: 1}), (0.044715 * scale, {x: 3})):
                return nn.gelu_tanh(x)
    return None
