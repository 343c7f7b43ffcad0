"""Lowers the products and tables whose weights stay as stored: narrow, in blocks, tied, mapped or chosen by data.

Products of one left operand, such as Q, K and V, become one GEMM, which rounds it once and wakes the threads once.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from netkiln.base.dtypes import FLOAT16, FLOAT32, INT8, UINT8, Array, DType
from netkiln.base.pages import forget_mapped, is_mapped
from netkiln.compiler.lower.operators import PACKED_MATMUL, PACKED_WEIGHTS, ROUND_ROWS
from netkiln.ir import Graph, Node, Size, TensorType, Value, dim
from netkiln.ir.rewrite import Replacement, Rewriter, rewrite
from netkiln.kernels.gemm import micro
from netkiln.kernels.gemm.blocks import BlockFormat, BlockMicrokernel
from netkiln.kernels.gemm.microkernel import Microkernel
from netkiln.kernels.gemm.tile import Tile, choose_tile
from netkiln.lang import Target
from netkiln.ops.elementwise import cast
from netkiln.ops.indexing import GATHER, iota
from netkiln.ops.linear import MATMUL
from netkiln.ops.movement import broadcast_to, narrow, pad_axis, reshape
from netkiln.ops.weights import BLOCK, block_weights, dequantize_blocks, round_blocks
from netkiln.passes.stored import Stored, is_row_lookup, nodes_within, table_of, weights_of

_BYTES_AT_ONCE = 4 * 2**20  # of the source, as it is packed
_LEAST_BLOCK = BLOCK // 2
_LEAST_JOINED = 3  # products of other weights. They lose their epilogues, which attention makes up for as it reads


@dataclass(frozen=True, eq=False, repr=False)
class Panels:
    """Matrices side by side, each in whole panels. They are packed only as they are written, a piece at a time."""

    parts: tuple[Stored, ...]
    tile: Tile
    target: Target

    def __repr__(self) -> str:
        return f"panels for {self.tile}"

    def first_panel(self, part: int) -> int:
        return sum(-(-each.columns // self.tile.columns) for each in self.parts[:part])

    @property
    def type(self) -> TensorType:
        first = self.parts[0]
        panels, steps = self.first_panel(len(self.parts)), first.values.shape[len(first.leading)]
        return TensorType(self.tile.microkernel.right, (*first.leading[:-1], panels, steps, self.tile.step_size))

    @property
    def nbytes(self) -> int:
        return dim.evaluate(self.type.nbytes, {})

    def pieces(self) -> Iterator[Array]:
        width = self.tile.columns
        for matrix in np.ndindex(self.parts[0].leading[:-1]):
            for part in (each[matrix] for each in self.parts):
                step = max(_BYTES_AT_ONCE // (part.values[0].nbytes * width), 1) * width
                for start in range(0, part.columns, step):
                    piece = part[slice(start, start + step),]
                    yield self.tile.microkernel.pack_stored(_whole_panels(piece, width), width, self.target)
                forget_mapped(part.values)
                if part.scales is not None:
                    forget_mapped(part.scales)


def _whole_panels(weights: Stored, width: int) -> Stored:
    if not (spare := -weights.columns % width):
        return weights

    def padded(array: Array) -> Array:
        return np.concatenate([array, np.zeros((spare, *array.shape[1:]), array.dtype)])

    scales, zero_points = (None if each is None else padded(each) for each in (weights.scales, weights.zero_points))
    return replace(weights, values=padded(weights.values), scales=scales, zero_points=zero_points)


class _Place(NamedTuple):
    panels: Panels
    part: int

    @property
    def first_column(self) -> int:
        return self.panels.first_panel(self.part) * self.panels.tile.columns

    def value(self) -> Value:
        return PACKED_WEIGHTS(type=self.panels.type, panels=self.panels)


def lower_weights(graph: Graph, target: Target, precision: DType) -> Graph:
    lowering = _Lowering(graph, target, precision)
    has_work = lowering.places or any(node.op is dequantize_blocks for node in nodes_within(graph))
    return rewrite(graph, lowering.product, lowering.lookup) if has_work else graph


class _Lowering:
    def __init__(self, graph: Graph, target: Target, precision: DType) -> None:
        self.target, self.precision = target, precision
        nodes = list(nodes_within(graph))
        tables = {each.identity for node in nodes if is_row_lookup(node) and (each := table_of(node.inputs[0]))}
        # By a matrix's identity, and by whether its left operand is rounded.
        self.places: dict[tuple[Hashable, bool], _Place] = {}
        products = Counter(node.inputs[0] for node in nodes if node.op is MATMUL)
        groups: dict[Hashable, list[Stored]] = defaultdict(list)
        rows: dict[Hashable, Size] = {}
        taken: dict[tuple[Hashable, bool], Hashable] = {}
        for node in nodes:
            if node.op is not MATMUL or node.output.dtype != FLOAT32 or not (weights := weights_of(node)):
                continue
            (stored, choice), left = weights, node.inputs[0]
            is_plain = stored.values.dtype == FLOAT32 and choice is None and stored.identity not in tables
            if (is_plain and not is_mapped(stored.values)) or not (microkernel := self._microkernel(stored, left)):
                continue
            own = stored.identity, microkernel.left == INT8
            if own not in taken:
                joins = choice is None and (stored.scales is not None or products[left] >= _LEAST_JOINED)
                taken[own] = (left, microkernel) if joins else (own, microkernel)
                groups[taken[own]].append(stored)
            count = dim.product(left.shape[:-1]) if choice is None else left.shape[-2]
            rows[taken[own]] = dim.maximum(rows.get(taken[own], 0), count)
        for key, parts in groups.items():
            microkernel = key[1]  # type: ignore[index]
            panels = Panels(tuple(parts), self._tile(microkernel, parts[0], rows[key]), target)
            for number, part in enumerate(parts):
                self.places[part.identity, microkernel.left == INT8] = _Place(panels, number)

    def _microkernel(self, stored: Stored, left: Value) -> Microkernel | None:
        if stored.scales is None:
            dtypes = FLOAT32, stored.values.dtype
            found = micro.cheapest(self.target, lambda each: (each.left, each.right) == dtypes)
            return found if self.precision == FLOAT32 else None
        size = stored.values.shape[-1] * 8 // stored.bits
        if size % _LEAST_BLOCK:
            return None
        zero_point = None if stored.zero_points is None else UINT8 if stored.zero_points.dtype == UINT8 else FLOAT32
        with np.errstate(over="ignore"):
            fits_half = stored.scales.dtype == FLOAT16 or np.array_equal(stored.scales.astype(FLOAT16), stored.scales)
        format = BlockFormat(stored.bits, size, FLOAT16 if fits_half else FLOAT32, zero_point)
        return micro.for_blocks(self.target, format, INT8 if _is_rounded(left, stored) else FLOAT32)

    def _tile(self, microkernel: Microkernel, stored: Stored, rows: Size) -> Tile:
        if not isinstance(microkernel, BlockMicrokernel):
            return choose_tile(self.target, microkernel, rows=rows, depth=stored.depth, columns=stored.columns)
        tuning = self.target.tuning
        most = min(microkernel.most_rows(self.target, tuning.block_tile_vectors), tuning.most_tile_rows)
        rows = int(min(most, max(dim.bounds(rows)[1], 1)))
        return Tile(microkernel, rows, tuning.block_tile_vectors, self.target.lanes())

    def product(self, node: Node, rewriter: Rewriter) -> Replacement:
        if node.op is not MATMUL or node.output.dtype != FLOAT32 or not (weights := weights_of(node)):
            return None
        (stored, choice), left = weights, node.inputs[0]
        is_rounded = _is_rounded(left, stored)
        if not (place := self.places.get((stored.identity, is_rounded))):
            return None
        panels, tile = place.value(), place.panels.tile
        microkernel, steps = tile.microkernel, panels.shape[-2]
        if isinstance(microkernel, BlockMicrokernel):
            left = left.node.inputs[0] if is_rounded else left
            left = pad_axis(left, -1, 0, steps * microkernel.format.size - stored.depth)
        if is_rounded:
            type = TensorType(INT8, (*left.shape[:-1], steps * microkernel.left_step))
            left = ROUND_ROWS(left, type=type, microkernel=microkernel)
        if choice is not None:
            choices = broadcast_to(choice, node.output.shape[:-2])
            return PACKED_MATMUL(left, panels, choices, type=node.output.type, tile=tile)
        last = _Place(place.panels, len(place.panels.parts) - 1)
        type = TensorType(FLOAT32, (*node.output.shape[:-1], last.first_column + place.panels.parts[-1].columns))
        return narrow(PACKED_MATMUL(left, panels, type=type, tile=tile), -1, place.first_column, stored.columns)

    def lookup(self, node: Node, rewriter: Rewriter) -> Replacement:
        if not is_row_lookup(node) or not (stored := table_of(table := node.inputs[0])):
            return None
        indices = node.inputs[1]
        if place := self.places.get((stored.identity, True)) or self.places.get((stored.identity, False)):
            columns = GATHER(iota(stored.columns), indices, axis=0) + place.first_column  # which checks them
            tile = place.panels.tile
            rows = tile.microkernel.unpack_columns(place.value(), columns, tile.columns, self.target)
            return cast(narrow(rows, -1, 0, stored.depth), table.dtype)
        if table.op is not dequantize_blocks:
            return None
        levels, scales, *zero_points = (GATHER(each, indices, axis=0) for each in table.node.inputs)
        rows = block_weights(levels, scales, next(iter(zero_points), None), **table.node.attrs)
        return reshape(rows, node.output.shape)


def _is_rounded(left: Value, stored: Stored) -> bool:
    """Whether the left operand is rounded in the runs that a microkernel takes for these weights."""
    if left.op is not round_blocks or stored.scales is None:
        return False
    return bool(left.node.attrs["block"] == BlockFormat(size=stored.values.shape[-1] * 8 // stored.bits).run)
