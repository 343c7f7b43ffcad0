"""Embeddings and their gradients."""

from netkiln import ops
from netkiln.base import dtypes
from netkiln.frontends.aten.arguments import provided, require
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value
from netkiln.ops.nn import widening


def _rows(indices: Value) -> Value:
    """Unlike other indices, these do not count from the end."""
    require(indices.dtype in (dtypes.INT32, dtypes.INT64), f"indices must be Long or Int, not {indices.dtype}")
    return provided(ops.cast(indices, dtypes.INT64), indices >= 0, "index out of range in self: it is negative")


@aten_op("embedding")
def embedding(
    table: Value, indices: Value, padding: Size = -1, by_frequency: bool = False, sparse: bool = False
) -> Value:
    require(table.rank == 2, "'weight' must be 2-D")
    return ops.take(table, _rows(indices), 0)


@aten_op("embedding_dense_backward")
@widening
def embedding_backward(gradient: Value, indices: Value, count: Size, padding: Size, by_frequency: bool) -> Value:
    rows = _rows(indices)
    if by_frequency:
        uses = ops.scatter(ops.full([count], 0, dtypes.INT64), [rows], ops.constant(1, dtypes.INT64), "add")
        gradient = gradient / ops.expand_dims(ops.cast(ops.gather(uses, [rows]), gradient.dtype), -1)
    if padding != -1:
        gradient = ops.where(ops.expand_dims(ops.equal(rows, padding), -1), 0, gradient)
    return ops.scatter(ops.full([count, gradient.shape[-1]], 0, gradient.dtype), [rows], gradient, "add")
