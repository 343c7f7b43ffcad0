"""Makes the attention kernel's operator: from the composite, or from the nodes of an exporter that writes it out."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, DType
from netkiln.compiler.lower.operators import ATTENTION
from netkiln.ir import Node, Shape, Value
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.ops.attention import ALL_KEYS, default_scale, scaled_dot_product_attention
from netkiln.ops.core import as_array, as_value, constant
from netkiln.ops.elementwise import Elementwise, divide, multiply
from netkiln.ops.linear import MATMUL
from netkiln.ops.movement import RESHAPE, broadcast_to, full, reshape, transpose
from netkiln.ops.nn import softmax_over
from netkiln.passes.matching import as_scalar

_LONGEST_CHAIN = 10


class Operation(NamedTuple):
    """One link of a chain. An argument is 0 for the chain's start, n for its nth link, or -n for the nth last input."""

    op: str
    arguments: tuple[int, ...]
    dtype: DType


def lower_attention(node: Node, rewriter: Rewriter) -> Replacement:
    """What the kernel cannot take is left to decompose: float64, and scores or weights that are wanted."""
    if node.op is not scaled_dot_product_attention:
        return None
    query, key, value, offset, *bias = node.inputs
    result, *stages = node.outputs
    if result.dtype != FLOAT32 or node.attrs["softmax_dtype"] != FLOAT32 or any(map(rewriter.uses, stages)):
        return None
    band, scale, softcap = node.attrs["band"], node.attrs["scale"], node.attrs["softcap"]
    factors = [default_scale(query.shape[3], FLOAT32) if scale is None else as_value(scale, FLOAT32)]
    logits = [Operation("multiply", (0, -1), FLOAT32)]
    if softcap > 0:
        factors = [as_value(softcap, FLOAT32), as_value(1 / softcap, FLOAT32), *factors]
        logits += [
            Operation("multiply", (1, -2), FLOAT32),
            Operation("tanh", (2,), FLOAT32),
            Operation("multiply", (3, -3), FLOAT32),
        ]
    mask_inputs = bias if band == ALL_KEYS else [offset, *bias]
    attended = ATTENTION(
        *(query, transpose(key, [0, 1, 3, 2]), value, *mask_inputs, *factors),
        type=result.type,
        keys=key.shape[2],
        logits=tuple(logits),
        band=None if band == ALL_KEYS else band,
        has_bias=bool(bias),
        zero_masked_rows=node.attrs["zero_masked_rows"] and bool(mask_inputs),
        heads_per_kv_head=1 if key.shape[1] == query.shape[1] else query.shape[1] // key.shape[1],
    )
    return [attended, *(full(unused.shape, 0, FLOAT32) for unused in stages)]


def recognise_attention(node: Node, rewriter: Rewriter) -> Replacement:
    """Finds a product, a softmax and a product, with any arithmetic between them."""
    if node.op is not MATMUL or node.output.dtype != FLOAT32:
        return None
    weights, values = node.inputs
    after = _chain(weights, _is_softmax_of_rows)  # from the softmax to the weights
    before = after and _chain(after[0].node.inputs[0], lambda value: value.op is MATMUL)  # from the scores to it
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


def _is_softmax_of_rows(value: Value) -> bool:
    return value.op is softmax_over and value.node.attrs["axes"] == (value.rank - 1,)


def _chain(result: Value, is_start: Callable[[Value], bool]) -> list[Value]:
    """The nearest start, then what leads from it to `result` element by element, in order. Empty if there is none."""
    level, seen = [result], {result: None}
    for _ in range(_LONGEST_CHAIN):
        inputs = [each for value in level if _is_link(value) for each in value.node.inputs]
        level = [each for each in dict.fromkeys(inputs) if each not in seen]
        seen.update(dict.fromkeys(level))
    chain = [value for value in seen if is_start(value)][:1]
    for value in sorted(filter(_is_link, seen), key=lambda value: value.node.serial):
        if any(each in chain for each in value.node.inputs):
            chain.append(value)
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
