"""PyTorch's own decompositions, for operators that have no entry in the table. Each ends in entries."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch._decomp import decomposition_table
from torch._ops import OpOverload

from netkiln.frontends.aten.registry import overloads_of, supports

_DECOMPOSED = (
    *("_addmm_activation", "_chunk_cat", "_unsafe_masked_index", "_unsafe_masked_index_put_accumulate"),
    *("_weight_norm_interface", "channel_shuffle", "logit_backward", "max_unpool2d", "max_unpool3d"),
    *("multi_margin_loss", "multilabel_margin_loss_forward", "pixel_shuffle", "pixel_unshuffle", "rot90"),
)


@functools.cache
def decompositions() -> Mapping[OpOverload, Callable[..., Any]]:
    """Functional overloads only. An entry in the table goes before a decomposition."""
    overloads = [op for name in _DECOMPOSED for op in overloads_of(f"aten::{name}")]
    wanted = [op for op in overloads if not op._schema.is_mutable and not supports(op)]
    return {op: decomposition_table[op] for op in wanted if op in decomposition_table}
