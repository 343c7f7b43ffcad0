"""Builds small ONNX models and runs them, in netkiln and in its peers.

With NETKILN_TEST_EVALUATOR=reference, netkiln's graphs run in NumPy instead of being compiled. That tells a fault
of the importer from one of the compiler.
"""

import itertools
import os

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import netkiln as nk
from netkiln.base import dtypes
from netkiln.frontends.deferred import Undecided
from netkiln.frontends.onnx import import_model
from netkiln.ir.verifier import verify
from netkiln.ops.reference import evaluate

USES_REFERENCE = os.environ.get("NETKILN_TEST_EVALUATOR") == "reference"


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def ints(*entries):
    return np.array(entries, np.int64)


def tensor_info(name, shape, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_graph(nodes, inputs, outputs, constants=None):
    """`inputs` maps names to example arrays, or lists `tensor_info`s. An output may be just a name."""
    if isinstance(inputs, dict):
        inputs = [tensor_info(name, array.shape, array.dtype) for name, array in inputs.items()]
    outputs = [onnx.ValueInfoProto(name=each) if isinstance(each, str) else each for each in outputs]
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]
    return helper.make_graph(nodes, "graph", inputs, outputs, initializers)


def make_model(nodes, inputs, outputs, constants=None, *, opset=21, domains=(), **fields):
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    graph = make_graph(nodes, inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=imports, **{"ir_version": 10, **fields})


def parse(text, opset=21):
    """A model from a graph in ONNX's text syntax, and any functions after it, which have the domain "my"."""
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> {text}')


def node_model(op_type, *arrays, opset=21, outputs=1, constant=(), symbolic=False, domain="", **attributes):
    """A model of one node, and its inputs.

    An array of None is an input left out, and those at the positions in `constant` become initializers. With
    `symbolic`, every size of the first input is a name.
    """
    names = ["" if array is None else f"x{position}" for position, array in enumerate(arrays)]
    given = {name: np.asarray(array) for name, array in zip(names, arrays, strict=True) if name}
    constants = {names[position]: given.pop(names[position]) for position in constant if names[position]}
    results = [f"y{position}" for position in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    model = make_model([node], given, results, constants, opset=opset, domains=[domain] if domain else [])
    if symbolic:
        for axis, size in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
            size.dim_param = f"size{axis}"
    return model, given


def run_reference(model, inputs, seed=0):
    """The outputs, as a list, of the imported graph run in NumPy."""
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | inputs
    shapes, values = {}, {}
    while True:
        try:
            graph = import_model(model, shapes=shapes, values=values)
        except Undecided as undecided:
            assert undecided.shapes - shapes.keys() or undecided.values - values.keys()
            shapes.update({name: arrays[name].shape for name in undecided.shapes})
            values.update({name: arrays[name] for name in undecided.values})
        else:
            verify(graph)
            return list(evaluate(graph, inputs, seed).values())


def runner_for(model):
    """Compiles `model`, and returns a function from inputs to a list of outputs."""
    if USES_REFERENCE:
        seeds = itertools.count()
        return lambda inputs: run_reference(model, inputs, next(seeds))
    compiled = nk.compile(model, cache=False)
    return lambda inputs: list(compiled.run(inputs).values())


def run(model, inputs):
    return runner_for(model)(inputs)


def run_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def run_onnx_reference(model, inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, inputs)


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Compares two lists of results: floats within the tolerances, and all else exactly."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is None:
            assert theirs is None
            continue
        if isinstance(ours, dict):
            assert list(ours) == list(theirs)
            ours, theirs = np.array(list(ours.values())), np.array(list(theirs.values()))
        if isinstance(ours, list):
            assert isinstance(theirs, list)
            assert_same(ours, theirs, rtol, atol)
            continue
        theirs = np.asarray(theirs)
        theirs = theirs.astype(object) if theirs.dtype.kind == "U" else theirs
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if dtypes.is_float(ours.dtype):
            np.testing.assert_allclose(ours.astype(np.float64), theirs.astype(np.float64), rtol, atol)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check_model(model, inputs, *, peer=run_onnxruntime, runner=run, rtol=1e-4, atol=1e-5):
    assert_same(runner(model, inputs), peer(model, inputs), rtol, atol)


def check_node(op_type, *arrays, peer=run_onnxruntime, runner=run, rtol=1e-4, atol=1e-5, **options):
    """Asserts that one node gives what `peer` does. `options` are those of `node_model`."""
    check_model(*node_model(op_type, *arrays, **options), peer=peer, runner=runner, rtol=rtol, atol=atol)
