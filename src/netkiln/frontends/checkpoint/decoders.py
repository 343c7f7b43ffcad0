"""Causal language models. They take the tokens that are new to a session, and give the last one's logits."""

from contextlib import suppress
from typing import Any

from torch import Tensor
from transformers.integrations.moe import ExpertsInterface, batched_mm_experts_forward

from netkiln.base.errors import UnsupportedError
from netkiln.frontends.checkpoint.attachments import positions_of
from netkiln.frontends.checkpoint.carried import import_carried
from netkiln.frontends.checkpoint.loading import Checkpoint
from netkiln.frontends.checkpoint.paged import import_paged
from netkiln.ir import Graph

_HOOK = "netkiln"
_LONGEST_CONTEXT = 2**20  # for a model that states none


class _AsRightOperands:
    """A layer's experts, seen with matrices that multiply from the right, where the GEMM takes them packed."""

    is_transposed = True

    def __init__(self, experts: Any) -> None:
        self._experts = experts

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._experts, name)
        return found.transpose(1, 2) if name.endswith("_proj") and not self._experts.is_transposed else found


def _run_experts(experts: Any, *arguments: Tensor, **options: Tensor) -> Tensor:
    seen: Any = _AsRightOperands(experts)
    return batched_mm_experts_forward(seen, *arguments, **options)


ExpertsInterface.register(_HOOK, _run_experts)


def import_decoder(checkpoint: Checkpoint) -> Graph:
    model = checkpoint.module
    if any(hasattr(module, "is_transposed") for module in model.modules()):
        model.set_experts_implementation(_HOOK)
    context = _fix_rotations(model, positions_of(checkpoint) or _LONGEST_CONTEXT)
    with suppress(UnsupportedError):
        return import_paged(checkpoint, context)
    return import_carried(checkpoint, context)


def _fix_rotations(model: Any, context: int) -> int:
    """Some rotary embeddings change their frequencies past a length, which outdates the cache. It is the context."""
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind == "longrope":
            context = min(context, module.config.rope_parameters["original_max_position_embeddings"])
        if kind in ("dynamic", "longrope"):
            module.rope_type = "default"
    return context
