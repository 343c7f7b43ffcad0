import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netkiln.ir import dim
from netkiln.kernels.core.formula import Index

a, b, c = map(dim.symbol, "abc")

_BINARY = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "min": (dim.minimum, min),
    "max": (dim.maximum, max),
    ">=": (dim.at_least, operator.ge),
    "==": (dim.equals, operator.eq),
    "//": (lambda x, y: x // dim.maximum(y, 1), lambda x, y: x // max(y, 1)),
    "%": (lambda x, y: x % dim.maximum(y, 1), lambda x, y: x % max(y, 1)),
}
trees = st.recursive(
    st.sampled_from("abc") | st.integers(-4, 12),
    lambda inner: st.tuples(st.sampled_from(list(_BINARY)), inner, inner),
    max_leaves=8,
)


def build(tree, leaves, which):
    if isinstance(tree, tuple):
        return _BINARY[tree[0]][which](build(tree[1], leaves, which), build(tree[2], leaves, which))
    return leaves.get(tree, tree)


@settings(max_examples=1500)
@given(trees, st.tuples(*[st.integers(0, 20)] * 3))
def test_simplifying_keeps_values_bounds_and_proofs_true(tree, numbers):
    size = build(tree, {"a": a, "b": b, "c": c}, 0)
    expected = build(tree, dict(zip("abc", numbers, strict=True)), 1)
    assert dim.evaluate(size, dict(zip(map(dim.as_symbol, (a, b, c)), numbers, strict=True))) == expected
    assert dim.bounds(size)[0] <= expected <= dim.bounds(size)[1]
    assert expected >= 0 or not dim.is_nonnegative(size)


def test_equal_sizes_have_one_form():
    assert (a + b) * c - c * a == b * c
    assert a - a == 0
    assert (a * 12 * (b + c)) // (b + c) == 12 * a
    assert ((a + 1) // 2 + 1) // 2 == (a + 3) // 4
    assert dim.maximum(dim.maximum(a - 1, 0) - 1, 0) == dim.maximum(a - 2, 0)
    assert dim.broadcast(dim.broadcast(a, b), a, 1) == dim.broadcast(b, a)
    assert dim.broadcast(a, dim.minimum(a, 512)) == a


def test_an_index_divides_out_of_an_address():
    row, column, lane = Index("row", a), Index("column", b + c), Index("lane", 8)
    assert (row.dim * (b + c) + column.dim) // (b + c) == row.dim
    assert dim.linear_in((8 * row.dim + lane.dim) % 32, lane)[1] == 1


def test_prints_readably_and_has_no_truth():
    assert str(2 * a * b - 3 + c) == "2*a*b + c - 3"
    with pytest.raises(TypeError, match="not known"):
        bool(a)


def test_a_size_cropped_to_fit_another_broadcasts_to_that_one():
    for length in (dim.symbol("n"), dim.symbol("n") // 2):
        assert dim.broadcast(length - dim.minimum(length, 4), length - 4) == length - 4
        assert dim.broadcast(dim.maximum(length - 4, 0), length - 4) == length - 4
        assert dim.broadcast(length, length + 2 * dim.minimum(length, 2) - 4) == length  # circular padding
        assert dim.broadcast(length - 2, length - 3) not in (length - 2, length - 3)
