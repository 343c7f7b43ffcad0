import pytest

from netkiln.compiler import Build
from netkiln.ir.verifier import verify
from netkiln.lang.targets import host
from tests.compiler.random_graphs import GraphMaker
from tests.support import WIDTHS, check, random_inputs

SIZES = [{"a": 3, "b": 19}, {"a": 1, "b": 8}, {"a": 0, "b": 2}, {"a": 10, "b": 1}]


@pytest.mark.parametrize("seed", range(120))
def test_optimised_code_equals_the_reference(seed):
    graph = GraphMaker(seed).make(steps=4 + seed % 12)
    feeds = [random_inputs(graph, sizes, seed) for sizes in SIZES]
    check(graph, *feeds, width=list(WIDTHS)[seed // 12 % len(WIDTHS)], tolerance=1e-4)


@pytest.mark.parametrize("seed", range(1000, 1030))
def test_passes_keep_a_graph_valid(seed):
    graph = GraphMaker(seed).make(steps=15)
    build = Build(graph, host())
    for stage in (graph, build.optimised, build.lowered):
        verify(stage)
        assert [value.type for value in stage.outputs.values()] == [value.type for value in graph.outputs.values()]
    launched = [call.step.kind for call in build.planned.calls]
    assert str(build.fused).count("store ") >= bool(launched)
    assert all(f"{kind}(" in str(stage) for kind in launched for stage in (build.selected, build.planned))
