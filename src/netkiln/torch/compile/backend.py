"""`torch.compile(backend="netkiln")`. AOT autograd hands over functional graphs, which compile at their first call."""

import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._inductor.inductor_prims  # defines prims.fma, which Dynamo writes for `addcmul_`
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils.checkpoint import CheckpointPolicy

from netkiln.base.dtypes import Array
from netkiln.base.lazy import remember
from netkiln.frontends.aten.decompositions import corrected_tracing, decompositions
from netkiln.frontends.aten.errors import SymbolicSize
from netkiln.frontends.aten.lists import list_decompositions
from netkiln.frontends.aten.translation import array_of
from netkiln.torch.compile.matrices import Matrix, packed_operands
from netkiln.torch.compile.programs import MOST_SHAPES, Ending, Program, kind_of_integer
from netkiln.torch.marks import Snapshot, mark, read_address

PATIENCE = 16  # the calls for which weights must stay as they are before they are compiled in again


def compile_graph(module: fx.GraphModule, examples: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """`settings` has `torch.compile`'s `mode` and `options`, which are Inductor's and change nothing here."""
    compiler = aot_autograd(
        fw_compiler=lambda graph, _: _boxed(_Compiled(graph, {}).run),
        inference_compiler=lambda graph, _: _boxed(_Inference(graph).run),
        decompositions={
            **list_decompositions(),
            **decompositions(),
            torch.ops.prims.fma.default: lambda a, b, c: a * b + c,
        },
        partition_fn=_partition,
    )
    # With oneDNN on, an LSTM would be traced as that library's own operator.
    without_onednn = torch.backends.mkldnn.flags(
        enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None
    )
    with without_onednn, corrected_tracing():
        return compiler(module, examples)


def _partition(joint: fx.GraphModule, *arguments: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """A checkpointed region keeps its random numbers, since a graph cannot draw the same ones again."""
    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for each in (node, *(user for user in node.users if user.target is operator.getitem)):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *arguments, **options)


def _boxed(run: Callable[[Sequence[Any]], Any]) -> Callable[[list[Any]], Any]:
    def call(arguments: list[Any]) -> Any:
        return run(arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


class _Compiled:
    """A graph, compiled for all sizes if it can be, and otherwise for each that comes."""

    def __init__(self, module: fx.GraphModule, matrices: Mapping[fx.Node, Matrix]) -> None:
        self._module, self._ending, self._matrices = module, Ending(module), matrices
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._integers = [n for n, each in enumerate(examples) if isinstance(each, torch.SymInt)]
        self._varying = [n for n, each in enumerate(examples) if isinstance(each, Tensor) and has_free_symbols(each)]
        self._needs_sizes = False
        self._programs: dict[Hashable, Program] = {}

    def run(self, arguments: Sequence[Any]) -> Any:
        return self.run_with(self._programs, dict, arguments)

    def run_with(
        self, programs: dict[Hashable, Program], constants: Callable[[], Mapping[int, Array]], arguments: Sequence[Any]
    ) -> Any:
        key: Hashable = tuple([kind_of_integer(arguments[position]) for position in self._integers])
        if self._needs_sizes:
            key = ("fixed", *(arguments[n] for n in self._integers), *(arguments[n].shape for n in self._varying))
        try:
            program = programs.get(key)
            if program is None:
                wanted = self._ending.computed
                program = Program(self._module, wanted, arguments, constants(), self._matrices, self._needs_sizes)
                remember(programs, key, program, MOST_SHAPES)
            results = program(arguments)
        except SymbolicSize:
            if self._needs_sizes:
                raise
            self._needs_sizes = True
            return self.run_with(programs, constants, arguments)
        return self._ending.finish(*arguments, *results)


@dataclass
class _Instance:
    """What is known of one module's weights. Instances of a class share their graph."""

    patience: int
    stamp: object = None
    steady_calls: int = 0
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by position, of the weights that are compiled in
    programs: dict[Hashable, Program] = field(default_factory=dict)


class _Inference:
    """Compiles weights in, so that they fold. Large matrices are shared, and weights that keep changing stay inputs."""

    def __init__(self, module: fx.GraphModule) -> None:
        weights, nodes = _weight_positions(module), module.graph.find_nodes(op="placeholder")
        matrices = packed_operands(module, weights)
        shared = {matrix.position for matrix in matrices.values()}
        self._compiled = _Compiled(module, matrices)
        self._weights = [n for n in weights if n not in shared and not _is_table(nodes[n])]
        self._instances: dict[int, _Instance] = {}
        self._is_first, self._lock = True, threading.Lock()

    def run(self, arguments: Sequence[Any]) -> Any:
        if not self._weights:
            return self._compiled.run(arguments)
        with self._lock:
            instance = self._instance_for(arguments)
        if not instance.snapshots:
            return self._compiled.run(arguments)
        return self._compiled.run_with(
            instance.programs, lambda: {n: array_of(arguments[n]) for n in instance.snapshots}, arguments
        )

    def _instance_for(self, arguments: Sequence[Any]) -> _Instance:
        first = arguments[self._weights[0]]
        instance = self._instances.get(id(first))
        if instance is None:
            # Only the first compiles at once, because a caller may bring new weights each time.
            instance = self._instances[id(first)] = _Instance(0 if self._is_first else PATIENCE)
            weakref.finalize(first, _forget, weakref.ref(self), id(first)).atexit = False
            self._is_first = False
        if instance.snapshots:
            if all(snapshot.matches(arguments[position]) for position, snapshot in instance.snapshots.items()):
                return instance
            instance = self._instances[id(first)] = _Instance(max(2 * instance.patience, PATIENCE))
        stamp = [_stamp(arguments[position]) for position in self._weights]
        instance.steady_calls, instance.stamp = instance.steady_calls + 1 if stamp == instance.stamp else 0, stamp
        if instance.steady_calls == instance.patience:
            instance.snapshots = {n: Snapshot(arguments[n]) for n in self._weights if mark(arguments[n])}
        return instance


def _forget(owner: "weakref.ref[_Inference]", key: int) -> None:
    if inference := owner():
        inference._instances.pop(key, None)


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """It misses some changes, which costs at most a compilation."""
    return read_address(tensor), 0 if tensor.is_inference() else tensor._version


def _weight_positions(module: fx.GraphModule) -> list[int]:
    """The parameters and buffers of real numbers, but for those that the graph writes to."""
    facts: Any = TracingContext.get().fw_metadata
    nodes = module.graph.find_nodes(op="placeholder")
    if facts is None or len(facts.input_info) != len(nodes):  # tensor subclasses were taken apart
        return []
    return [
        position
        for position in facts.static_input_indices
        if isinstance(example := nodes[position].meta.get("val"), Tensor)
        and not has_free_symbols(example)
        and not facts.input_info[position].mutates_data
        and not example.is_complex()
    ]


def _is_table(weight: fx.Node) -> bool:
    """It is best read where it lies."""
    return all(user.target is torch.ops.aten.embedding.default for user in weight.users)
