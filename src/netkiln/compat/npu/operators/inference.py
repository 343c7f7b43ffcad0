"""Attention for prompts and for decoding, and the writes to their KV caches."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from netkiln.compat.npu.layouts import UNLIMITED, Layout, for_scores, masking
from netkiln.compat.npu.registry import OPERATORS, Ints, Maybe, Pair, integers, operator, refuse, writing
from netkiln.torch import fused


def _restored(levels: Tensor, scale: Maybe, offset: Maybe, dtype: torch.dtype) -> Tensor:
    """A quantized cache of (batch, heads, length, size), with one scale, or one for each element of each head."""
    if scale is None:
        return levels
    shape = (1,) if scale.numel() == 1 else (levels.shape[1], 1, -1)
    return fused.dequantize(levels, scale.reshape(shape), None if offset is None else offset.reshape(shape), dtype)


@operator
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Maybe = None,
    atten_mask: Maybe = None,
    actual_seq_lengths: Ints = None,
    actual_seq_lengths_kv: Ints = None,
    quant_scale2: Maybe = None,
    quant_offset2: Maybe = None,
    antiquant_scale: Maybe = None,
    antiquant_offset: Maybe = None,
    key_antiquant_scale: Maybe = None,
    key_antiquant_offset: Maybe = None,
    value_antiquant_scale: Maybe = None,
    value_antiquant_offset: Maybe = None,
    block_table: Maybe = None,
    query_rope: Maybe = None,
    key_rope: Maybe = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> Pair:
    refuse(
        antiquant_mode=antiquant_mode, key_antiquant_mode=key_antiquant_mode, value_antiquant_mode=value_antiquant_mode
    )
    given, _, wanted = input_layout.partition("_")
    shared, own, of_keys = (
        num_key_value_heads or num_heads,
        Layout(given, actual_seq_lengths),
        Layout(given, actual_seq_lengths_kv),
    )
    if block_table is not None:  # pages are (blocks, block size, heads * size) or (blocks, heads, block size, size)
        of_keys = Layout("BSH" if key.ndim == 3 else "BNSD", actual_seq_lengths_kv)
    q, k, v = own.heads_first(query, num_heads), of_keys.heads_first(key, shared), of_keys.heads_first(value, shared)
    if antiquant_scale is not None:
        key_antiquant_scale, value_antiquant_scale = antiquant_scale
    if antiquant_offset is not None:
        key_antiquant_offset, value_antiquant_offset = antiquant_offset
    k = _restored(k, key_antiquant_scale, key_antiquant_offset, q.dtype)
    v = _restored(v, value_antiquant_scale, value_antiquant_offset, q.dtype)
    if query_rope is not None and key_rope is not None:
        q = torch.cat([q, own.heads_first(query_rope, num_heads)], -1)
        k = torch.cat([k, of_keys.heads_first(key_rope, shared)], -1)
    sizes = q.shape[2], k.shape[2] * (1 if block_table is None else block_table.shape[1])
    if sizes[0] == 1 and not own.is_joined:  # in decoding, a mask is taken as it is, and has a row for each sequence
        atten_mask = atten_mask[:, None] if atten_mask is not None and atten_mask.ndim == 2 else atten_mask
        atten_mask, sparse_mode = (None, 0) if sparse_mode in (2, 3) else (atten_mask, 4 if sparse_mode == 4 else 1)
        own = Layout(given)
    options = masking(atten_mask, sparse_mode, pre_tokens, next_tokens, *sizes)
    options |= {"bias": for_scores(pse_shift, *sizes), "scale": scale, "block_table": block_table}
    options |= {"query_lengths": own.lengths(q), "key_lengths": of_keys.lengths(q)}
    y = own._replace(name=wanted or given).restored(fused.attention(q, k, v, **options), own.rows(query))
    y = y if quant_scale2 is None else fused.quantize(y, quant_scale2, quant_offset2, None, False)
    if not softmax_lse_flag:
        return y, query.new_zeros(0, dtype=torch.float32)
    largest, total = fused.attention_statistics(q, k, v, **options)
    log_sums = (largest + total.log()).masked_fill(total == 0, math.inf)[..., None]
    return y, own._replace(name="TND").restored(log_sums, own.rows(query)) if own.is_joined else log_sums


_FIRST_NAMES = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "return_softmax_lse": "softmax_lse_flag",
    **{f"dequant_{part}_{of}": f"{of}_antiquant_{part}" for part in ("scale", "offset") for of in ("key", "value")},
    "quant_scale_out": "quant_scale2",
    "quant_offset_out": "quant_offset2",
}


def npu_fused_infer_attention_score_v2(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    renamed = {_FIRST_NAMES.get(name, name): each for name, each in options.items()}
    return OPERATORS["npu_fused_infer_attention_score"](query, key, value, **renamed)


OPERATORS["npu_fused_infer_attention_score_v2"] = npu_fused_infer_attention_score_v2


@operator
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Maybe = None,
    atten_mask: Maybe = None,
    pse_shift: Maybe = None,
    actual_seq_lengths: Ints = None,
    quant_scale2: Maybe = None,
    quant_offset2: Maybe = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Ints = None,
    sparse_mode: int = 0,
) -> Tensor:
    refuse(padding_mask=padding_mask)
    return npu_fused_infer_attention_score(
        query,
        key,
        value,
        pse_shift=pse_shift,
        atten_mask=atten_mask,
        actual_seq_lengths=actual_seq_lengths,
        actual_seq_lengths_kv=actual_seq_lengths_kv,
        quant_scale2=quant_scale2,
        quant_offset2=quant_offset2,
        num_heads=num_heads,
        scale=scale_value,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        input_layout=input_layout,
        num_key_value_heads=num_key_value_heads,
        sparse_mode=sparse_mode,
    )[0]


@operator
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Maybe = None,
    atten_mask: Maybe = None,
    pse_shift: Maybe = None,
    actual_seq_lengths: Ints = None,
    antiquant_scale: Maybe = None,
    antiquant_offset: Maybe = None,
    block_table: Maybe = None,
    quant_scale2: Maybe = None,
    quant_offset2: Maybe = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    """Here `actual_seq_lengths` are those of the keys."""
    refuse(padding_mask=padding_mask)
    return npu_fused_infer_attention_score(
        query,
        key,
        value,
        pse_shift=pse_shift,
        atten_mask=atten_mask,
        actual_seq_lengths_kv=actual_seq_lengths,
        quant_scale2=quant_scale2,
        quant_offset2=quant_offset2,
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        block_table=block_table,
        num_heads=num_heads,
        scale=scale_value,
        input_layout=input_layout,
        num_key_value_heads=num_key_value_heads,
    )[0]


def _attend_to_prompts(query: Tensor, key: Tensor, value: Tensor, mask: Maybe, lengths: Tensor, scale: float) -> Tensor:
    """A mask is added to the scores. In bfloat16 it has 1 for a key that is left out."""
    own = Layout("TND", list(accumulate(lengths.tolist())))
    q, k, v = (own.heads_first(x, 0) for x in (query, key, value))
    mask = for_scores(mask == 0 if mask is not None and mask.dtype == torch.bfloat16 else mask, q.shape[2], k.shape[2])
    return own.restored(fused.attention(q, k, v, mask, scale=scale, key_lengths=own.lengths(q)), len(query))


@writing("out")
def _npu_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    out.copy_(_attend_to_prompts(query, key, value, mask, seq_len, float(scale_value)).view(out.shape))


@writing("out")
def _npu_flash_attention_unpad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    out.copy_(_attend_to_prompts(query, key, value, None, seq_len, float(scale_value)).view(out.shape))


@writing("out")
def _npu_flash_attention_unpad_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    kernel_type: int = 0,
    out: Tensor,
) -> None:
    _npu_flash_attention_unpad(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out)


@writing("out")
def _npu_paged_attention_splitfuse(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Tensor,
) -> None:
    """Each sequence has `seq_len` new tokens, and `mask` has a row for each."""
    own, keys = Layout("TND", list(accumulate(seq_len.tolist()))), block_table.shape[1] * key_cache.shape[1]
    rows = torch.nn.functional.pad(mask[: len(query), None], [0, keys - mask.shape[1]])
    operands = (
        own.heads_first(query, 0),
        key_cache.transpose(1, 2),
        value_cache.transpose(1, 2),
        own.heads_first(rows, 0),
    )
    y = fused.attention(
        *operands, scale=scale_value, key_lengths=integers(context_lens, query), block_table=block_table
    )
    out.copy_(own.restored(y, len(query)).view(out.shape))


def npu_paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    *,
    seq_starts: Maybe = None,
    key: Maybe = None,
    value: Maybe = None,
) -> Pair:
    """The sequences end to end, each from the block that holds its start."""
    lengths, block = integers(context_lens, key_cache), key_cache.shape[1]
    sequence = torch.repeat_interleave(lengths)
    position = torch.arange(len(sequence), device=lengths.device) - (lengths.cumsum(0) - lengths)[sequence]
    page = position // block + (0 if seq_starts is None else seq_starts[sequence] // block)
    keys, values = (cache[block_table[sequence, page], position % block] for cache in (key_cache, value_cache))
    return keys if key is None else key.copy_(keys), values if value is None else value.copy_(values)


@writing("out")
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
    *,
    workspace: Maybe = None,
) -> None:
    """The caches are (blocks, block size, heads, size)."""
    operands = query[:, :, None], key_cache.transpose(1, 2), value_cache.transpose(1, 2)
    y = fused.attention(
        *operands, scale=scale_value, key_lengths=integers(context_lens, query), block_table=block_table
    )
    out.copy_(y.view(out.shape))


@writing("out")
def _npu_paged_attention_mla(
    query: Tensor,
    key_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    mla_vheadsize: int,
    out: Tensor,
) -> None:
    values = key_cache[..., :mla_vheadsize]
    _npu_paged_attention(query, key_cache, values, num_kv_heads, num_heads, scale_value, block_table, context_lens, out)


def _write_tokens(x: Tensor, cache: Tensor, slots: Tensor, has_runs: bool) -> None:
    """With runs, which make up a token, a cache is (blocks, runs, block size, run)."""
    pages = cache.transpose(1, 2) if has_runs else cache
    fused.write_slots_(pages, x.reshape(len(x), *pages.shape[2:]), slots)


@writing("key_cache")
def _npu_reshape_and_cache_siso(key: Tensor, key_cache: Tensor, slot_indices: Tensor) -> None:
    """An NPU tells runs by the cache's format, and here only its shape can."""
    _write_tokens(key, key_cache, slot_indices, key_cache.ndim == 4 and key_cache.shape[2:] != key.shape[1:])


@writing("key_cache", "value_cache")
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    _npu_reshape_and_cache_siso(key, key_cache, slot_indices)
    _npu_reshape_and_cache_siso(value, value_cache, slot_indices)


@writing("key_cache", "value_cache")
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str = "PA_NZ",
) -> None:
    _write_tokens(key, key_cache, slot_mapping, cache_mode == "PA_NZ")
    _write_tokens(value, value_cache, slot_mapping, cache_mode == "PA_NZ")
