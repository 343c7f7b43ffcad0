"""Finds the layers of an optimised graph, and gives them names that do not depend on the inputs' shapes."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, Array
from netkiln.base.lazy import cached_property
from netkiln.ir import Graph, Node, Value, dim
from netkiln.ops.attention import scaled_dot_product_attention
from netkiln.ops.core import as_array
from netkiln.ops.indexing import GATHER
from netkiln.ops.linear import CONV, MATMUL

_LARGE_TABLE = 1 << 18  # elements
_DESCRIBED = re.compile(r"'(?P<name>.+)' \(\w+\)")  # an origin, with its operator
_DEEPEST = 2**31 // (255 * 127)  # the most terms whose sum is sure to fit in int32


@dataclass(frozen=True, eq=False)
class Site:
    """A product, a convolution or a look-up in a large table."""

    name: str
    node: Node

    @property
    def is_table(self) -> bool:
        return self.node.op is GATHER

    @property
    def is_convolution(self) -> bool:
        return self.node.op is CONV

    @property
    def source(self) -> Value:
        return self.node.inputs[1 if self.is_table else 0]

    @property
    def operand(self) -> Value:
        return self.node.inputs[0 if self.is_table else 1]

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("groups", 1))

    @property
    def weights(self) -> Array:
        """As (taps, inputs of a group, groups, outputs of a group)."""
        array = as_array(self.operand)
        assert array is not None
        return array.reshape(-1, array.shape[-2], self.groups, array.shape[-1] // self.groups)

    @property
    def input_channels(self) -> int:
        return int(self.weights.shape[1]) * self.groups

    def along_inputs(self, per_channel: Array) -> Array:
        """A number for each channel of the source, shaped to broadcast against `weights`."""
        return per_channel.reshape(self.groups, -1).T[:, :, None]

    def sum_by_input(self, like_weights: Array) -> Array:
        """A total for each channel of the source."""
        return np.ravel(like_weights.sum((0, 3), dtype=np.float64).T)

    @cached_property
    def obstacle(self) -> str:
        """Why no calibration could make this layer int8, if that is so."""
        array = as_array(self.operand)
        if array is None:
            return "it has no constant weights"
        if array.dtype != FLOAT32:
            return f"it is {array.dtype}, not float32"
        if not self.is_convolution and dim.product(array.shape[:-2]) != 1:
            return "its weights are a batch of matrices"
        if not array.size or not np.isfinite(array).all():
            return "its weights are empty or not finite"
        if not self.is_table and array.size // array.shape[-1] > _DEEPEST:
            return "its sums could overflow int32"
        return ""

    @cached_property
    def fingerprint(self) -> str:
        array = as_array(self.operand)
        if array is None or array.dtype != FLOAT32:
            return ""
        digest = hashlib.sha256(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array, "<f4").data)
        return digest.hexdigest()[:16]


def find_sites(graph: Graph) -> list[Site]:
    sites, seen = [], Counter[str]()
    for node in filter(_is_layer, graph.nodes):
        described = _DESCRIBED.fullmatch(node.origin)
        name = described["name"] if described else node.origin or node.op.name
        # Attention is two products, and stored calibrations number the layers after it so.
        for _ in range(2 if node.op is scaled_dot_product_attention else 1):
            seen[name] += 1
            sites.append(Site(name if seen[name] == 1 else f"{name} #{seen[name]}", node))
    return sites


def _is_layer(node: Node) -> bool:
    if node.op is GATHER:
        table = as_array(node.inputs[0])
        takes_rows = node.attrs["axis"] == 0 and len(node.inputs) == 2 and node.inputs[0].rank == 2
        return takes_rows and table is not None and table.dtype == FLOAT32 and table.size >= _LARGE_TABLE
    return node.op in (CONV, MATMUL, scaled_dot_product_attention) and not dtypes.is_integer(node.outputs[0].dtype)
