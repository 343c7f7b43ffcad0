"""Attention for training, with its backward pass and its dropout."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from netkiln.compat.npu.layouts import UNLIMITED, Layout, for_scores, masking
from netkiln.compat.npu.registry import (
    NOTHING,
    OPERATORS,
    Five,
    Ints,
    Maybe,
    Triple,
    choose,
    integers,
    operator,
    refuse,
)
from netkiln.torch import fused, random

Attended = tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]
_LANES = 8  # an NPU repeats each row's statistics this often
_MASK_BITS = 128  # that a dropout mask is a multiple of


@operator
def _npu_dropout_gen_mask(
    self: Tensor,
    size: Sequence[int],
    p: float,
    seed: int,
    offset: int,
    *,
    parallel: bool = True,
    sync: bool | None = None,
) -> Tensor:
    count, state = math.prod(size), integers([(seed + 2**63) % 2**64 - 2**63, offset], self)
    return torch.nn.functional.pad(fused.dropout_bits(state, count, p), [0, -count % _MASK_BITS // 8])


class _Call:
    """What the forward and the backward pass share."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str, *ends: Ints) -> None:
        self.layouts = [Layout(layout, each if "T" in layout else None) for each in (*ends, ends[1])]
        shared = key.shape[-1] * heads // query.shape[-1]
        given = zip(self.layouts, (query, key, value), (heads, shared, shared), strict=True)
        self.operands = [own.heads_first(x, count) for own, x, count in given]
        self.rows = [own.rows(x) for own, x in zip(self.layouts, (query, key, value), strict=True)]
        self.scores = (*self.operands[0].shape[:3], self.operands[1].shape[2])

    def options(self, pse: Maybe, scale: float, sink: Maybe, mask: Maybe, *sparsity: int) -> dict[str, Any]:
        refuse(pse_for_joined_sequences=pse is not None and self.layouts[0].is_joined)
        query_lengths, key_lengths = (own.lengths(self.operands[0]) for own in self.layouts[:2])
        return {
            **masking(mask, *sparsity, *self.scores[2:]),
            "bias": for_scores(None if pse is None else pse.float() * scale, *self.scores[2:]),
            "scale": scale,
            "sink": sink,
            "query_lengths": query_lengths,
            "key_lengths": key_lengths,
        }

    def dropout(self, keep_prob: float, seed: int, offset: int, bits: Maybe = None) -> dict[str, Any]:
        if keep_prob < 1 and bits is None:
            bits = _npu_dropout_gen_mask(self.operands[0], self.scores, 1 - keep_prob, seed, offset)
        return {"kept_bits": bits, "keep_probability": keep_prob} if keep_prob < 1 else {}

    def rows_of(self, statistic: Tensor, softmax_layout: str) -> Tensor:
        """The inverse of `statistic`."""
        own = self.layouts[0]
        if own.is_joined and softmax_layout != "TND":
            parts = statistic.tensor_split(list(own.numbers or ())[:-1])
            statistic = torch.cat([x.reshape(x.shape[1], len(x), _LANES).transpose(0, 1) for x in parts])
        return (own.heads_first(statistic, 0) if own.is_joined else statistic)[..., 0]

    def statistic(self, x: Tensor, softmax_layout: str) -> Tensor:
        lanes, own = x[..., None].expand(*x.shape, _LANES), self.layouts[0]
        if not own.is_joined:
            return lanes.contiguous()
        joined = own.restored(lanes, self.rows[0])
        if softmax_layout == "TND":
            return joined
        parts = joined.tensor_split(list(own.numbers or ())[:-1])  # within each sequence, the heads come first
        return torch.cat([each.transpose(0, 1).flatten() for each in parts]).view(joined.shape)


@operator
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Maybe = None,
    padding_mask: Maybe = None,
    atten_mask: Maybe = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    prefix: Ints = None,
    actual_seq_qlen: Ints = None,
    actual_seq_kvlen: Ints = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Maybe = None,
    dropout_mask: Maybe = None,
    seed: int = 0,
    offset: int = 0,
) -> Attended:
    refuse(padding_mask=padding_mask)
    call = _Call(query, key, value, head_num, input_layout, actual_seq_qlen, actual_seq_kvlen)
    options = call.options(pse, scale, sink, atten_mask, sparse_mode, pre_tockens, next_tockens)
    if keep_prob < 1 and dropout_mask is None and not (seed or offset):
        if torch.compiler.is_compiling():  # where numbers would be the same at each call
            state = torch.randint(2**62, [2], device=query.device)
            dropout_mask = fused.dropout_bits(state, math.prod(call.scores), 1 - keep_prob)
        else:
            seed, offset = random.STATE.reserve()
    y = fused.attention(*call.operands, **options, **call.dropout(keep_prob, seed, offset, dropout_mask))
    largest, total = (call.statistic(x, softmax_layout) for x in fused.attention_statistics(*call.operands, **options))
    return (
        call.layouts[0].restored(y, call.rows[0]),
        largest,
        total,
        y.new_empty(0),
        seed,
        offset,
        math.prod(call.scores),
    )


@operator
def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Maybe = None,
    padding_mask: Maybe = None,
    atten_mask: Maybe = None,
    softmax_max: Maybe = None,
    softmax_sum: Maybe = None,
    softmax_in: Maybe = None,
    attention_in: Maybe = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Ints = None,
    actual_seq_qlen: Ints = None,
    actual_seq_kvlen: Ints = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Maybe = None,
) -> Five:
    """Ring attention gives the statistics and the result of all the keys with a part of them, so those are used."""
    refuse(padding_mask=padding_mask)
    call = _Call(query, key, value, head_num, input_layout, actual_seq_qlen, actual_seq_kvlen)
    options = call.options(pse, scale_value, sink, atten_mask, sparse_mode, pre_tockens, next_tockens)
    options |= call.dropout(keep_prob, seed, offset)
    own, whole = call.layouts[0], {}
    if softmax_max is not None and softmax_sum is not None and attention_in is not None:
        log_sums = call.rows_of(softmax_max + softmax_sum.log(), softmax_layout)
        whole = {"y": own.heads_first(attention_in, head_num), "log_sums": log_sums}
    found = fused.attention_backward(own.heads_first(dy, head_num), *call.operands, **options, **whole)
    of_query, of_key, of_value = map(Layout.restored, call.layouts, found, call.rows)
    of_pse = query.new_empty(0) if pse is None else (found[3] * scale_value).to(pse.dtype)
    return of_query, of_key, of_value, of_pse, query.new_empty(0) if sink is None else found[4]


def _as_first_version(scale: float, pse: Maybe, pse_type: int, options: dict[str, Any]) -> dict[str, Any]:
    """The second has other names for two options, and can add `pse` after the scale."""
    is_scaled = choose("pse_type", pse_type, {0: False, 1: True})
    renamed = {name.replace("_tokens", "_tockens"): value for name, value in options.items()}
    return renamed | {"pse": pse if is_scaled or pse is None else pse.float() / scale}


def npu_fusion_attention_v2(*args: Any, pse: Maybe = None, pse_type: int = 1, **options: Any) -> Attended:
    return OPERATORS["npu_fusion_attention"](
        *args, **_as_first_version(options.get("scale", 1.0), pse, pse_type, options)
    )


def npu_fusion_attention_grad_v2(
    *args: Any, pse: Maybe = None, pse_type: int = 1, **options: Any
) -> tuple[Tensor, ...]:
    scale = options.get("scale_value", 1.0)
    *found, of_pse, of_sink = OPERATORS["npu_fusion_attention_grad"](
        *args, **_as_first_version(scale, pse, pse_type, options)
    )
    return *found, of_pse if pse_type else of_pse / scale, NOTHING, NOTHING, of_sink


OPERATORS |= {each.__name__: each for each in (npu_fusion_attention_v2, npu_fusion_attention_grad_v2)}


@operator
def npu_ring_attention_update(
    prev_attn_out: Tensor,
    prev_softmax_max: Tensor,
    prev_softmax_sum: Tensor,
    cur_attn_out: Tensor,
    cur_softmax_max: Tensor,
    cur_softmax_sum: Tensor,
    *,
    actual_seq_qlen: Maybe = None,
    input_layout: str = "SBH",
    input_softmax_layout: str = "",
) -> Triple:
    is_joined, own = choose("input_layout", input_layout, {"SBH": False, "TND": True}), Layout("SBH")
    refuse(input_softmax_layout=is_joined and input_softmax_layout != "TND")
    first, second = (
        x if is_joined else own.heads_first(x, prev_softmax_max.shape[1]) for x in (prev_attn_out, cur_attn_out)
    )
    statistics = [x[..., 0] for x in (prev_softmax_max, prev_softmax_sum, cur_softmax_max, cur_softmax_sum)]
    y, *merged = fused.merge_attention(first, *statistics[:2], second, *statistics[2:])
    largest, total = (x[..., None].expand(*x.shape, _LANES).contiguous() for x in merged)
    return y if is_joined else own.restored(y, 0), largest, total
