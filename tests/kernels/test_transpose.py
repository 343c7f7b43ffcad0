"""Transpositions in registers."""

import pytest

from netkiln import ops
from tests.support import check, each_width, graph_of, kinds_in, random_inputs, weights


@each_width
@pytest.mark.parametrize("dtype", ["float32", "int8", "float64"])
def test_any_size(width, dtype):
    x = ops.placeholder("x", [2, "a", "b"], dtype)
    graph = graph_of(ops.transpose(ops.pad(x * x, [(0, 0), (1, 0), (2, 1)]), [0, 2, 1]))
    feeds = [random_inputs(graph, {"a": a, "b": b}) for a, b in [(0, 0), (1, 5), (15, 13), (70, 3), (63, 141)]]
    assert kinds_in(check(graph, *feeds, width=width)) == ["Map" if width == "scalar" else "Transpose"]


@pytest.mark.parametrize("planes", [2, 3, 4])
def test_a_few_planes_interleave(planes):
    graph = graph_of(ops.transpose(ops.placeholder("x", [2, planes, "a"]) + 1, [0, 2, 1]))
    feeds = [random_inputs(graph, {"a": a}) for a in (1, 16, 37, 2050)]
    assert kinds_in(check(graph, *feeds)) == ["Transpose"]


@each_width
def test_padding_that_masks_half_of_a_wide_vector(width):
    picture = ops.transpose(ops.placeholder("picture", [1, 3, 9, 7]), [0, 2, 3, 1])
    product = ops.placeholder("x", [120, 8]) @ weights([8, 16])
    shortcut = ops.pad(ops.placeholder("narrow", [118, 5]), [(1, 1), (0, 11)], 0.0)
    check(graph_of(ops.pad(picture, [(0, 0), (1, 1), (1, 1), (0, 0)], 0.0), product + shortcut), width=width)
