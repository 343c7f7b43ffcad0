"""Matrix products with quantized weights, for groups, and in a feed-forward layer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from netkiln.compat.npu.operators.quantization import Type, unpacked_scale
from netkiln.compat.npu.registry import OPERATORS, Ints, Maybe, choose, integers, operator, refuse, type_of, writing
from netkiln.frontends.aten.errors import Invalid
from netkiln.torch import fused

_ACTIVATIONS = {name: name for name in ("gelu", "geglu", "reglu", "relu", "silu", "swiglu")} | {
    "fastgelu": "quick_gelu"
}
_AFTER_GROUPS = {0: "identity", 1: "relu", 2: "gelu_tanh", 3: "gelu", 4: "quick_gelu", 5: "silu"}


@operator
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Maybe = None,
    pertoken_scale: Maybe = None,
    bias: Maybe = None,
    *,
    output_dtype: Type = None,
    group_sizes: Ints = None,
    y_scale: Maybe = None,
) -> Tensor:
    refuse(group_sizes=any(group_sizes or ()), y_scale=y_scale)
    dtype = type_of(output_dtype, torch.int8)
    return fused.quant_matmul(x1, x2, *unpacked_scale(scale, offset, dtype), pertoken_scale, bias, output_dtype=dtype)


@operator
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    refuse(float4=weight.is_floating_point())
    return fused.pack_int4(weight)


@operator
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Maybe = None,
    quant_scale: Maybe = None,
    quant_offset: Maybe = None,
    bias: Maybe = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: Type = None,
) -> Tensor:
    refuse(
        weight_dtype=weight_dtype not in (None, weight.dtype), integer_scales=not antiquant_scale.is_floating_point()
    )
    y: Tensor = fused.weight_quant_matmul(x, weight, antiquant_scale, antiquant_offset, bias, antiquant_group_size)
    return (
        y
        if quant_scale is None
        else fused.quantize(y, *unpacked_scale(quant_scale, quant_offset, torch.int8), None, False)
    )


def _joined(parts: Sequence[Tensor] | None, is_stacked: bool) -> Maybe:
    """With an axis for the groups."""
    return None if not parts else parts[0] if is_stacked else torch.stack(list(parts))


@operator
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    offset: list[Tensor] | None = None,
    antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    group_list: Maybe = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int = 0,
    tuning_config: Ints = None,
    output_dtype: Type = None,
) -> list[Tensor]:
    """`group_list` may also be a list of numbers."""
    if not x or not weight:
        raise Invalid("x and weight must each have at least one tensor")
    dtype, activation = type_of(output_dtype, x[0].dtype), choose("act_type", act_type, _AFTER_GROUPS)
    is_one = choose("split_item", split_item, {0: False, 1: False, 2: True, 3: True})
    ends = None if group_list is None else integers(group_list, x[0])
    if ends is not None and choose("group_list_type", group_list_type or 0, {0: False, 1: True}):
        ends = ends.cumsum(0)

    def multiply(rows: Tensor, ends: Tensor, row_scale: Maybe, own: slice) -> Tensor:
        lists = weight, bias, scale or antiquant_scale, offset or antiquant_offset
        matrices, shifts, factors, offsets = (_joined(each and each[own], weight[0].ndim == 3) for each in lists)
        if scale and factors is not None:
            factors, offsets = unpacked_scale(factors, offsets, dtype)
        y: Tensor = fused.grouped_matmul(rows, matrices, ends, shifts, factors, offsets, row_scale, dtype)
        return fused.activation(y, activation) if act_type else y

    if group_type == 2 and ends is not None:  # the groups lie along the depth, as in a backward pass
        refuse(bias=bias, scale=scale or antiquant_scale, act_type=act_type)
        pairs = zip(
            *(each[0].tensor_split(ends.tolist(), axis)[:-1] for each, axis in ((x, 1), (weight, 0))), strict=True
        )
        products = [a @ b for a, b in pairs]
        return [torch.stack(products)] if is_one else products
    if len(x) == 1 and ends is not None:
        y = multiply(x[0], ends, per_token_scale[0] if per_token_scale else None, slice(None))
        return [y] if is_one else list(y.tensor_split(ends.tolist()[:-1]))
    if len(x) != (len(weight[0]) if weight[0].ndim == 3 else len(weight)) or weight[0].ndim == 3:
        raise Invalid(f"without a group_list, each of the {len(x)} inputs needs a weight of its own")
    results = []
    for n, each in enumerate(x):
        rows = each.flatten(0, -2)
        y = multiply(
            rows, integers([len(rows)], rows), per_token_scale[n] if per_token_scale else None, slice(n, n + 1)
        )
        results.append(y.view(*each.shape[:-1], y.shape[-1]))
    return [torch.cat(results)] if is_one else results


@operator
def npu_ffn(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    activation: str,
    *,
    expert_tokens: Ints = None,
    expert_tokens_index: Ints = None,
    bias1: Maybe = None,
    bias2: Maybe = None,
    scale: Maybe = None,
    offset: Maybe = None,
    deq_scale1: Maybe = None,
    deq_scale2: Maybe = None,
    antiquant_scale1: Maybe = None,
    antiquant_scale2: Maybe = None,
    antiquant_offset1: Maybe = None,
    antiquant_offset2: Maybe = None,
    inner_precise: int | None = None,
    output_dtype: Type = None,
) -> Tensor:
    name, counts = choose("activation", activation.lower(), _ACTIVATIONS), expert_tokens_index or expert_tokens
    ends = integers(expert_tokens_index or list(accumulate(counts)), x) if counts else None
    if scale is None or deq_scale1 is None or deq_scale2 is None:
        first, second = (bias1, antiquant_scale1, antiquant_offset1), (bias2, antiquant_scale2, antiquant_offset2)
        return fused.feed_forward(x, weight1, weight2, name, ends, *first, *second)
    dtype = type_of(output_dtype, torch.float16)

    def multiply(rows: Tensor, weight: Tensor, factors: Tensor, bias: Maybe) -> Any:
        factors = unpacked_scale(factors, None, dtype)[0]
        if ends is None:
            return fused.quant_matmul(rows, weight, factors, None, None, bias, output_dtype=dtype)
        return fused.grouped_matmul(rows, weight, ends, bias, factors, None, None, dtype)

    hidden = fused.activation(multiply(x.flatten(0, -2), weight1, deq_scale1, bias1), name)
    if ends is None:  # torch_npu's formula scales in the hidden layer's own type
        hidden, scale = hidden * scale.to(dtype), torch.ones_like(scale)
    y: Tensor = multiply(fused.quantize(hidden, scale, offset, ends, False), weight2, deq_scale2, bias2)
    return y.view(*x.shape[:-1], y.shape[-1])


@operator
def npu_fused_matmul(
    x1: Tensor, x2: Tensor, *, bias: Maybe = None, x3: Maybe = None, fused_op_type: str = ""
) -> Tensor:
    y: Tensor = fused.weight_quant_matmul(x1, x2, None, None, bias)
    if fused_op_type in ("add", "mul"):
        return getattr(torch, fused_op_type)(y, x3)
    names = {"": None, "relu": "relu", "gelu_erf": "gelu", "gelu_tanh": "gelu_tanh"}
    return fused.activation(y, name) if (name := choose("fused_op_type", fused_op_type, names)) else y


@writing("C")
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    C.addmm_(x.float().T, weight.float())


@writing("self")
def npu_batch_gather_matmul_(
    self: Tensor,
    x: Tensor,
    weight_b: Tensor,
    indices: Tensor,
    weight_a: Maybe = None,
    layer_idx: int = 0,
    scale: float = 1e-3,
    y_offset: int = 0,
    y_slice_size: int = -1,
) -> Tensor:
    """Each row takes the LoRA adapter that its index names, or none for -1."""
    y = x[:, None]
    for weights in (weight_b,) if weight_a is None else (weight_a, weight_b):
        y = y @ weights[indices, layer_idx].mT
    self.narrow(1, y_offset, y.shape[-1]).add_(y[:, 0].masked_fill(indices[:, None] < 0, 0) * scale)
    return self


OPERATORS["npu_batch_gather_matmul"] = npu_batch_gather_matmul_  # which writes to its first argument too
