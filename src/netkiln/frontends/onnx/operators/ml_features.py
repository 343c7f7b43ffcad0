"""Scalers, imputers and encoders. Strings come here as numbers, from `strings.py`."""

import numpy as np

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, INT64, Array
from netkiln.base.errors import ModelError
from netkiln.frontends.deferred import sizes_in
from netkiln.frontends.onnx.operators.ml_scores import ML, Floats, Ints, floats
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value, dim
from netkiln.ops.dynamic import checked
from netkiln.ops.movement import pad_axis


@onnx_op(domain=ML)
def ArrayFeatureExtractor(x: Value, indices: Value) -> Value:
    return ops.take(x if x.rank > 1 else ops.expand_dims(x, 0), ops.reshape(indices, [indices.size]), -1)


@onnx_op(domain=ML)
def Binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return ops.cast((x if dtypes.is_float(x.dtype) else ops.cast(x, FLOAT32)) > threshold, x.dtype)


@onnx_op(domain=ML)
def FeatureVectorizer(*parts: Value, inputdimensions: Ints) -> Value:
    columns = []
    for part, width in zip(parts, inputdimensions, strict=True):
        rows = part if part.rank > 1 else ops.reshape(part, [1, part.size])
        rows = ops.reshape(rows, [rows.shape[0], dim.product(rows.shape[1:])])
        columns.append(pad_axis(ops.cast(rows, FLOAT32), 1, 0, width - rows.shape[1]))
    return ops.concat(columns, 1)


@onnx_op(domain=ML)
def Imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = ops.is_nan(x) if np.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(is_missing, ops.constant(imputed_value_floats or imputed_value_int64s, x.dtype), x)


@onnx_op(domain=ML)
def Normalizer(x: Value, *, norm: str = "MAX") -> Value:
    x = ops.cast(x, FLOAT32)
    if norm not in ("MAX", "L1", "L2"):
        raise ModelError(f"its norm is '{norm}', not MAX, L1 or L2")
    if norm == "MAX":
        size = ops.reduce_max(x, -1)
    else:
        size = ops.reduce_sum(ops.absolute(x), -1) if norm == "L1" else ops.sqrt(ops.reduce_sum(x * x, -1))
    return ops.where(ops.equal(size, 0), x, x / size)


@onnx_op(domain=ML)
def Scaler(x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    x = x if x.dtype == dtypes.FLOAT64 else ops.cast(x, FLOAT32)
    return ops.cast((x - ops.cast(floats(offset), x.dtype)) * ops.cast(floats(scale), x.dtype), FLOAT32)


@onnx_op(domain=ML)
def OneHotEncoder(x: Value, *, cats_int64s: Ints, zeros: int = 1) -> Value:
    y = ops.cast(ops.equal(ops.expand_dims(ops.cast(x, INT64), -1), ops.constant(cats_int64s, INT64)), FLOAT32)
    if zeros:
        return y
    (unknown,) = sizes_in(ops.reduce_sum(ops.cast(ops.reduce_max(y, -1) < 1, INT64), keepdims=False), "a count")
    return checked(y, lambda needs: needs.equal(unknown, 0, "{0} of its values are in none of its categories"))


@onnx_op(domain=ML)
def LabelEncoder(
    x: Value,
    *,
    keys_int64s: Ints = (),
    keys_floats: Floats = (),
    keys_tensor: Array | None = None,
    values_int64s: Ints = (),
    values_floats: Floats = (),
    values_tensor: Array | None = None,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
) -> Value:
    keys = np.array(keys_int64s or keys_floats if keys_tensor is None else keys_tensor, x.dtype)
    values = np.array(values_floats, FLOAT32) if values_floats else np.array(values_int64s, INT64)
    values = values if values_tensor is None else values_tensor
    if keys.shape != values.shape or keys.ndim != 1 or not keys.size:
        raise ModelError(f"it has {keys.size} keys and {values.size} values")
    default = default_float if dtypes.is_float(values.dtype) else default_int64
    otherwise = ops.constant(default if default_tensor is None else default_tensor.item(), values.dtype)
    order = np.argsort(keys, kind="stable")  # NaN comes last, and so does the last of equal keys, which counts
    keys, values = keys[order], values[order]
    if np.isnan(keys[-1]):
        otherwise = ops.where(ops.is_nan(x), ops.constant(values[-1]), otherwise)
    place = _last_at_most(ops.constant(keys), len(keys), x)
    return ops.where(
        ops.equal(ops.take(ops.constant(keys), place, 0), x), ops.take(ops.constant(values), place, 0), otherwise
    )


def _last_at_most(keys: Value, count: int, x: Value) -> Value:
    """A binary search of sorted keys, which gives 0 where there is none."""
    place = ops.full(x.shape, 0, INT64)
    while count > 1:
        half = count // 2
        place, count = ops.where(ops.take(keys, place + half, 0) <= x, place + half, place), count - half
    return place
