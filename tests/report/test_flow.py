"""The fused graph's edges, and their lanes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import netkiln as nk
from netkiln import ops
from netkiln.compiler import Build
from netkiln.lang.targets import host
from netkiln.report.flow import Port, flow_of
from netkiln.report.lanes import _assign
from tests.support import weights

X, Y = Port("input", "x"), Port("output", "y")


def flow(inputs, outputs, **shapes):
    return flow_of(Build(nk.Graph(inputs, outputs), host()), shapes)


def test_a_residual_block_has_its_edges_and_its_intensity():
    x = ops.placeholder("x", ["n", 192])
    found = flow([x], {"y": ops.relu(x @ weights([192, 192])) @ weights([192, 192], seed=2) + x}, x=(10, 192))
    assert list(found.sources.items()) == [(X, []), (0, [X]), (1, [0, X]), (Y, [1])]
    assert found.intensities[0] == pytest.approx(2 * 10 * 192 * 192 / (4 * (2 * 10 + 192) * 192), rel=0.1)


def test_every_part_of_a_concatenation_feeds_its_reader():
    x, unused = ops.placeholder("x", [4, 8]), ops.placeholder("unused", [1])
    found = flow([x, unused], {"y": ops.softmax(ops.concat([ops.exp(x), x], 1)), "same": x})
    assert (found.sources[2], found.sources[Port("output", "same")]) == ([0, 1], [X])
    assert found.sources[Port("input", "unused")] == []


def test_edges_pass_into_branches_and_out_again():
    x, flag = ops.placeholder("x", [8]), ops.placeholder("flag", [], "bool")
    (chosen,) = ops.cond(flag, lambda: [ops.exp(x)], lambda: [ops.sin(x)])
    found = flow([x, flag], {"y": chosen * np.float32(2)})
    assert [found.sources[each] for each in (0, 1, 2, Y)] == [[X], [X], [0, 1], [2]]


@given(st.lists(st.sets(st.integers(0, 30), max_size=4), max_size=30))
def test_following_a_lane_upwards_finds_the_source(choices):
    sources = {vertex: sorted(each for each in chosen if each < vertex) for vertex, chosen in enumerate(choices)}
    carried = {}
    for vertex, row in enumerate(_assign(sources)):
        assert [carried[lane] for lane in row.incoming] == sources[vertex]
        assert row.lane not in row.passing
        carried = {lane: carried[lane] for lane in row.passing} | ({row.lane: vertex} if row.is_read else {})
    assert not carried
