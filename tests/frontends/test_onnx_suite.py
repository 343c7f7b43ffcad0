"""Every node case of ONNX's own test suite. One that does not simply pass is in `suite_exceptions.toml`."""

import tomllib
import warnings
from pathlib import Path

import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import netkiln as nk
from tests.frontends.onnx_models import assert_same, run, run_onnx_reference

with warnings.catch_warnings(action="ignore"):
    CASES = {case.name.removeprefix("test_"): case for case in collect_testcases(None)}

EXCEPTIONS = tomllib.loads(Path(__file__).with_name("suite_exceptions.toml").read_text(encoding="utf-8"))
# For each refused case, what its error must name.
UNSUPPORTED = {name: words for words, names in EXCEPTIONS["unsupported"].items() for name in names}
ROUNDING, RANDOM, FAILS_ON_REFERENCE = (EXCEPTIONS[key] for key in ("rounding", "random", "fails_on_reference"))
LISTED = [*UNSUPPORTED, *ROUNDING, *RANDOM, *FAILS_ON_REFERENCE]
PASSING = [name for name in CASES if name not in LISTED]


def as_array(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def results(name, runner=run):
    """What `runner` gives for a case, and what the case expects."""
    case = CASES[name]
    ((inputs, expected),) = case.data_sets
    feed = {info.name: as_array(data) for info, data in zip(case.model.graph.input, inputs, strict=True)}
    return runner(case.model, feed), [as_array(data) for data in expected]


def assert_passes(name, actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(CASES[name].rtol, 2**-6 if str(getattr(theirs, "dtype", "")) == "bfloat16" else 0)
        assert_same([ours], [theirs], rtol, CASES[name].atol)


def test_the_exceptions_are_few_and_real():
    assert len(CASES) == 2228
    assert set(LISTED) <= set(CASES)
    assert len(LISTED) == len(set(LISTED))
    assert len(PASSING) >= 1750
    assert len(UNSUPPORTED) <= 30


@pytest.mark.parametrize("name", PASSING)
def test_passes(name):
    assert_passes(name, *results(name))


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_is_refused_by_name(name):
    with pytest.raises(nk.Error, match=UNSUPPORTED[name]):
        results(name)


@pytest.mark.parametrize("name", ROUNDING)
def test_misses_only_by_rounding(name):
    assert_same(*results(name), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", RANDOM)
def test_has_the_types_of_the_random_draws(name):
    actual, expected = results(name)
    assert [(array.dtype, array.shape) for array in actual] == [(array.dtype, array.shape) for array in expected]


def test_the_other_cases_fail_on_onnxs_own_reference():
    for name in FAILS_ON_REFERENCE:
        results(name)
        with pytest.raises(Exception):  # noqa: B017
            assert_passes(name, *results(name, run_onnx_reference))
