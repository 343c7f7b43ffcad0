"""Finds attention by what it computes: a product, a softmax and a product, with any arithmetic between them."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, DType
from netkiln.compiler.lower.operators import ATTENTION
from netkiln.ir import Node, Shape, Value
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.ops.core import as_array, constant
from netkiln.ops.elementwise import Elementwise, divide, multiply
from netkiln.ops.linear import MATMUL
from netkiln.ops.movement import RESHAPE, broadcast_to, reshape
from netkiln.ops.nn import softmax_over
from netkiln.passes.matching import as_scalar

_LONGEST_CHAIN = 10


class Operation(NamedTuple):
    """One link of a chain. An argument is 0 for the chain's start, n for its nth link, or -n for the nth last input."""

    op: str
    arguments: tuple[int, ...]
    dtype: DType


def fuse_attention(node: Node, rewriter: Rewriter) -> Replacement:
    if node.op is not MATMUL or node.output.dtype != FLOAT32:
        return None
    weights, values = node.inputs
    after = _chain(weights, lambda value: value.op is softmax_over and value.node.attrs["axes"] == (value.rank - 1,))
    before = after and _chain(after[0].node.inputs[0], lambda value: value.op is MATMUL)
    if not before or before[0].dtype != FLOAT32 or after[0].dtype != FLOAT32:
        return None
    if after[0].shape[-1] != weights.shape[-1]:
        return None  # the softmax may be over one key, which is then broadcast
    links = [*before, *after]
    uses = Counter([weights, *(value for link in links for value in link.node.inputs)])
    if any(rewriter.uses(link) != uses[link] for link in links):
        return None  # the scores are wanted elsewhere, and must be stored anyway
    queries, keys = before[0].node.inputs
    if as_array(keys) is not None or as_array(values) is not None:
        return None  # weights, which are better packed once
    is_reshaped = any(link.op is RESHAPE for link in links)
    if is_reshaped and any((link.size, link.shape[-2:]) != (weights.size, weights.shape[-2:]) for link in links):
        return None

    def aligned(value: Value, user: Value, last: Shape) -> Value:
        """`value`, which `user` broadcasts, with the batch axes that the weights have."""
        if not is_reshaped:
            return value
        return reshape(broadcast_to(value, (*user.shape[:-2], *last)), (*weights.shape[:-2], *last))

    extras: list[Value] = []

    def operations(chain: list[Value]) -> tuple[Operation, ...]:
        numbers, found = {chain[0]: 0}, list[Operation]()
        for link in chain[1:]:
            op, inputs = _without_division(link.node)
            for value in (value for value in inputs if value not in numbers):
                extras.insert(0, aligned(value, link, link.shape[-2:]))
                numbers[value] = -len(extras)
            if link.op is not RESHAPE:
                found.append(Operation(op, tuple(numbers[value] for value in inputs), link.dtype))
            numbers[link] = numbers[inputs[0]] if link.op is RESHAPE else len(found)
        return tuple(found)

    attrs = {"logits": operations(before), "weights": operations(after), "keys": weights.shape[-1]}
    operands = [aligned(each, before[0], each.shape[-2:]) for each in (queries, keys)]
    return ATTENTION(*operands, values, *extras, type=node.output.type, **attrs)


def _chain(result: Value, is_start: Callable[[Value], bool]) -> list[Value]:
    """The nearest start, then what leads from it to `result` element by element, in order. Empty if there is none."""
    level, seen = [result], {result: None}
    for _ in range(_LONGEST_CHAIN):
        level = [*{each: None for value in level if _is_link(value) for each in value.node.inputs if each not in seen}]
        seen.update(dict.fromkeys(level))
    chain = [value for value in seen if is_start(value)][:1]
    for value in sorted(filter(_is_link, seen), key=lambda value: value.node.serial):
        chain += [value] if any(each in chain for each in value.node.inputs) else []
    return chain if all(value.rank >= 2 for value in chain) else []


def _is_link(value: Value) -> bool:
    is_narrow = any(dtypes.is_narrow(each.dtype) for each in (value, *value.node.inputs))
    return (isinstance(value.op, Elementwise) or value.op is RESHAPE) and not is_narrow


def _without_division(node: Node) -> tuple[str, tuple[Value, ...]]:
    """Dividing each score takes as long as its exponential, and the reciprocal rounds no worse than the product did."""
    divisor = as_scalar(node.inputs[1]) if node.op is divide and node.output.dtype == FLOAT32 else None
    if divisor is not None and 1e-6 < abs(divisor) < 1e6:
        return multiply.name, (node.inputs[0], constant(1 / divisor, FLOAT32))
    return node.op.name, node.inputs
