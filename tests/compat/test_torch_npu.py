"""torch_npu's names, and the comparisons of its test helpers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from netkiln.compat.npu import testing

ONES = torch.ones(20_000)
INF, NAN = float("inf"), float("nan")


def spoilt(count):
    return torch.cat([ONES[:count] * 2, ONES[count:]])


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (ONES * 1000, ONES * 1000.09),
        (ONES * 0, ONES * 9e-5),
        (ONES, spoilt(2)),
        (ONES.half(), ONES.half() + 2**-10),
        ([ONES.bfloat16(), 1.0], (ONES.bfloat16(), 1.0)),
        (ONES[:2], [1, 1]),
        (ONES * NAN, ONES * NAN),
        (ONES.bfloat16() / 16, ONES.bfloat16() / 16 + 2**-10),
        (ONES[:0].numpy(), ONES[:0].numpy()),
    ],
)
def test_rtol_equal_accepts(x, y):
    testing.TestCase().assertRtolEqual(x, y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (ONES, ONES * 1.00011, "20000 of 20000 values differ"),
        (ONES * 0, ONES * 1.1e-4, "values differ"),
        (ONES, spoilt(3), "3 of 20000"),
        (ONES.half(), ONES.half() + 2**-9, "over 0.001"),
        (ONES, ONES * NAN, "values differ"),
        (ONES, torch.cat([ONES[:1] * NAN, ONES[1:]]), "where they are NaN"),
        (ONES.bfloat16(), spoilt(1).bfloat16(), "1 of 20000"),
        (np.int8([-128]), np.int8([127]), "values differ"),
        (np.array([True]), np.array([False]), "values differ"),
        (ONES, ONES[None], "shapes differ"),
        (ONES, ONES.double(), "types differ"),
        ([ONES, ONES], [ONES], "lengths differ"),
    ],
)
def test_rtol_equal_can_fail(x, y, message):
    with pytest.raises(AssertionError, match=message):
        testing.TestCase().assertRtolEqual(x, y)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (ONES, ONES + 9e-6),
        (ONES * NAN, ONES * NAN),
        (ONES[:1], 1),
        ({"a": [ONES, "text", None]}, {"a": (ONES.double(), "text", None)}),
        (ONES.shape, (20_000,)),
    ],
)
def test_equal_accepts(x, y):
    testing.TestCase().assertEqual(x, y)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (ONES, ONES + 1.1e-5),
        (ONES * 1000, ONES * 1000.001),
        (ONES, spoilt(1)),
        (ONES, ONES * NAN),
        (ONES * INF, ONES * INF),
        (ONES[:0], ONES[:0, None]),
        (2**62, 2**62 + 1),
        (torch.Size([2, 0]), torch.Size([2, 1])),
        ({"a": 1}, {"b": 1}),
        ("a", "b"),
        (ONES[0], None),
    ],
)
def test_equal_can_fail(x, y):
    with pytest.raises(AssertionError):
        testing.TestCase().assertEqual(x, y)


def test_a_script_runs_all_its_tests_and_reports_the_one_that_fails():
    command = [sys.executable, "-m", "netkiln", "compat", Path(__file__).with_name("npu_script.py")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "FAIL: test_that_is_wrong" in result.stderr, result.stderr
    assert "Ran 12 tests" in result.stderr and result.stderr.endswith("FAILED (failures=1, skipped=1)\n"), result.stderr
