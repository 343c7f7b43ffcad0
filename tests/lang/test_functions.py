import itertools
import re

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.base import dtypes
from netkiln.ops.elementwise import LIBM
from netkiln.ops.reference import evaluate
from tests.support import each_width, graph_of, target_of

SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, 1e-38, 3.4e38, -3.4e38, 88.72, 88.73, -103.9])


def assert_identical(actual, expected):
    with np.errstate(invalid="ignore"):
        if dtypes.is_float(expected.dtype):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))
        np.testing.assert_array_equal(actual, expected)


@each_width
@pytest.mark.parametrize("function", [ops.exp, ops.log, ops.tanh, ops.erf, ops.sin, ops.cos], ids=str)
def test_a_polynomial_keeps_its_error_bound(function, width):
    every_magnitude = np.arange(0, 2**32, 40_009, dtype=np.uint32).view(np.float32)
    x = np.concatenate([SPECIAL, every_magnitude, np.linspace(-10, 10, 100_001, dtype=np.float32)])
    given = ops.placeholder("x", x.shape)
    actual = nk.compile(graph_of(function(given)), target=target_of(width)).run({"x": x})["y0"]
    exact = evaluate(graph_of(function(ops.cast(given, "float64"))), {"x": x})["y0"]
    with np.errstate(over="ignore"):
        exact[np.isinf(exact.astype(np.float32))] *= np.inf
    np.testing.assert_allclose(actual, exact, rtol=5e-7, atol=3e-45)


RARER = ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "expm1", "log1p"]


@pytest.mark.parametrize("width", ["scalar", "256"])
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-6), ("float64", 2e-15)])
def test_every_elementary_function_agrees_with_c_s_at_every_magnitude(dtype, bound, width):
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    every_magnitude = (np.arange(50_021, dtype=unsigned) * (np.iinfo(unsigned).max // 50_021)).view(dtype)
    near_one = 1 + np.float32([-1, 1])[:, None] * 2.0 ** -np.arange(1, 24)
    with np.errstate(all="ignore"):
        x = np.concatenate([SPECIAL, every_magnitude, np.linspace(-10, 10, 20_001), *near_one]).astype(dtype)
        names, given = [*RARER, "exp", "log", "tanh"], ops.placeholder("x", x.shape, dtype)
        graph = graph_of(*((LIBM.get(name) or getattr(ops, name))(given) for name in names))
        actual = nk.compile(graph, target=target_of(width)).run({"x": x})
        for name, got in zip(names, actual.values(), strict=True):
            exact = getattr(np, re.sub("^a", "arc", name))(x.astype(np.longdouble)).astype(dtype)
            tiny = 4 * np.finfo(dtype).smallest_subnormal
            np.testing.assert_allclose(got, exact, rtol=bound, atol=tiny, err_msg=name)
            np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]), name)


def test_a_power_has_c_s_special_cases_and_its_accuracy():
    values = np.float32([*SPECIAL, 2, -2, 3, -3, 0.5, -0.5, 1.7, -1.7, 1.0000001, 0.9999999, 37.3, 2**24, 1e-20])
    a, b = np.float32(list(itertools.product(values, repeat=2))).T
    graph = graph_of(ops.placeholder("a", a.shape) ** ops.placeholder("b", b.shape))
    with np.errstate(all="ignore"):
        exact = (a.astype(np.float64) ** b).astype(np.float32)
    actual = nk.compile(graph).run({"a": a, "b": b})["y0"]
    np.testing.assert_allclose(actual, exact, rtol=2e-7, atol=2e-45)
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))


def all_codes(dtype):
    bits = dtypes.type_info(dtype).bits
    return np.arange(2**bits, dtype=f"u{dtype.itemsize}").view(dtype)


@pytest.mark.parametrize("target", ["host", "x86-64"] if target_of(None).architecture == "x86_64" else ["host"])
@pytest.mark.parametrize("dtype", list(map(dtypes.as_dtype, dtypes.NARROW_FLOATS + dtypes.NARROW_INTEGERS)), ids=str)
def test_narrow_types_convert_as_ml_dtypes_does(dtype, target):
    codes = all_codes(dtype)
    with np.errstate(all="ignore"):
        steps = np.sort(codes.astype(np.float32))
        ties = steps[1:] / 2 + steps[:-1] / 2
        wide = np.concatenate([SPECIAL, steps, ties, np.nextafter(ties, 0), ties * np.float32(1.000001), steps * 1.04])
    wide = (
        wide[~np.isnan(wide)] if dtype.itemsize == 1 and dtypes.type_info(dtype).bits < 8 else wide
    )  # these have no NaN
    # Versions of ml_dtypes disagree on how this type rounds between its two smallest values.
    wide = wide[(wide <= 2.0**-127) | ~(wide < 2.0**-126)] if dtype.name == "float8_e8m0fnu" else wide
    narrow, floats = ops.placeholder("narrow", codes.shape, dtype), ops.placeholder("wide", wide.shape)
    graph, feed = graph_of(ops.cast(narrow, "float32"), ops.cast(floats, dtype)), {"narrow": codes, "wide": wide}
    actual = nk.compile(graph, target=target).run(feed)
    for name, expected in evaluate(graph, feed).items():
        assert_identical(actual[name], expected)


STANDARD = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]


def extremes(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.concatenate([SPECIAL, [2.5, -2.5, 127.9, 255.5, 2**31, -(2**31), 2**63, 2**64]]).astype(dtype)
    low, high = dtypes.finite_range(dtype)
    return np.array([n for n in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 31, 64, high) if low <= n <= high], dtype)


@pytest.mark.parametrize("dtype", STANDARD)
def test_casts_between_standard_types_are_defined_everywhere(dtype):
    x = extremes(dtype)
    given = ops.placeholder("x", x.shape, dtype)
    graph = graph_of(*(ops.cast(given, other) for other in STANDARD))
    actual = nk.compile(graph).run({"x": x})
    for name, expected in evaluate(graph, {"x": x}).items():
        assert_identical(actual[name], expected)


@pytest.mark.parametrize("width", ["scalar", "256"])
@pytest.mark.parametrize("dtype", STANDARD[1:])
def test_arithmetic_on_extremes_neither_traps_nor_differs(dtype, width):
    pairs = np.array(list(itertools.product(extremes(dtype), repeat=2)), dtype)
    a, b = ops.placeholder("a", [len(pairs)], dtype), ops.placeholder("b", [len(pairs)], dtype)
    results = [a + b, a - b, a * b, a / b, ops.remainder(a, b), ops.maximum(a, b), ops.minimum(a, b), a < b, a >= b]
    results += [-a, ops.absolute(a), ops.equal(a, b)]
    results += [ops.floor(a), ops.rint(a), ops.sqrt(a)] if "float" in dtype else [a << b, a >> b, a**b, ~a, a ^ b]
    graph, feed = graph_of(*results), {"a": pairs[:, 0], "b": pairs[:, 1]}
    actual = nk.compile(graph, target=target_of(width)).run(feed)
    for name, expected in evaluate(graph, feed).items():
        np.testing.assert_array_equal(actual[name], expected, err_msg=str(graph.outputs[name].op))
