"""Causal language models whose KV cache can be kept in pages.

The model is traced as if it had no past, through the hooks that `transformers` has for attention and masks.
Attention is then all that relates one token to another, so a call can take several sessions' tokens end to end.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from netkiln import ops
from netkiln.base.dtypes import FLOAT32, INT64
from netkiln.base.errors import UnsupportedError
from netkiln.base.state import SESSIONS
from netkiln.frontends.aten.registry import aten_op
from netkiln.frontends.checkpoint.exporting import Example, Exported
from netkiln.frontends.checkpoint.loading import Checkpoint
from netkiln.ir import Graph, Value
from netkiln.ir.graph import Traits
from netkiln.ops import kv_cache

_HOOK = "netkiln"
_EXAMPLE_TOKENS = 7

_tracing: ContextVar["_Trace"] = ContextVar("tracing")


@torch.library.custom_op("netkiln_checkpoint::cached_attention", mutates_args=())
def _cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sessions: Tensor,
    sinks: Tensor | None,
    scale: float,
    cap: float,
    behind: int,
) -> Tensor:
    raise NotImplementedError("this operator is only traced")


@_cached_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


@aten_op("netkiln_checkpoint::cached_attention")
def cached_attention(
    query: Value, key: Value, value: Value, sessions: Value, sinks: Value | None, scale: float, cap: float, behind: int
) -> Value:
    inputs = query, key, value, kv_cache.spans_of(sessions), sessions, *([] if sinks is None else [sinks])
    scoring = kv_cache.Scoring(scale, cap, None if behind < 0 else behind)
    return kv_cache.CACHED_ATTENTION(*inputs, scoring=scoring, dtype=FLOAT32)


@dataclass(frozen=True)
class _Window:
    """Stands in for a causal mask."""

    behind: int  # or -1 for no limit


def _mask(*, mask_function: Any, **_: object) -> _Window:
    """Asks the model's own function which keys some queries see."""
    context = _tracing.get().context
    with _disable_current_modes():
        keys, zero = torch.arange(context), torch.tensor(0)
        queries = torch.tensor([0, 1, context // 3, context // 2, context - 2, context - 1])[:, None]
        seen = mask_function(zero, zero, queries, keys)
        width = int(seen[-1].sum())
        if not torch.equal(seen, (keys <= queries) & (keys > queries - width)):
            raise UnsupportedError("its attention is neither causal nor a sliding window")
    return _Window(width - 1 if width < context else -1)


def _attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Window) or options.get("position_bias") is not None:
        raise UnsupportedError("its attention has a mask or a bias of its own")
    decoder = _tracing.get()
    decoder.attentions += 1
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    by_token = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    settings = float(scale), float(options.get("softcap") or 0), attention_mask.behind
    return _cached_attention(*by_token, decoder.sessions, options.get("s_aux"), *settings).unsqueeze(0), None


AttentionInterface.register(_HOOK, _attend)
AttentionMaskInterface.register(_HOOK, _mask)


@torch.library.custom_op("netkiln_checkpoint::past_length", mutates_args=())
def _past_length(like: Tensor) -> Tensor:
    """It has no entry in the table, so a model that computes with it is not taken this way."""
    raise NotImplementedError("this operator is only traced")


_past_length.register_fake(lambda like: like.new_empty(()))


class _NoPast(DynamicCache):
    updates = 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.updates += 1
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return _past_length(_tracing.get().sessions)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0


class _Decoder(torch.nn.Module):
    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model, self.context = model, context

    def forward(self, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
        input_ids, position_ids, last, sessions = inputs
        cache, trace = _NoPast(config=self.model.config), _Trace(self.context, sessions)
        if any(cache.is_linear):
            raise UnsupportedError("some of its layers keep a recurrent state")
        token = _tracing.set(trace)
        try:
            options = {"position_ids": position_ids, "cache": cache, "use_cache": True, "logits_to_keep": last}
            logits = self.model(input_ids=input_ids, **options).logits
        finally:
            _tracing.reset(token)
        if logits.shape[1] != last.shape[0]:
            raise UnsupportedError("it cannot leave out the logits of earlier tokens")
        if not 0 < cache.updates <= trace.attentions:
            raise UnsupportedError("its attention does not go through transformers' AttentionInterface")
        return {"logits": logits.transpose(0, 1)}


@dataclass
class _Trace:
    context: int
    sessions: Tensor
    attentions: int = 0


def import_paged(checkpoint: Checkpoint, context: int) -> Graph:
    model, usual = checkpoint.module, checkpoint.module.config._attn_implementation
    ids, sessions = ops.placeholder("input_ids", [1, "tokens"], INT64), kv_cache.sessions_input()
    spans, count = kv_cache.spans_of(sessions), ids.shape[1]
    tokens = torch.arange(_EXAMPLE_TOKENS)[None]
    inputs = [
        Example(tokens, {1: Dim.DYNAMIC}, ids),
        Example(tokens.clone(), {1: Dim.DYNAMIC}, kv_cache.token_positions(spans, count)[None]),
        Example(torch.arange(3), {0: Dim.DYNAMIC}, kv_cache.last_tokens(spans, count)),
        Example(torch.zeros(4, 5, dtype=torch.int64), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, sessions),
    ]
    try:
        model.set_attn_implementation(_HOOK)
        outputs, requirements = Exported(checkpoint, _Decoder(model, context), inputs).translate()
    finally:
        model.set_attn_implementation(usual)
    return Graph(
        [ids, sessions],
        outputs,
        defaults={SESSIONS: kv_cache.NEW_SESSION},
        _requirements=requirements,
        _traits=Traits(sequence_input="input_ids", is_ragged=True, context=context),
    )
