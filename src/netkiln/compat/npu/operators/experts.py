"""Routing in a mixture of experts, and sampling."""

import torch
from torch import Tensor

from netkiln.compat.npu.registry import Five, Four, Ints, Maybe, Pair, Triple, choose, operator, refuse
from netkiln.torch import fused


def _unless_finished(experts: Tensor, finished: Maybe, count: int) -> Tensor:
    return experts if finished is None else experts.masked_fill(finished[..., None], count)


@operator
def npu_moe_gating_top_k_softmax(x: Tensor, finished: Maybe = None, k: int = 1) -> Triple:
    weights, experts, _ = fused.route_tokens(x, k)
    rows = torch.arange(experts.numel(), dtype=torch.int32, device=x.device).view(k, -1).T.reshape(experts.shape)
    return weights, _unless_finished(experts, finished, x.shape[-1]), rows.contiguous()


@operator
def npu_moe_gating_top_k_softmax_v2(
    x: Tensor, *, k: int = 1, finished: Maybe = None, renorm: int = 0, output_softmax: bool = False
) -> Triple:
    weights, experts, scores = fused.route_tokens(x, k, epsilon=0.0 if renorm else None)
    scores = scores if output_softmax and not renorm else scores.new_empty(0)
    return weights, _unless_finished(experts, finished, x.shape[-1]), scores


@operator
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Maybe = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> Triple:
    activation = choose("norm_type", norm_type, {0: "softmax", 1: "sigmoid"})
    groups = group_count, k_group, choose("group_select_mode", group_select_mode, {0: 1, 1: 2})
    return fused.route_tokens(
        x, k, activation, bias, *groups, eps if norm_type or renorm else None, routed_scaling_factor
    )


@operator
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    return fused.count_tokens(sorted_expert_for_source_row, num_expert).cumsum(0, dtype=torch.int32)


@operator
def npu_moe_init_routing(x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int) -> Triple:
    rows, places, order = fused.permute_tokens(x, expert_idx)
    places = torch.zeros_like(places).index_put_((row_idx.flatten(),), places)
    return rows[: active_num * expert_idx.shape[1]], places, expert_idx.flatten()[order]


@operator
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Maybe = None,
    offset: Maybe = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Ints = None,
    row_idx_type: int = 0,
) -> Four:
    """Choices of experts outside the active range come last, and have the place -1."""
    refuse(drop_pad_mode=drop_pad_mode, quant_mode=quant_mode not in (-1, 0, 1))
    first, end = active_expert_range or (0, expert_num if expert_num > 0 else int(expert_idx.max()) + 1)
    is_active = (expert_idx >= first) & (expert_idx < end)
    experts = torch.where(is_active, expert_idx - first, end - first)
    rows, places, order = fused.permute_tokens(x, experts)
    counts, is_active = fused.count_tokens(experts, end - first), is_active.flatten()
    if quant_mode == 1:
        ends = counts.cumsum(0) if scale is not None and scale.numel() > x.shape[1] else None
        rows, scales = fused.dynamic_quant(rows, scale.flatten() if ends is None and scale is not None else scale, ends)
    else:
        rows = fused.quantize(rows, scale, offset, None, False) if quant_mode == 0 else rows
        is_carried = quant_mode == -1 and scale is not None
        scales = (
            scale[order // experts.shape[1]] if is_carried and scale is not None else x.new_zeros(len(rows)).float()
        )
    indices = torch.where(is_active[order], order, -1) if row_idx_type else torch.where(is_active, places, -1)
    counts = (
        counts if choose("expert_tokens_num_type", expert_tokens_num_type, {0: False, 1: True}) else counts.cumsum(0)
    )
    kept = slice(active_num if active_num > 0 else None)
    return rows[kept], indices, counts, scales[kept]


@operator
def npu_moe_init_routing_quant(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Maybe = None,
    offset: Maybe = None,
    active_num: int = 1024,
    expert_capacity: int = 0,
    expert_num: int = 256,
    drop_pad_mode: int = 0,
    expert_tokens_num_mode: int = 0,
    expert_tokens_before_capacity_flag: bool = False,
    quant_mode: int = 1,
) -> Five:
    rows, places, counts, scales = npu_moe_init_routing_v2(
        x,
        expert_idx,
        scale=scale,
        offset=offset,
        active_num=active_num,
        expert_num=expert_num,
        drop_pad_mode=drop_pad_mode,
        expert_tokens_num_type=1,
        quant_mode=quant_mode,
    )
    return rows, places, (counts.cumsum(0) if expert_tokens_num_mode == 1 else counts).int(), counts.int(), scales


@operator
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Maybe,
    skip2: Maybe,
    bias: Maybe,
    scales: Maybe,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Maybe,
    drop_pad_mode: int = 0,
) -> Tensor:
    choices, places = 1 if scales is None else scales.shape[1], expanded_src_to_dst_row
    is_by_choice = choose("drop_pad_mode", drop_pad_mode, {0: True, 1: True, 2: False, 3: False})
    places = places.view(choices, -1).T if is_by_choice else places.view(-1, choices)
    y: Tensor = fused.unpermute_tokens(expanded_permuted_rows.flatten(0, -2), places, scales)
    shifts = None if bias is None else fused.unpermute_tokens(bias, export_for_source_row, scales)
    return sum((each for each in (shifts, skip1, skip2) if each is not None), y)


@operator
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> Pair:
    refuse(padded_mode=padded_mode)
    rows, places, _ = fused.permute_tokens(tokens, indices.view(len(tokens), -1))
    return rows[: num_out_tokens or None], places


@operator
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Maybe = None,
    padded_mode: bool = False,
    restore_shape: Ints = None,
) -> Tensor:
    refuse(padded_mode=padded_mode)
    places = sorted_indices.masked_fill(sorted_indices >= len(permuted_tokens), -1)
    return fused.unpermute_tokens(permuted_tokens, places.view(-1, 1 if probs is None else probs.shape[1]), probs)


@operator
def npu_top_k_top_p(logits: Tensor, p: Maybe = None, k: Maybe = None) -> Tensor:
    return fused.top_k_top_p(logits, k, p)


@operator
def npu_top_k_top_p_sample(
    logits: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    q: Maybe = None,
    eps: float = 1e-8,
    is_need_logits: bool = False,
    top_k_guess: int = 32,
) -> Pair:
    """With exponential noise in `q`, the choice is a draw. Without it, it is the likeliest token."""
    kept = fused.top_k_top_p(logits.float(), top_k, top_p)
    chances = kept.softmax(-1)
    return (chances if q is None else chances / (q.abs() + eps)).argmax(
        -1
    ), kept if is_need_logits else torch.zeros_like(kept)
