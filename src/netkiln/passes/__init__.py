"""Rewrites of a graph that help on every target."""

from netkiln.ir import Graph
from netkiln.ir.rewrite import rewrite
from netkiln.passes.affine import fold_into_weights
from netkiln.passes.fold import capture_constants, expose_constant_keys, fold_constants, merge_duplicates
from netkiln.passes.layout import sink_transposes
from netkiln.passes.quantized import has_bytes, multiply_as_integers
from netkiln.passes.recognise import recognise_composites
from netkiln.passes.regrouping import sink_through_reshapes
from netkiln.passes.simplify import simplify
from netkiln.passes.state import expose_caches
from netkiln.passes.stored import keep_narrow, widen_stored

CLEAN_UP = (fold_constants, capture_constants, simplify, merge_duplicates)


def optimise(graph: Graph, *, keeps_narrow: bool = False) -> Graph:
    """Unless it `keeps_narrow` the weights that are stored so, they become float32 constants."""
    graph = keep_narrow(graph) if keeps_narrow else rewrite(graph, widen_stored)
    graph = rewrite(graph, multiply_as_integers) if has_bytes(graph) else graph
    graph = rewrite(graph, expose_caches, *CLEAN_UP, expose_constant_keys, recognise_composites)
    graph = rewrite(graph, *CLEAN_UP, sink_transposes, sink_through_reshapes)
    return rewrite(graph, *CLEAN_UP, fold_into_weights)
