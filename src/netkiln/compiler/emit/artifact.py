"""What an artifact holds beside its code: the manifest and the weights."""

from collections.abc import Iterator

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.pages import LEAST_SPILLED, forget_mapped, in_pieces, is_mapped, joined, spill
from netkiln.compiler.lower.kv_cache import page_bytes
from netkiln.compiler.lower.weights import Panels
from netkiln.compiler.plan.program import Checks, Plan
from netkiln.compiler.select.steps import Step
from netkiln.formats.abi import ALIGNMENT, POOL_VERSION
from netkiln.formats.kiln import KernelInfo, Manifest, TensorInfo, size_name
from netkiln.ir import Value


def manifest_of(plan: Plan, checks: Checks) -> Manifest:
    graph, target = plan.graph, plan.target
    return Manifest(
        target=target.name,
        triple=target.triple,
        features=target.features,
        inputs=tuple(
            _describe(own.name, value, bool(own.default)) for own, value in zip(plan.inputs, graph.inputs, strict=True)
        ),
        outputs=tuple(_describe(name, value) for name, value in graph.outputs.items()),
        buffers=plan.buffers,
        checks=tuple(message for message, _ in checks),
        check_kinds=tuple(kind for _, kind in checks),
        kernels=tuple(_describe_step(call.step) for call in plan.calls),
        arena_bytes=plan.arena_bytes,
        state=tuple(each._replace(in_place=each.input in plan.in_place) for each in graph.traits.state),
        checks_after_writes=() if plan.first_late_check is None else (plan.first_late_check, len(plan.checks)),
        page_bytes=page_bytes(graph),
        sequence_input=graph.traits.sequence_input,
        is_ragged=graph.traits.is_ragged,
        context=graph.traits.context,
        edges=graph.traits.edges,
        pool_version=POOL_VERSION,
    )


def weights_of(plan: Plan) -> Array:
    """Those that come from a file stream into another, so that they are never all in memory."""
    parts = [part.values for _, each in plan.weights if isinstance(each, Panels) for part in each.parts]
    is_large = plan.weight_bytes >= LEAST_SPILLED and any(map(is_mapped, parts))
    spilled = spill(each.data for each in _pieces(plan)) if is_large else None
    return joined(_pieces(plan), plan.weight_bytes) if spilled is None else spilled


def _pieces(plan: Plan) -> Iterator[Array]:
    """Bytes, in the target's order."""
    for _, weight in plan.weights:
        for array in weight.pieces() if isinstance(weight, Panels) else [weight]:
            bits = np.dtype(f"u{array.itemsize}")
            order = bits.newbyteorder(">" if plan.target.big_endian else "<")
            yield from in_pieces(np.ascontiguousarray(array.view(bits), order).reshape(-1).view(np.uint8))
            forget_mapped(array)
        yield np.zeros(-weight.nbytes % ALIGNMENT, np.uint8)


def _describe(name: str, value: Value, optional: bool = False) -> TensorInfo:
    shape = tuple(size if isinstance(size, int) else size_name(str(size)) for size in value.shape)
    return TensorInfo(name, value.dtype, shape, optional)


def _describe_step(step: Step) -> KernelInfo:
    nodes = sorted(step.operands.nodes, key=lambda node: node.serial)
    origins = tuple(dict.fromkeys(node.origin or node.op.name for node in nodes))
    return KernelInfo(step.kind, step.result.name or "", str(step.result.type), origins)
