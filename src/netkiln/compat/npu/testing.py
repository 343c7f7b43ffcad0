"""What torch_npu's own tests import. The comparisons have its tolerances, and run on the CPU."""

import inspect
import itertools
import os
import random
import unittest
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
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
    dtype, _, shape, *_ = item
    values = torch.from_numpy(np.asarray(np.random.uniform(minValue, maxValue, shape)).astype(dtype))
    return values, values.to(device or get_npu_device())


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: str | None = None,
) -> tuple[Tensor, Tensor]:
    """As in torch_npu, any type but bool, float16 and float32 gives int32."""
    if dtype in (torch.float16, torch.float32):
        values = torch.from_numpy(np.asarray(np.random.uniform(min_value, max_value, shape))).to(dtype)
    else:
        low, high = (0, 1) if dtype == torch.bool else (min_value, max_value)
        values = torch.from_numpy(np.asarray(np.random.randint(low, high + 1, shape)))
        values = values.to(dtype if dtype == torch.bool else torch.int32)
    values = values.masked_fill(values == 0, 1) if no_zero else values
    return values, values.to(device or get_npu_device())


def test_2args_broadcast(fn: Callable[[Tensor, Tensor], Tensor]) -> list[list[Array]]:
    """The results of `fn` on the CPU and on the device, for two ways to broadcast."""
    results = []
    for shape in ((1, 1, 1), (4, 5)):
        on_cpu, on_device = zip(
            *(create_common_tensor([np.float32, -1, each], 0, 1) for each in ((2, 3, 4, 5), shape)), strict=True
        )
        results.append([fn(*on_cpu).numpy(), fn(*on_device).cpu().numpy()])
    return results


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[[_Test], _Test]:
    """The test runs, whichever release of Ascend's libraries it was written for."""
    return lambda test: test


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Any], Any]:
    return unittest.skipIf(npu_number_needed > 1, f"it needs {npu_number_needed} devices, and netkiln has one")


def _listing(attribute: str, *values: object) -> Callable[[_Test], _Test]:
    def mark(test: _Test) -> _Test:
        setattr(test, attribute, values)
        return test

    return mark


Dtypes, Formats = partial(_listing, "dtypes"), partial(_listing, "formats")


def instantiate_tests(cls: type) -> type:
    """Makes a test for each of the `Dtypes` and `Formats` that a method lists."""
    for name, method in list(vars(cls).items()):
        lists = {word: getattr(method, f"{word}s") for word in ("dtype", "format") if hasattr(method, f"{word}s")}
        if not lists:
            continue
        parameters = inspect.signature(method).parameters
        keywords = [next(each for each in parameters if word in each) for word in lists]
        for values in itertools.product(*lists.values()):
            given = dict(zip(keywords, values, strict=True)) | ({"device": "npu"} if "device" in parameters else {})
            suffix = "".join(f"_{value}".replace("torch.", "") for value in values)
            setattr(cls, name + suffix, _bound(method, given))
        delattr(cls, name)
    return cls


def _bound(method: Callable[..., Any], given: Mapping[str, Any]) -> Callable[[Any], Any]:
    return wraps(method)(lambda self: method(self, **given))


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
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = get_npu_device()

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
        self._require(np.array_equal(np.isnan(a), np.isnan(b)), "the values differ in where they are NaN", message)
        distance = np.where(np.isnan(a), 0, _distance(a, b))
        if kind == "bfloat16":  # every element counts, against the wider tolerance
            misses = np.count_nonzero(distance > prec16 * (1 + np.abs(b)))
            self._require(not misses, f"{misses} of {a.size} values differ by over {prec16}", message)
            return
        with np.errstate(all="ignore"):
            relative = np.where(
                distance == 0, 0, distance / (np.maximum(np.abs(a), np.abs(b)).astype(distance.dtype) + floor)
            )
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

    def assertNotEqual(self, x: Any, y: Any, prec: float | str | None = None, message: str = "") -> None:
        try:
            self.assertEqual(x, y, prec, allow_inf=True)
        except self.failureException:
            return
        self._require(False, "the values are equal", prec if isinstance(prec, str) else message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str = "",
        delta: float | None = None,
        allow_inf: bool = False,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg, allow_inf)

    def assertTensorsSlowEqual(self, x: Tensor, y: Tensor, prec: float | None = None, message: str = "") -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)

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
