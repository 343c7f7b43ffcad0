"""Runs the compiler's stages in order."""

import numpy as np

from netkiln.base.dtypes import FLOAT32, DType
from netkiln.base.pages import fresh_pages
from netkiln.compiler.emit.entry import emit_entry
from netkiln.compiler.emit.thread_pool import pool_object
from netkiln.compiler.lower import lower
from netkiln.compiler.plan.region import Schedule
from netkiln.compiler.select.builder import Step
from netkiln.formats.kiln import Artifact, KernelInfo, Manifest, TensorInfo
from netkiln.ir import Graph, Value, dim
from netkiln.ir.verifier import verify_interface
from netkiln.lang import Module, Target
from netkiln.passes import optimise


class Build:
    """A graph on its way to an artifact. The stages stay visible, for `inspect` and for tests."""

    def __init__(self, graph: Graph, target: Target, precision: DType = FLOAT32) -> None:
        verify_interface(graph)
        self.target = target
        self.optimised = optimise(graph)
        self.lowered = lower(self.optimised, target, precision)
        self.module = Module(target)
        self.schedule = Schedule(self.lowered, self.module)
        emit_entry(self.module, self.schedule.program)

    def manifest(self) -> Manifest:
        graph, program = self.lowered, self.schedule.program
        return Manifest(
            target=self.target.name,
            triple=self.target.triple,
            features=self.target.features,
            inputs=tuple(_describe(str(value.name), value, value.name in graph.defaults) for value in graph.inputs),
            outputs=tuple(_describe(name, value) for name, value in graph.outputs.items()),
            buffers=program.buffers,
            checks=tuple(program.messages),
            kernels=tuple(map(_describe_step, self.schedule.steps)),
            arena_bytes=self._arena_bytes(),
        )

    def artifact(self) -> Artifact:
        memory = self.schedule.memory
        weights = fresh_pages(memory.weight_bytes)
        for offset, array in memory.weights:
            bits = np.dtype(f"u{array.itemsize}")
            order = bits.newbyteorder(">" if self.target.big_endian else "<")
            weights[offset : offset + array.nbytes].view(order).reshape(array.shape)[...] = array.view(bits)
        return Artifact(self.manifest(), self.module.object_code(), pool_object(self.target), weights)

    def _arena_bytes(self) -> int | None:
        """On one thread, if the inputs' shapes are fixed."""
        if self.lowered.input_symbols:
            return None
        total = 0
        for sizes in self.schedule.program.slots.values():
            counts = [dim.product(factors) for factors in sizes]
            total += max(dim.guess(count, 1) for count in counts)
        return total


def _describe(name: str, value: Value, optional: bool = False) -> TensorInfo:
    shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    return TensorInfo(name, value.dtype, shape, optional)


def _describe_step(step: Step) -> KernelInfo:
    nodes = sorted(step.operands.nodes, key=lambda node: node.serial)
    origins = tuple(dict.fromkeys(node.origin or node.op.name for node in nodes))
    return KernelInfo(type(step.kernel).__name__, step.result.name or "", str(step.result.type), origins)
