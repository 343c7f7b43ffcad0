"""Folds constant scales and shifts, such as batch normalization, into the weights and the bias before them."""

import numpy as np

from netkiln.base.dtypes import FLOAT32, FLOAT64
from netkiln.ir import Node, Value
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.ops.core import as_array
from netkiln.ops.elementwise import add, multiply, subtract
from netkiln.ops.linear import CONV, MATMUL, has_exact_filter
from netkiln.ops.movement import reshape
from netkiln.passes.matching import split_constant


def fold_into_weights(node: Node, rewriter: Rewriter) -> Replacement:
    if node.op not in (add, subtract, multiply) or node.output.dtype not in (FLOAT32, FLOAT64):
        return None

    def is_layer(value: Value) -> bool:
        weights = as_array(value.node.inputs[1]) if value.op in (CONV, MATMUL) else None
        if weights is None or rewriter.is_shared(value):
            return False
        return value.op is MATMUL or not has_exact_filter(weights)

    parts = _per_output(node.output)
    if parts is None or (node.op is subtract and parts[0] is not node.inputs[0]):
        return None
    x, amount = parts
    if is_layer(x):
        if node.op is multiply:
            source, weights = x.node.inputs
            return x.node.copy([source, weights * amount]).output
        return x + -amount if node.op is subtract else None
    biased = _per_output(x) if x.op is add and not rewriter.is_shared(x) else None
    if biased is None or not is_layer(biased[0]):
        return None
    layer, bias = biased
    if node.op is multiply:
        return layer * amount + bias * amount
    return layer + (bias + amount if node.op is add else bias - amount)


def _per_output(value: Value) -> tuple[Value, Value] | None:
    """The operands, if one is a finite constant that varies along the last axis at most."""
    parts = split_constant(value)
    if parts is None or parts[0].shape != value.shape or any(size != 1 for size in parts[1].shape[:-1]):
        return None
    array = as_array(parts[1])
    assert array is not None
    return (parts[0], reshape(parts[1], [array.size])) if np.isfinite(array).all() and value.rank else None
