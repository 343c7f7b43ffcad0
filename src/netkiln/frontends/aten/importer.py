"""Turns a program from `torch.export` into a graph."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._export.utils import _get_decomp_for_cia
from torch.export import ExportedProgram
from torch.export.decomp_utils import PRESERVED_ATEN_CIA_OPS
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec
from torch.utils._pytree import TreeSpec

from netkiln import ops
from netkiln.base.dtypes import INT64, Array
from netkiln.base.errors import InputError, ModelError, UnsupportedError
from netkiln.base.pages import LEAST_SPILLED, spill_arrays
from netkiln.frontends.aten import guards
from netkiln.frontends.aten.decompositions import corrected_tracing, decompositions
from netkiln.frontends.aten.dtypes import Weak, from_torch, tensor_of
from netkiln.frontends.aten.errors import Missing, SymbolicSize
from netkiln.frontends.aten.lists import list_decompositions
from netkiln.frontends.aten.registry import supports
from netkiln.frontends.aten.symbols import Symbols, expression_of
from netkiln.frontends.aten.translation import Translation, array_of, bind_inputs, constant_of, size_names, source_name
from netkiln.frontends.shapes import NamedShape, check_input_names, size_replacements
from netkiln.ir import Dim, Graph, Needs, Requirement, Value
from netkiln.ir.graph import Traits
from netkiln.ops.fourier import Complex

_WRITTEN = OutputKind.USER_INPUT_MUTATION  # a run leaves its inputs alone, so these are outputs on request
_STATE = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION


def functional(program: ExportedProgram) -> ExportedProgram:
    """The same program in the table's operators, as far as decompositions get, with nothing done in place."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    preserved = [(op, _get_decomp_for_cia(op)) for op in PRESERVED_ATEN_CIA_OPS]  # which PyTorch's table leaves out
    table = {
        op: decomposition
        for op, decomposition in (*torch.export.default_decompositions().items(), *preserved)
        if op.has_kernel_for_dispatch_key(composite) and not supports(op)
    }
    try:
        # The warnings are PyTorch's, about its own code.
        with warnings.catch_warnings(action="ignore", category=FutureWarning), corrected_tracing():
            program = program.run_decompositions({**table, **list_decompositions(), **decompositions()})
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot decompose the program: {str(error).partition(chr(10))[0]}") from error
    return program


def digest(program: ExportedProgram) -> str:
    """Of all that the graph depends on."""
    text = program.graph_module.print_readable(print_output=False, include_stride=True)
    parts = text, program.graph_signature, program.range_constraints, program._guards_code, program.call_spec
    hashed = hashlib.sha256(str(parts).encode())
    for name, tensor in {**program.state_dict, **program.constants}.items():
        if isinstance(tensor, Tensor) and tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        hashed.update(name.encode() + (array_of(tensor).tobytes() if isinstance(tensor, Tensor) else b""))
    return hashed.hexdigest()


def import_program(program: ExportedProgram, shapes: Mapping[str, NamedShape], outputs: Sequence[str] | None) -> Graph:
    """The graph of a `functional` program. `shapes` and `outputs` are as for an ONNX model."""
    placeholders = dict(
        zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    )
    own = [node for node, spec in placeholders.items() if spec.kind == InputKind.USER_INPUT]
    symbols, needs = Symbols(), Needs()
    try:
        inputs, given = _inputs(own, shapes, symbols)
        require_ranges(program, own, symbols, needs)
    except ModelError as error:
        raise InputError(f"with these shapes, {error}") from None
    stored = {**program.state_dict, **program.constants}
    changed = {spec.target for spec in program.graph_signature.output_specs if spec.kind in _STATE}
    state: list[Value] = []
    complex_weights: dict[fx.Node, Any] = {}
    spilled = _spilled(stored) if weight_bytes(program) >= LEAST_SPILLED else {}
    for node, spec in placeholders.items():
        tensor = stored.get(spec.target or "")
        if isinstance(tensor, Tensor) and spec.target in changed:
            given[node] = ops.placeholder(str(spec.target), tensor.shape, from_torch(tensor.dtype))
            state.append(given[node])
        elif isinstance(tensor, Tensor) and node.users and tensor.is_complex():
            complex_weights[node] = constant_of(tensor)
        elif isinstance(tensor, Tensor) and node.users:
            given[node] = ops.constant(spilled[spec.target] if spec.target in spilled else array_of(tensor))
            given[node].name = spec.target
    try:
        translation = Translation(program.graph_module, given | complex_weights, symbols)
    except SymbolicSize as error:
        raise UnsupportedError(f"{error}. Fix the inputs' sizes with `shapes`.") from None
    results = results_of(program, translation)
    named = {**{str(value.name): value for value in given.values()}, **name_values(translation, results)}
    named |= {f"{spec.target}_updated": value for spec, value in _returned(program, translation, _WRITTEN)} | results
    if unknown := [name for name in outputs or () if name not in named]:
        raise InputError(f"the model has no value named '{unknown[0]}'")
    chosen = {name: named[name] for name in outputs or results}
    requirements = [*needs.undecided, *translation.needs.undecided]
    if not state:
        return Graph(inputs, chosen, _requirements=requirements)
    updates = {spec.target: value for kind in _STATE for spec, value in _returned(program, translation, kind)}
    buffers = {value: (stored[str(value.name)], updates[value.name]) for value in state}
    return _with_buffers(inputs, chosen, buffers, requirements)


def weight_bytes(program: ExportedProgram) -> int:
    tensors = (*program.state_dict.values(), *program.constants.values())
    return sum(each.numel() * each.element_size() for each in tensors if isinstance(each, Tensor))


def _spilled(stored: Mapping[str, Any]) -> dict[str | None, Array]:
    """Copies of the matrices, mapped from a file. Tied ones share theirs."""
    plain = {name: x for name, x in stored.items() if type(x) in (Tensor, torch.nn.Parameter) and x.dim() > 1}
    dense = {name: x for name, x in plain.items() if x.layout == torch.strided and x.is_floating_point() and x.is_cpu}
    keys = {name: (x.data_ptr(), x.dtype, x.shape, x.stride()) for name, x in dense.items()}
    distinct = {keys[name]: x for name, x in dense.items()}
    arrays = dict(zip(distinct, spill_arrays(lambda: map(array_of, distinct.values())), strict=True))
    return {name: arrays[key] for name, key in keys.items()}


def _with_buffers(
    inputs: Sequence[Value],
    outputs: Mapping[str, Value],
    buffers: Mapping[Value, tuple[Any, Value]],
    requirements: Sequence[Requirement],
) -> Graph:
    """Each buffer, with its first tensor and its update, becomes an input that an output feeds.

    One that no output depends on, such as a batch norm's statistics in training, is left out.
    """
    kept: list[Value] = []
    while True:
        feeding = {f"{value.name}_updated": buffers[value][1] for value in kept}
        firsts = {str(value.name): array_of(buffers[value][0]) for value in kept}
        graph = Graph(
            [*inputs, *kept],
            {**outputs, **feeding},
            defaults={name: array for name, array in firsts.items() if array.any()},
            _requirements=requirements,
            _traits=Traits(buffers=tuple(firsts)),
        )
        if not (more := [value for value in buffers if graph.uses[value] and value not in kept]):
            return graph
        kept += more


def _inputs(
    nodes: Sequence[fx.Node], shapes: Mapping[str, NamedShape], symbols: Symbols
) -> tuple[list[Value], dict[fx.Node, Value]]:
    """An integer that may vary is an int64 of rank 0. Any other number was traced as a constant."""
    tensors = {node: node.meta["val"] for node in nodes if isinstance(node.meta.get("val"), Tensor)}
    integers = [node for node in nodes if isinstance(node.meta.get("val"), torch.SymInt)]
    declared = size_names({node.name: example for node, example in tensors.items()})
    declared.update((node.name, []) for node in integers)
    check_input_names(shapes, declared)
    replacements = size_replacements(declared, shapes)
    inputs = {
        node: ops.placeholder(
            node.name,
            [replacements.get(size, size) for size in declared[node.name]],
            from_torch(tensors[node].dtype) if node in tensors else INT64,
        )
        for node in nodes
        if node.name in declared
    }
    values = bind_inputs([(inputs[node], example) for node, example in tensors.items()], symbols)
    for node in integers:
        symbols.bind(expression_of(node.meta["val"]), Weak(inputs[node]))
    return list(inputs.values()), dict(zip(tensors, values, strict=True))


def require_ranges(program: ExportedProgram, inputs: Sequence[fx.Node], symbols: Symbols, needs: Needs) -> None:
    examples = {node.name: node.meta.get("val") for node in inputs}
    for name, example in examples.items():
        places = enumerate(example.shape) if isinstance(example, Tensor) else [(None, example)]
        for axis, declared in places:
            limits = isinstance(declared, torch.SymInt) and program.range_constraints.get(expression_of(declared))
            if not limits:
                continue
            size = symbols.size(expression_of(declared))
            subject = (
                f"input '{name}' is {{0}}" if axis is None else f"axis {axis} of input '{name}' has the size {{0}}"
            )
            if limits.lower > 2:  # PyTorch traces as if no size were 0 or 1, but lets them be
                needs.at_least(size, int(limits.lower), f"{subject}, but the model was exported for at least {{1}}")
            if limits.upper.is_Integer:
                message = f"{subject}, but the model was exported for at most {{1}}"
                needs.nonnegative(int(limits.upper) - size, message, size, int(limits.upper))
    for condition, source in guards.assumptions(program, examples):
        if symbols.knows(condition):
            needs.nonnegative(symbols.size(condition) - 1, f"the model was exported for inputs L with {source}")


def _returned(program: ExportedProgram, translation: Translation, kind: OutputKind) -> list[tuple[OutputSpec, Any]]:
    returned: Any = fx.map_arg(program.graph.output_node().args[0], translation.operand)
    pairs = zip(program.graph_signature.output_specs, returned, strict=True)
    return [pair for pair in pairs if pair[0].kind == kind]


def results_of(program: ExportedProgram, translation: Translation) -> dict[str, Value]:
    own = _returned(program, translation, OutputKind.USER_OUTPUT)
    results: dict[str, Value] = {}
    for path, (_, result) in zip(_paths(program.call_spec.out_spec), own, strict=True):
        name = "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        while name in results:
            name += "_"
        if isinstance(result, Complex):
            raise Missing(f"the output '{name}' is complex. Return `torch.view_as_real` of it")
        if isinstance(result, Value | Weak | Dim | int | float):
            results[name] = tensor_of(result)
    if not results:
        raise ModelError("the model has no outputs")
    return results


def _paths(spec: TreeSpec) -> Iterator[tuple[int | str, ...]]:
    """The keys that lead to each leaf. Most containers, such as those of `transformers`, keep a list of theirs."""
    if spec.is_leaf():
        yield ()
    for key, child in zip(keys_of(spec.context, spec.num_children), spec.children(), strict=True):
        yield from ((key, *rest) for rest in _paths(child))


def keys_of(context: Any, count: int) -> Sequence[int | str]:
    """The names of a container's parts, from what PyTorch keeps of it, or else their positions."""
    nested = context[0] if isinstance(context, list) and context else None  # a dataclass's
    for keys in (getattr(context, "_fields", None), context, nested):
        if isinstance(keys, list | tuple) and len(keys) == count and all(isinstance(key, str | int) for key in keys):
            return keys
    return range(count)


def name_values(translation: Translation, results: Mapping[str, Value]) -> dict[str, Value]:
    """Of the nodes that one was decomposed into, the last takes its name."""
    computed = [(node, value) for node, value in translation.results.items() if node.op == "call_function"]
    last = {source_name(node): node for node, value in computed if isinstance(value, Value)}
    named = {}
    for node, value in computed:
        source = source_name(node)
        name = source if last.get(source) is node else f"{source}/{node.name}"
        if isinstance(value, Value) and results.get(name, value) is value:
            named[name], value.name = value, value.name or name
    return named
