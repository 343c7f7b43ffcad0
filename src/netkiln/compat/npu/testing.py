"""What torch_npu's own tests import. The comparisons have its tolerances, and run on the CPU."""

import os
import random
import unittest
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from netkiln.base.dtypes import Array

_Test = TypeVar("_Test")
_NUMERIC = (Tensor, np.ndarray, np.generic, Number)


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE') or 0}"


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None
) -> tuple[Tensor, Tensor]:
    """The same random values on the CPU and the device. `item` has a NumPy type, an NPU's format and a shape."""
    dtype, _, shape = item
    values = torch.from_numpy(np.asarray(np.random.uniform(minValue, maxValue, shape)).astype(dtype))
    return values, values.to(device or get_npu_device())


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[_Test], _Test]:
    """The test runs, whichever of Ascend's chips it was written for."""
    return lambda test: test


def _as_array(x: Any) -> tuple[Array, str]:
    """The values, and the name of their type. NumPy lacks bfloat16."""
    if not isinstance(x, Tensor):
        return np.asarray(x), np.asarray(x).dtype.name
    host = x.detach().cpu()
    return (host.float() if x.dtype == torch.bfloat16 else host).numpy(force=True), str(x.dtype).removeprefix("torch.")


def _distance(x: Array, y: Array) -> Array:
    """Integers do not wrap. Equal infinities are 0 apart, and a NaN is NaN from anything."""
    with np.errstate(all="ignore"):
        if x.dtype.kind in "iu" and y.dtype.kind in "iu":
            return np.asarray(np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64), np.float64)
        return np.where(x == y, 0, np.abs(np.subtract(x, y, dtype=np.result_type(x, y, np.float32))))


def _is_list(x: object) -> bool:
    return isinstance(x, Sequence) and not isinstance(x, str | bytes)


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", 666))
        torch.manual_seed(seed)
        random.seed(seed)

    def _require(self, holds: object, problem: str, message: str | None) -> None:
        if not holds:
            self.fail(f"{problem}: {message}" if message else problem)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fails if more than the share `prec` of the elements differ by over `prec`, both absolutely and relatively."""
        if _is_list(x) and _is_list(y):
            self._require(len(x) == len(y), f"the lengths differ: {len(x)} and {len(y)}", message)
            for pair in zip(x, y, strict=True):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
        if isinstance(y, Tensor) and (_is_list(x) or (auto_trans_dtype and isinstance(x, Tensor))):
            x = torch.as_tensor(x, dtype=y.dtype, device="cpu")
        elif isinstance(x, Tensor) and _is_list(y):
            y = torch.as_tensor(y, dtype=x.dtype, device="cpu")
        (a, kind), (b, other_kind) = _as_array(x), _as_array(y)
        self._require(a.shape == b.shape, f"the shapes differ: {a.shape} and {b.shape}", message)
        self._require(kind == other_kind, f"the types differ: {kind} and {other_kind}", message)
        tolerance, floor = (prec16, 6e-8) if kind == "float16" else (0 if kind == "bool" else prec, 1e-9)
        distance = _distance(a, b)
        with np.errstate(all="ignore"):
            relative = distance / (np.maximum(np.abs(a), np.abs(b)).astype(distance.dtype) + floor)
        misses = min(a.size - np.count_nonzero(each <= tolerance) for each in (distance, relative))
        self._require(misses <= a.size * tolerance, f"{misses} of {a.size} values differ by over {tolerance}", message)

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
        *,
        msg: str = "",
    ) -> None:
        """Numbers may differ by `prec`, wherever they are in lists and dicts. NaNs must be in the same places."""
        prec, message = (None, prec) if isinstance(prec, str) else (prec, message or msg)
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message or None)
            x, y = list(x.values()), [y[key] for key in x]
        if _is_list(x) and _is_list(y):
            self._require(len(x) == len(y), f"the lengths differ: {len(x)} and {len(y)}", message)
            for first, second in zip(x, y, strict=True):
                self.assertEqual(first, second, prec, message, allow_inf, exact_dtype)
        elif all(isinstance(each, _NUMERIC) or _is_list(each) for each in (x, y)):
            tolerance = self.precision if prec is None else prec
            self._compare(x, y, tolerance, message, allow_inf, self.exact_dtype if exact_dtype is None else exact_dtype)
        else:
            super().assertEqual(x, y, message or None)

    def _compare(self, x: Any, y: Any, tolerance: float, message: str, allow_inf: bool, exact_dtype: bool) -> None:
        (a, kind), (b, other_kind) = _as_array(x), _as_array(y)
        if a.dtype.kind not in "biufc" or b.dtype.kind not in "biufc":
            self._require(np.array_equal(a, b), f"{x!r} != {y!r}", message)
            return
        if isinstance(x, Number) or isinstance(y, Number):
            a, b = a.reshape(-1), b.reshape(-1)
        elif exact_dtype:
            self._require(kind == other_kind, f"the types differ: {kind} and {other_kind}", message)
        self._require(a.shape == b.shape, f"the shapes differ: {a.shape} and {b.shape}", message)
        self._require(allow_inf or not np.isinf(a).any(), "a value is infinite, which takes allow_inf", message)
        largest = np.where(np.isnan(a) & np.isnan(b), 0, _distance(a, b)).max(initial=0)
        self._require(largest <= tolerance, f"values differ by {largest}, which is over {tolerance}", message)
