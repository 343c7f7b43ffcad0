"""What an artifact holds beside its code: the manifest and the weights."""

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.pages import fresh_pages
from netkiln.compiler.plan.program import Checks, Plan
from netkiln.compiler.select.steps import Step
from netkiln.formats.kiln import KernelInfo, Manifest, TensorInfo, size_name
from netkiln.ir import Value


def manifest_of(plan: Plan, checks: Checks) -> Manifest:
    graph, target = plan.graph, plan.target
    return Manifest(
        target=target.name,
        triple=target.triple,
        features=target.features,
        inputs=tuple(_describe(str(value.name), value, value.name in graph.defaults) for value in graph.inputs),
        outputs=tuple(_describe(name, value) for name, value in graph.outputs.items()),
        buffers=plan.buffers,
        checks=tuple(message for message, _ in checks),
        check_kinds=tuple(kind for _, kind in checks),
        kernels=tuple(_describe_step(call.step) for call in plan.calls),
        arena_bytes=plan.arena_bytes,
    )


def weights_of(plan: Plan) -> Array:
    weights = fresh_pages(plan.weight_bytes)
    for offset, array in plan.weights:
        bits = np.dtype(f"u{array.itemsize}")
        order = bits.newbyteorder(">" if plan.target.big_endian else "<")
        weights[offset : offset + array.nbytes].view(order).reshape(array.shape)[...] = array.view(bits)
    return weights


def _describe(name: str, value: Value, optional: bool = False) -> TensorInfo:
    shape = tuple(size if isinstance(size, int) else size_name(str(size)) for size in value.shape)
    return TensorInfo(name, value.dtype, shape, optional)


def _describe_step(step: Step) -> KernelInfo:
    nodes = sorted(step.operands.nodes, key=lambda node: node.serial)
    origins = tuple(dict.fromkeys(node.origin or node.op.name for node in nodes))
    return KernelInfo(step.kind, step.result.name or "", str(step.result.type), origins)
