"""Quantizes weights alone, in blocks. It needs no samples."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from netkiln.base.dtypes import FLOAT16, FLOAT32, UINT8, Array
from netkiln.base.errors import UnsupportedError
from netkiln.base.pages import LEAST_SPILLED, forget_mapped, spill_arrays
from netkiln.base.parallel import in_parallel
from netkiln.ir import Graph, Node, Value
from netkiln.ir.rewrite import Replacement, Rewriter, rewrite
from netkiln.ops.attention import scaled_dot_product_attention
from netkiln.ops.core import CONSTANT, constant
from netkiln.ops.elementwise import cast
from netkiln.ops.indexing import GATHER
from netkiln.ops.kv_cache import CACHED_ATTENTION, attend_with_past
from netkiln.ops.linear import MATMUL
from netkiln.ops.reduction import TOP_INDICES
from netkiln.ops.weights import BLOCK, block_weights, round_blocks
from netkiln.passes.fold import capture_constants, fold_constants
from netkiln.passes.stored import (
    Stored,
    as_right_operand,
    is_row_lookup,
    keep_narrow,
    nodes_within,
    table_of,
    weights_of,
)

Quantizer: TypeAlias = Callable[[Stored, int], Stored]  # of float weights, to so many bits

_BITS = {"int4": 4, "int8": 8}
_LEAST_TABLE_WIDTH = 256  # a narrower table, such as one of rotations, is no embedding
_LEAST_VOCABULARY = 16_384  # a shorter table, of positions say, is read by every input and keeps 8 bits
_BLOCKS_AT_ONCE = 2048  # which stay in the cache through the search
_ATTENTIONS = (CACHED_ATTENTION, attend_with_past, scaled_dot_product_attention)
_MOST_VALUES = 0.05  # of the products' weights
_TINY = 1e-20
_LARGEST_SCALE = float(np.finfo(FLOAT16).max)
# The level that a block's extreme weight is tried at, as a step from the lowest level.
_TRIALS = {4: (0.0, -1.0, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1.0), 8: (0.0, 1.0, 2.0, 3.0)}


def bits_of(weights: object) -> int:
    if not isinstance(weights, str) or weights not in _BITS:
        raise UnsupportedError(f"weights of the type {weights!r} are not supported; 'int4' and 'int8' are")
    return _BITS[weights]


def prepared(graph: Graph) -> Graph:
    """With its weights where `weights_of` finds them."""
    return rewrite(keep_narrow(graph), fold_constants, capture_constants)


def quantize_weights(graph: Graph, bits: int, quantizer: Quantizer | None = None) -> Graph:
    """Of a `prepared` graph's products and embedding tables. The products round their other operand to int8."""
    widths = choose_bits(graph, bits)
    matrices = {each.identity: each for node in nodes_within(graph) if (each := _matrix_of(node))}

    def arrays() -> Iterator[Array]:
        for identity, width in widths.items():
            found = (quantizer or search_scales)(matrices[identity], width)
            assert found.scales is not None
            yield from (found.values, found.scales)

    is_large = sum(matrices[identity].values.nbytes for identity in widths) >= LEAST_SPILLED
    parts = map(constant, spill_arrays(arrays) if is_large else arrays())
    done = {
        identity: block_weights(next(parts), next(parts), None, bits=width, depth=matrices[identity].depth)
        for identity, width in widths.items()
    }

    def quantized(stored: Stored) -> Value:
        like = done[stored.identity].node  # each graph and subgraph needs nodes of its own
        return like.copy([each.node.copy(()).output for each in like.inputs]).output

    def replace(node: Node, rewriter: Rewriter) -> Replacement:
        if node.op is MATMUL and (weights := weights_of(node)) and weights.stored.identity in widths:
            left = round_blocks(cast(node.inputs[0], FLOAT32), block=BLOCK)
            return cast(left @ as_right_operand(quantized(weights.stored), weights.choice), node.output.dtype)
        if is_row_lookup(node) and (table := table_of(node.inputs[0])) and table.identity in widths:
            return cast(GATHER(quantized(table), node.inputs[1], axis=0), node.output.dtype)
        return None

    return rewrite(graph, replace)


def choose_bits(graph: Graph, bits: int) -> dict[Hashable, int]:
    """The last layer's errors reach the result undamped, so it keeps 8 bits. A router's would pick other experts.

    Attention's values keep 8 bits too where they are few, as with grouped heads: in SmolLM2-135M they are 3% of the
    layers' weights, and cause 30% of int4's KL divergence.
    """
    nodes = list(nodes_within(graph))
    last = set(_products_behind(graph.outputs.values()))
    routers = set(_products_behind(node.inputs[0] for node in nodes if node.op is TOP_INDICES))
    values = _products_behind(node.inputs[2] for node in nodes if node.op in _ATTENTIONS)
    chosen: dict[Hashable, int] = {}
    sizes: dict[Hashable, int] = {}
    for node in nodes:
        if is_row_lookup(node) and (table := table_of(node.inputs[0])):
            if _can_quantize(table) and table.depth >= _LEAST_TABLE_WIDTH:
                chosen.setdefault(table.identity, bits if table.columns >= _LEAST_VOCABULARY else 8)
        elif node.op is MATMUL and (weights := weights_of(node)):
            stored = weights.stored
            if _can_quantize(stored) and (node not in routers or stored.columns >= _LEAST_VOCABULARY):
                chosen[stored.identity] = max(8 if node in last else bits, chosen.get(stored.identity, 0))
                sizes[stored.identity] = stored.values.size
    of_values = {weights.stored.identity for node in values if (weights := weights_of(node))} & sizes.keys()
    if sum(map(sizes.__getitem__, of_values)) <= _MOST_VALUES * sum(sizes.values()):
        chosen |= dict.fromkeys(of_values, 8)
    return chosen


def _matrix_of(node: Node) -> Stored | None:
    if node.op is MATMUL and (weights := weights_of(node)):
        return weights.stored
    return table_of(node.inputs[0]) if is_row_lookup(node) else None


def _can_quantize(stored: Stored) -> bool:
    return stored.scales is None and stored.depth >= BLOCK and stored.values.size > 0


def _products_behind(values: Iterable[Value]) -> Iterable[Node]:
    """Those from which nothing but each value itself is computed, with constants."""
    for value in values:
        while value.op is not MATMUL:
            sources = {each for each in value.node.inputs if each.op is not CONSTANT}
            if len(sources) != 1:
                break
            (value,) = sources
        else:
            yield value.node


def search_scales(weights: Stored, bits: int) -> Stored:
    """Rounds to the nearest level, with the scale for each block that leaves the least error."""
    blocks = -(-weights.depth // BLOCK)
    levels = np.empty((*weights.leading, blocks, BLOCK * bits // 8), UINT8)
    scales = np.empty((*weights.leading, blocks), FLOAT16)
    step = max(_BLOCKS_AT_ONCE // blocks, 1)

    def quantize(key: tuple[int | slice, ...]) -> None:
        rows = weights.values[key].astype(FLOAT32)
        by_block = np.pad(rows, [(0, 0), (0, blocks * BLOCK - weights.depth)]).reshape(-1, BLOCK)
        across = np.ascontiguousarray(by_block.T)  # so that NumPy's loops run along the blocks
        scale = best_scales(across, bits)
        scales[key] = scale.reshape(len(rows), blocks)
        levels[key] = pack_levels(nearest_levels(across, scale, bits).T, bits).reshape(len(rows), blocks, -1)

    starts = range(0, weights.columns, step)
    keys = [(*matrix, slice(at, at + step)) for matrix in np.ndindex(weights.leading[:-1]) for at in starts]
    with in_parallel(quantize, keys, len(keys)) as pieces:
        for piece in pieces:
            piece.result()
    forget_mapped(weights.values)
    return Stored(levels, weights.depth, scales, None, bits)


def best_scales(blocks: Array, bits: int, importance: Array | None = None) -> Array:
    """For each column of `blocks`. Each trial rounds, and fits its scale by least squares, weighted by `importance`.

    At 4 bits a plain fit clips the weights that matter, so by default a large one counts for more.
    """
    half, low, high = 2 ** (bits - 1), blocks.min(0), blocks.max(0)
    extreme = np.where(-low > high, low, high)
    if not np.abs(extreme).max() <= _LARGEST_SCALE * (half - 1):
        raise UnsupportedError("a weight is infinite, NaN or over 400,000, so it cannot be quantized in blocks")
    unit = blocks / np.where(extreme == 0, 1, extreme)
    if importance is None:
        importance = np.sqrt(np.square(unit) + np.square(unit).mean(0)) if bits == 4 else np.ones((1, 1), FLOAT32)
    importance = importance / max(importance.max(), _TINY)
    best, best_gain, levels = np.zeros_like(extreme), np.zeros_like(extreme), np.empty_like(blocks)
    for trial in _TRIALS[bits]:
        np.multiply(unit, trial - half, out=levels)
        np.rint(levels, out=levels).clip(-half, half - 1, out=levels)
        weighted = levels * importance
        agreement = np.einsum("ij,ij->j", weighted, unit)
        scale = agreement / np.maximum(np.einsum("ij,ij->j", weighted, levels), _TINY)
        gain = scale * agreement  # what it takes off the squared error
        best, best_gain = np.where(gain > best_gain, scale, best), np.maximum(gain, best_gain)
    return np.asarray((best * extreme).clip(-_LARGEST_SCALE, _LARGEST_SCALE), FLOAT16)


def nearest_levels(weights: Array, scales: Array, bits: int) -> Array:
    """Signed, as floats."""
    half, divisors = 2 ** (bits - 1), np.where(scales == 0, np.inf, scales).astype(FLOAT32)
    return np.asarray(np.rint(weights / divisors).clip(-half, half - 1))


def pack_levels(levels: Array, bits: int) -> Array:
    """Signed levels as `dequantize_blocks` takes them, along the last axis."""
    stored = (levels + 2 ** (bits - 1)).astype(UINT8)
    return np.asarray(stored if bits == 8 else stored[..., ::2] | (stored[..., 1::2] << 4))
